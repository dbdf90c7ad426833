version: 1
seed: 1
model: toy-swa-hybrid
prefill: {max_total_tokens: 1024, enable_hierarchical_cache: true, hicache_ratio: 1}
decode: {max_total_tokens: 1024, num_reserved_decode_tokens: 0, enable_radix_cache: true}
timing: {prefill_ms: 60, decode_ms: 20}
timeouts: {bootstrap_s: 2, waiting_s: 2, heartbeat_interval_s: 0.5, late_write_s: 0.5, http_s: 0.2}
workload:
  script:
  - {input_tokens: 1, output_tokens: 1}
faults:
- {kind: delay_write, part: host, request: 0, by_ms: 110}
- kind: flush_cache
  when: {point: decode.running, request: 0}
  after_ms: 2
  role: prefill
transfer: {lease_s: 2}
speculative: {}
lora: {}
priority: {}
