description: Long prompts, cut into chunks of 2,048 tokens.
model: llama-3.1-8b
shared_card: true
page_size: 16
prefill: {max_total_tokens: 98304, max_running_requests: 128, chunked_prefill_size: 2048}
decode: {max_total_tokens: 131072, max_running_requests: 128}
workload:
  requests: 13
  rate_per_s: 3
  input_tokens: {distribution: uniform, min: 4000, max: 10000}
  output_tokens: 32
