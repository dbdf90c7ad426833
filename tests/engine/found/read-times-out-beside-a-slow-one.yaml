version: 1
seed: 1
model: toy-swa-hybrid
prefill: {pp_size: 2, max_total_tokens: 1024, enable_hierarchical_cache: true, hicache_ratio: 1}
decode: {max_total_tokens: 1024, num_reserved_decode_tokens: 0, enable_radix_cache: true}
timing: {prefill_ms: 60, decode_ms: 20}
timeouts: {bootstrap_s: 2, waiting_s: 2, heartbeat_interval_s: 0.5, late_write_s: 0.5, http_s: 0.2}
workload:
  script:
  - {input_tokens: 1, output_tokens: 1}
faults:
- {kind: delay_write, request: 0, by_ms: 621}
- {kind: timeout_write, request: 0, by_ms: 110}
transfer: {mode: pull, lease_s: 2}
speculative: {}
lora: {}
priority: {}
