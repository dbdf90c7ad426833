version: 1
source: https://github.com/vllm-project/vllm/pull/41383
model: toy
patches: [lease-not-renewed-while-queued]
prefill: {max_total_tokens: 1381}
decode: {max_total_tokens: 1340, num_reserved_decode_tokens: 0}
timing: {prefill_ms: 60, decode_ms: 20}
timeouts: {bootstrap_s: 2, waiting_s: 2, heartbeat_interval_s: 0.5, late_write_s: 0.5, http_s: 0.2}
workload:
  script:
  - {input_tokens: 234, output_tokens: 100}
  - {max_new_tokens: 260, prefix_tokens: 512}
transfer: {mode: pull, lease_s: 2}
