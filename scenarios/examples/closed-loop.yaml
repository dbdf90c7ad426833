version: 1
description: Llama-3.1-70B with unequal TP sizes, and 64 clients that each wait for their answer.
model: llama-3.1-70b
page_size: 16
prefill: {tp_size: 4}
decode: {tp_size: 8}
workload:
  requests: 400
  max_concurrency: 64
  input_tokens: {distribution: uniform, min: 500, max: 3500}
  output_tokens: {distribution: uniform, min: 100, max: 700}
