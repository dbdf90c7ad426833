description: DP attention divides the chunk size to less than a page, and prefill then runs nothing
model: toy
timing: {}
page_size: 16
prefill:
  {tp_size: 2, dp_size: 2, enable_dp_attention: true, chunked_prefill_size: 16, max_total_tokens: 256}
decode: {max_total_tokens: 1024}
workload:
  script:
    - {input_tokens: 20, output_tokens: 4}
