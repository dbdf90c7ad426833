description: Light load, about a sixth of saturation.
model: llama-3.1-8b
shared_card: true
page_size: 16
prefill: {max_total_tokens: 98304, max_running_requests: 128}
decode: {max_total_tokens: 131072, max_running_requests: 128}
workload: {requests: 33, rate_per_s: 6, input_tokens: 1024, output_tokens: 64}
