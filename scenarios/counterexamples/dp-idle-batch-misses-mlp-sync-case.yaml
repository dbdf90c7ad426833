version: 1
description: What the search found for this incident; it also fails on real processes
source: https://github.com/sgl-project/sglang/pull/25404
model: toy
patches: [dp-idle-batch-misses-mlp-sync]
prefill: {max_total_tokens: 1024}
decode: {tp_size: 2, dp_size: 2, enable_dp_attention: true, max_total_tokens: 1024, num_reserved_decode_tokens: 0}
timing: {prefill_ms: 60, decode_ms: 20}
timeouts: {bootstrap_s: 2, waiting_s: 2, heartbeat_interval_s: 0.5, http_s: 0.2}
workload:
  script:
  - {input_tokens: 1, output_tokens: 2}
