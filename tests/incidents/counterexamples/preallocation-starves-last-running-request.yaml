version: 1
source: https://github.com/sgl-project/sglang/pull/14948
model: toy
patches: [preallocation-starves-last-running-request]
prefill: {max_total_tokens: 1024}
decode: {max_total_tokens: 5, num_reserved_decode_tokens: 0, clip_max_new_tokens: 1}
timing: {prefill_ms: 150, decode_ms: 20}
timeouts: {bootstrap_s: 2, waiting_s: 2, heartbeat_interval_s: 0.5, http_s: 0.2}
workload:
  script:
  - {at_s: 0.754, input_tokens: 2, output_tokens: 1}
  - {at_s: 0.602, input_tokens: 1, output_tokens: 4}
