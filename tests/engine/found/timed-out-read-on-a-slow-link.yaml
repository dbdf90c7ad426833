version: 1
seed: 11100
description: A read that timed out must land when its fault says, however slow the link
model: toy-hybrid
prefill: {tp_size: 2, pp_size: 2, max_total_tokens: 16, chunked_prefill_size: 6, enable_hierarchical_cache: true,
  hicache_ratio: 4}
decode: {max_total_tokens: 1024, num_reserved_decode_tokens: 0, enable_radix_cache: true}
link: {bandwidth_gb_per_s: 1.7e-05}
timing: {prefill_ms: 60, decode_ms: 20}
timeouts: {bootstrap_s: 2, waiting_s: 2, heartbeat_interval_s: 0.5, late_write_s: 0.5, http_s: 0.2}
workload:
  script:
  - {input_tokens: 4, output_tokens: 2, prefix: 1}
  - {at_s: 0.252, input_tokens: 13, output_tokens: 1}
faults:
- {kind: timeout_write, request: 0, by_ms: 285}
transfer: {mode: pull, lease_s: 2, kv_load_failure_policy: recompute}
speculative: {accept_length: 1}
lora: {max_loras_per_batch: 1}
priority: {}
