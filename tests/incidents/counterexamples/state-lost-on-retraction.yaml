version: 1
source: https://github.com/sgl-project/sglang/pull/35957
model: toy-swa-hybrid
patches: [state-lost-on-retraction]
prefill: {max_total_tokens: 1024}
decode: {max_total_tokens: 6, num_reserved_decode_tokens: 0, clip_max_new_tokens: 3}
timing: {prefill_ms: 60, decode_ms: 20}
timeouts: {bootstrap_s: 2, waiting_s: 2, heartbeat_interval_s: 0.5, late_write_s: 0.5, http_s: 0.2}
workload:
  script:
  - {input_tokens: 2, output_tokens: 2}
  - {input_tokens: 1, output_tokens: 5}
faults:
- {kind: delay_write, request: 0, by_ms: 290}
