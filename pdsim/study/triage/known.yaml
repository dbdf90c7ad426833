# The bundled scenarios that triage may offer, and what each leaves in logs. A new one needs only
# an entry here. A scenario is offered if the category is one of its `categories`, the layout has
# what it `needs`, and the files show one of its `signs`; with no `signs`, the category is enough.
#
# signs: kinds from importers/logs/signs.py, clues from the rules, or parts of functions' names.
# needs: tp, pp or dp above one on some side.   side: where it shows, if on one side only.
# engine: the engine in whose current release the bug is live. Others are incidents.

sglang-oversized-prompt:
  engine: sglang
  categories: [admission_deadlock, transfer_failure]
  signs: [never_admitted, bootstrap_timeout]
sglang-denied-session:
  engine: sglang
  categories: [transfer_failure]
  signs: [session_denied, write_failed]
sglang-stale-routes:
  engine: sglang
  categories: [transfer_failure, peer_died]
  signs: [restart, both_timed_out, waiting_timeout]
sglang-late-write:
  engine: sglang
  categories: [transfer_failure]
  signs: [release_unacknowledged, wrong_kv]
sglang-prompt-too-long-for-prefill:
  engine: sglang
  categories: [transfer_failure]
  signs: [waiting_timeout]
vllm-lease-outrun:
  engine: vllm
  categories: [transfer_failure]
  signs: [lease_expired]
vllm-notification-stranded:
  engine: vllm
  categories: [transfer_failure, leak]
  signs: [lease_expired]

blocking-send-to-dead-peer-wedges-scheduler:
  categories: [blocked_peer]
  side: decode
  signs: [send_multipart, send_metadata]
metadata-ready-checked-after-consensus:
  categories: [collective_mismatch]
  needs: [tp]
  signs: [size_mismatch, poll_and_all_reduce, _transferred]
queue-timeout-fires-on-one-rank:
  categories: [collective_mismatch]
  needs: [tp]
  signs: [batches_differ, size_mismatch, nccl_timeout, broadcast_pyobj]
collective-gated-on-local-free-blocks:
  categories: [collective_mismatch]
  needs: [tp]
pp-repoll-after-consensus:
  categories: [collective_mismatch, crash]
  needs: [pp]
  signs: [stages_differ, aborted, _pp_]
pp-ring-all-stages-send-first:
  categories: [collective_mismatch]
  needs: [pp]
  signs: [ring, nccl_timeout]
dp-idle-batch-misses-mlp-sync:
  categories: [crash, peer_died, collective_mismatch]
  needs: [dp]
  signs: [prepare_mlp_sync_batch, prepare_dp_attn_batch]
h6-failed-lookup-lifted-to-ready:
  categories: [crash, transfer_failure]
  side: decode
  signs: [lookup_failed, _preallocated]
preallocation-starves-last-running-request:
  categories: [crash, overload, unknown]
  side: decode
  signs: [out_of_pages, retract_decode]

h3-intake-ignores-decode-reserve:
  categories: [admission_deadlock, transfer_failure]
  signs: [never_admitted, bootstrap_timeout]
h2-transfers-unpolled-while-retracted:
  categories: [admission_deadlock, transfer_failure]
  signs: [retracted, retraction]
timeout-cleanup-needs-new-work-to-run:
  categories: [admission_deadlock, leak, transfer_failure]
  signs: [idle_memory, transfers_stuck, lease_expired]
bootstrap-deadline-races-decode-queue:
  categories: [overload, transfer_failure]
  signs: [bootstrap_timeout, both_timed_out]

one-failure-blacklists-session-forever:
  categories: [transfer_failure]
  signs: [session_denied, write_failed]
stale-rank-ports-after-prefill-restart:
  categories: [transfer_failure, peer_died]
  signs: [restart, both_timed_out, prefill_lost]
timeout-checked-before-draining-completions:
  categories: [transfer_failure]
  signs: [waiting_timeout]
parallel-samples-share-one-room:
  categories: [transfer_failure]
  signs: [wrong_kv, waiting_timeout]
decode-frees-pages-under-inflight-write:
  categories: [transfer_failure]
  signs: [wrong_kv, release_unacknowledged]
rejected-prompt-stub-transferred-as-success:
  categories: [transfer_failure]
  signs: [prompt_refused]

metadata-slot-leak-on-waiting-queue-abort:
  categories: [leak, admission_deadlock]
  side: prefill
abort-misses-retracted-queue:
  categories: [leak]
  side: decode
h4-abort-unseen-in-ready-prealloc:
  categories: [leak]
  side: decode
