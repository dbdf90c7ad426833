version: 1
source: https://github.com/sgl-project/sglang/issues/26921
model: toy
patches: [host-writes-end-rank-by-rank]
prefill: {tp_size: 2, max_total_tokens: 1024, enable_hierarchical_cache: true, hicache_ratio: 4}
decode: {max_total_tokens: 1024, num_reserved_decode_tokens: 0}
timing: {prefill_ms: 60, decode_ms: 20}
timeouts: {bootstrap_s: 2, waiting_s: 2, heartbeat_interval_s: 0.5, late_write_s: 0.5, http_s: 0.2}
workload:
  script:
  - {input_tokens: 1, output_tokens: 1, prefix: 2}
faults:
- {kind: delay_write, part: host, request: 0, rank: 1, by_ms: 70}
