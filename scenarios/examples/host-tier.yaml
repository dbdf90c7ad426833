version: 1
description: How large a host tier 40 shared documents need; vary prefill.hicache_ratio
page_size: 64
prefill: {max_total_tokens: 64000, enable_hierarchical_cache: true, hicache_ratio: 2}
workload:
  requests: 400
  rate_per_s: 3
  prefixes: 40
  prefix_tokens: 5000
  input_tokens: 5200
  output_tokens: 64
