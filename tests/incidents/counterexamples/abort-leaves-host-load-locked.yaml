version: 1
source: https://github.com/sgl-project/sglang/pull/37103
model: toy
patches: [abort-leaves-host-load-locked]
prefill: {max_total_tokens: 5, enable_hierarchical_cache: true}
decode: {max_total_tokens: 1024, num_reserved_decode_tokens: 0}
timing: {prefill_ms: 60, decode_ms: 20}
timeouts: {bootstrap_s: 2, waiting_s: 2, heartbeat_interval_s: 0.5, late_write_s: 0.5, http_s: 0.2}
workload:
  script:
  - {input_tokens: 3, output_tokens: 1, prefix: 1, prefix_tokens: 8}
  - {input_tokens: 3, output_tokens: 1}
  - {at_s: 0.9, input_tokens: 2, output_tokens: 1, prefix: 1, prefix_tokens: 8}
faults:
- kind: abort
  when: {point: decode.prealloc, request: 2}
  request: 2
