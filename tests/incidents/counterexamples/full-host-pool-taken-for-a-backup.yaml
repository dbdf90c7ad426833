version: 1
source: https://github.com/sgl-project/sglang/pull/27108
model: toy
patches: [full-host-pool-taken-for-a-backup]
prefill: {max_total_tokens: 12, enable_hierarchical_cache: true, hicache_ratio: 0.5}
decode: {max_total_tokens: 1024, num_reserved_decode_tokens: 0}
timing: {prefill_ms: 60, decode_ms: 20}
timeouts: {bootstrap_s: 2, waiting_s: 2, heartbeat_interval_s: 0.5, late_write_s: 0.5, http_s: 0.2}
workload:
  script:
  - {input_tokens: 7, output_tokens: 1}
