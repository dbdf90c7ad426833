version: 1
source: https://github.com/sgl-project/sglang/pull/36029
model: toy
patches: [stale-rank-ports-after-prefill-restart]
prefill: {max_total_tokens: 1024}
decode: {max_total_tokens: 1024, num_reserved_decode_tokens: 0}
timing: {prefill_ms: 60, decode_ms: 20}
timeouts: {bootstrap_s: 0.15, waiting_s: 2, heartbeat_interval_s: 0.5, http_s: 0.2}
workload:
  script:
  - {input_tokens: 1, output_tokens: 1}
  - {at_s: 0.56, input_tokens: 1, output_tokens: 1}
faults:
- kind: crash
  when: {point: prefill.waiting}
  role: prefill
  restart_after_ms: 5
