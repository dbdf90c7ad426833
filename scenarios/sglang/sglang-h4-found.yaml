version: 1
description: What sglang-h4 found, for `pdsim confirm`
model: toy
scheduler: sglang-base
patches: [h4-abort-unseen-in-ready-prealloc]
prefill: {max_total_tokens: 1024}
decode: {max_total_tokens: 18, num_reserved_decode_tokens: 0}
timing: {prefill_ms: 60, decode_ms: 20}
timeouts: {bootstrap_s: 2, waiting_s: 2, heartbeat_interval_s: 0.5, http_s: 0.2}
workload:
  script:
  - {input_tokens: 9, output_tokens: 1, samples: 2}
faults:
- kind: abort
  when: {point: decode.transfer, request: 0}
  request: 0
