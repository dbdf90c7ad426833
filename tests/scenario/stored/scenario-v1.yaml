# Format version 1, as released. Never edit this: add a file for a new version.
version: 1
kind: serving
description: A stored sample.
seed: 7
model: {base: toy, num_hidden_layers: 6}
quantization: bf16
kv_cache_dtype: fp8
dtype: fp16
context_length: 4096
hardware: profile-v1.yaml
scheduler: reference
patches: []
page_size: 16
prefill: {replicas: 2, tp_size: 2, pp_size: 2, chunked_prefill_size: 256, disable_radix_cache: true}
decode:
  tp_size: 4
  dp_size: 2
  enable_dp_attention: true
  max_total_tokens: 4096
  num_reserved_decode_tokens: 32
  disable_overlap_schedule: true
router: {policy: power_of_two}
link: {bandwidth_gb_per_s: 25, latency_us: 5}
timing: {prefill_ms: 5, decode_ms: 1}
timeouts: {bootstrap_s: 30, waiting_s: 30}
workload:
  requests: 10
  rate_per_s: 4
  input_tokens: {distribution: lognormal, mean: 200, std: 100, max: 1000}
  output_tokens: 8
  turns: 2
  pause_s: {distribution: exponential, mean: 0.5}
faults:
- {kind: abort, request: 2, when: {point: decode.transfer, request: 2, rank: 1}}
- {kind: crash, role: prefill, replica: 1, at_s: 1, restart_after_ms: 100}
