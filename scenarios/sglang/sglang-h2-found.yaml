version: 1
description: What sglang-h2 found, for `pdsim confirm`
model: toy
scheduler: sglang-base
patches: [h2-transfers-unpolled-while-retracted]
prefill: {max_total_tokens: 1024}
decode: {max_total_tokens: 28, num_reserved_decode_tokens: 8, clip_max_new_tokens: 1}
timing: {prefill_ms: 60, decode_ms: 20}
timeouts: {bootstrap_s: 2, waiting_s: 2, heartbeat_interval_s: 0.5, http_s: 0.2}
workload:
  script:
  - {input_tokens: 1, output_tokens: 14}
  - {input_tokens: 1, output_tokens: 12}
  - {input_tokens: 1, output_tokens: 1}
faults:
- {kind: delay_write, request: 2, by_ms: 1061}
