description: A decode pool too small for its answers, with almost nothing reserved.
model: llama-3.1-8b
shared_card: true
page_size: 16
prefill: {max_total_tokens: 98304, max_running_requests: 128}
decode: {max_total_tokens: 12288, max_running_requests: 128, num_reserved_decode_tokens: 16}
workload: {requests: 36, rate_per_s: 24, input_tokens: 256, output_tokens: 320}
