description: Two prefill replicas, and four shared openings of 2,048 tokens.
model: llama-3.1-8b
shared_card: true
page_size: 16
router: {policy: cache_aware}
prefill: {replicas: 2, max_total_tokens: 32768, max_running_requests: 128}
decode: {max_total_tokens: 65536, max_running_requests: 128}
workload:
  requests: 60
  rate_per_s: 12
  input_tokens: {distribution: uniform, min: 2200, max: 2800}
  prefix_tokens: 2048
  prefixes: 4
  output_tokens: 48
