version: 1
source: https://github.com/sgl-project/sglang/pull/37697
model: toy
patches: [completion-checked-only-on-last-chunk]
prefill: {tp_size: 2, max_total_tokens: 1024, chunked_prefill_size: 2}
decode: {max_total_tokens: 1024, num_reserved_decode_tokens: 0}
timing: {prefill_ms: 60, decode_ms: 20}
timeouts: {bootstrap_s: 2, waiting_s: 2, heartbeat_interval_s: 0.5, late_write_s: 0.5, http_s: 0.2}
workload:
  script:
  - {input_tokens: 1, output_tokens: 1}
  - {input_tokens: 2, output_tokens: 1}
faults:
- {kind: delay_write, request: 1, by_ms: 285, chunk: 1}
