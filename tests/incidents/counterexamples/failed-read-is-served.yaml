version: 1
source: https://github.com/vllm-project/vllm/issues/52234
model: toy
patches: [failed-read-is-served]
prefill: {max_total_tokens: 1024}
decode: {max_total_tokens: 1024, num_reserved_decode_tokens: 0}
timing: {prefill_ms: 60, decode_ms: 20}
timeouts: {bootstrap_s: 2, waiting_s: 2, heartbeat_interval_s: 0.5, late_write_s: 0.5, http_s: 0.2}
workload:
  script:
  - {input_tokens: 1, output_tokens: 2}
faults:
- {kind: fail_write, request: 0}
transfer: {mode: pull, lease_s: 2}
