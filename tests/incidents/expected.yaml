# What each serving incident must be reported as: a verdict, and a pattern for the whole mechanism.
# The tests and the benchmark recognise findings by it. The search never sees it.
abort-misses-retracted-queue: [leak, "decode loses an abort|ended, but left in: decode.retracted"]
blocking-send-to-dead-peer-wedges-scheduler:
  [deadlock, "blocked: all_gather 'dp_sync' .*send on a full socket in send_destinations.*"]
bootstrap-deadline-races-decode-queue:
  [stall, "decode moves only by its waiting timeout, after its other half timed out"]
chunk-ids-collide-across-pp-senders:
  [corruption, "decode reads (memory that was never written|KV of other tokens.*)"]
chunk-sent-before-forward-finishes:
  [corruption, "decode reads (memory that was never written|KV of .*, from its own transfer)"]
collective-gated-on-local-free-blocks:
  [deadlock, "blocked: all_reduce 'inflight' in vote, forward pass in finish_oldest.*"]
decode-frees-pages-under-inflight-write:
  [corruption, "decode reads KV of .*, from another request's transfer"]
dp-idle-batch-misses-mlp-sync: [deadlock, "blocked: all_gather 'dp_sync' in dp_sync.*"]
h2-transfers-unpolled-while-retracted: [deadlock, "stuck in: .*decode.retracted, decode.transfer.*"]
h3-intake-ignores-decode-reserve:
  [stall, "prefill moves only by its bootstrap timeout, with its other half in: decode.prealloc"]
h4-abort-unseen-in-ready-prealloc: [leak, "decode loses an abort"]
h6-failed-lookup-lifted-to-ready: [crash, "AssertionError in destinations_for"]
metadata-ready-checked-after-consensus: [divergence, "decode: .*(transfer|different batches).*"]
metadata-slot-leak-on-waiting-queue-abort: [leak, "prefill leaks slots"]
one-failure-blacklists-session-forever: [stall, "a request failed for no fault: .* deny list"]
overlapped-step-writes-into-reassigned-block:
  [corruption, "decode reads KV of other tokens, from another request's forward pass"]
parallel-samples-share-one-room:
  [stall, "decode (times out a finished transfer|moves only by its waiting timeout.*)"]
pp-repoll-after-consensus: [divergence, "prefill: pipeline stages run different batches"]
pp-ring-all-stages-send-first: [deadlock, "blocked: .*send in exchange.*"]
preallocation-starves-last-running-request: [crash, "PoolExhausted in take"]
queue-timeout-fires-on-one-rank: [divergence, "(prefill|decode): .* in a (collective|forward pass)"]
rejected-prompt-stub-transferred-as-success:
  [corruption, "decode reads (memory that was never written|KV of other tokens.*)"]
replicated-kv-heads-mapped-by-modulo:
  [corruption, "decode reads KV of other heads or layers, from its own transfer"]
stale-rank-ports-after-prefill-restart:
  [stall, "\\w+ moves only by .*, with its other half in: (decode.transfer|prefill.bootstrap)"]
timeout-checked-before-draining-completions: [stall, "decode times out a finished transfer"]
timeout-cleanup-needs-new-work-to-run:
  [stall, "decode moves only by its waiting timeout, with its other half in: prefill.waiting"]
client-cancel-stops-at-router: [leak, "an abort does not reach (prefill|decode)"]
completion-checked-only-on-last-chunk: [stall, "decode times out a finished transfer"]
completion-notice-lost-no-timeout: [deadlock, "stuck in: .*decode.transfer.*"]
disconnect-drops-decode-leg-after-prefill: [leak, "an abort does not reach prefill"]
preemption-frees-nothing-and-cascades: [livelock, "decode retracts requests for nothing"]
recycled-metadata-slot-keeps-old-room: [stall, "a request failed for no fault: decode: metadata corruption.*"]
abort-frees-pages-under-running-read:
  [corruption, "decode reads KV of .*, from another request's transfer"]
failed-read-is-served: [corruption, "decode reads (memory that was never written|KV of .*)"]
lease-not-renewed-while-queued: [stall, "decode lets the lease run out"]
read-after-lease-expiry-is-served:
  [corruption, "wrong (first )?token|decode reads KV of .*, from its own transfer"]
rejected-request-strands-leased-pages:
  [leak, "prefill holds memory long after its request has ended"]
hidden-state-not-transferred: [corruption, "decode reads a hidden state that is not its own"]
draft-kv-lost-on-retraction: [corruption, "decode reads (draft KV .*|memory that was never written)"]
draft-kv-missing-from-host-tier:
  [corruption, "prefill reads (draft KV .*|memory that was never written)"]
state-lost-on-retraction: [corruption, "decode reads (a state .*|memory that was never written)"]
window-pages-counted-but-not-evicted: [crash, "PoolExhausted in take"]
state-transferred-by-block-id: [corruption, "decode reads (a state .*|memory that was never written)"]
host-writes-end-rank-by-rank: [divergence, "prefill: .*host_writes.* in a collective"]
full-host-pool-taken-for-a-backup: [crash, "PoolExhausted in take"]
abort-leaves-host-load-locked: [leak, "prefill leaks host_locks"]
