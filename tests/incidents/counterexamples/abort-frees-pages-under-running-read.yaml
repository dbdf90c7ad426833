version: 1
source: https://github.com/vllm-project/vllm/pull/32255
model: toy
patches: [abort-frees-pages-under-running-read]
prefill: {max_total_tokens: 2}
decode: {max_total_tokens: 1024, num_reserved_decode_tokens: 0}
timing: {prefill_ms: 10, decode_ms: 20}
timeouts: {bootstrap_s: 2, waiting_s: 2, heartbeat_interval_s: 0.5, late_write_s: 0.5, http_s: 0.2}
workload:
  script:
  - {input_tokens: 1, output_tokens: 1}
  - {input_tokens: 1, output_tokens: 3}
faults:
- {kind: delay_write, request: 0, by_ms: 425}
- kind: abort
  when: {point: lease_renewed, request: 0}
  after_ms: 45
  request: 0
transfer: {mode: pull, lease_s: 2}
