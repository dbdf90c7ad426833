version: 1
description: What the search found for this incident; it also fails on real processes
source: https://github.com/sgl-project/sglang/pull/26394
model: toy
patches: [metadata-ready-checked-after-consensus]
prefill: {max_total_tokens: 1024}
decode: {tp_size: 2, max_total_tokens: 1024, num_reserved_decode_tokens: 0}
timing: {prefill_ms: 60, decode_ms: 20}
timeouts: {bootstrap_s: 2, waiting_s: 2, heartbeat_interval_s: 0.5, http_s: 0.2}
workload:
  script:
  - {input_tokens: 1, output_tokens: 1}
faults:
- {kind: delay_write, part: metadata, request: 0, to_rank: 1, by_ms: 165}
