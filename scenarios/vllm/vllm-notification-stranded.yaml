version: 1
description: vLLM's decode turns its first request away, and prefill keeps the blocks for 30 s.
model: toy
page_size: 4
prefill: {max_total_tokens: 64}
decode: {max_total_tokens: 8}
workload:
  script:
    - {input_tokens: 12, output_tokens: 1}
