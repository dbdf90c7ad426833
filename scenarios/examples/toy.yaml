version: 1
description: The checksum model, small enough for every backend; a wrong page changes its tokens.
model: toy
prefill: {chunked_prefill_size: 64, max_total_tokens: 8192}
decode: {max_total_tokens: 8192, num_reserved_decode_tokens: 16}
workload:
  requests: 20
  rate_per_s: 50
  input_tokens: {distribution: uniform, min: 8, max: 200}
  output_tokens: {distribution: uniform, min: 1, max: 16}
