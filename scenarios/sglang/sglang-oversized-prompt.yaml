description: A prompt that passes intake but can never be preallocated blocks decode's queue
scheduler: sglang-0.5.23
model: toy
timing: {}
# 100 tokens pass the length check, but 100 + 512 reserved exceed the pool.
decode: {max_total_tokens: 600}
workload:
  script:
    - {input_tokens: 100, output_tokens: 4}
    - {at_s: 1, input_tokens: 10, output_tokens: 4}
