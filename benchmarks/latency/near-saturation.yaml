description: 80% of the 32 requests a second at which the card saturates.
model: llama-3.1-8b
shared_card: true
page_size: 16
prefill: {max_total_tokens: 98304, max_running_requests: 128}
decode: {max_total_tokens: 131072, max_running_requests: 128}
workload: {requests: 130, rate_per_s: 28, input_tokens: 1024, output_tokens: 64}  # draws 25.7 a second
