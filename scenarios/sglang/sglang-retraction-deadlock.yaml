description: Finished transfers hold the memory that a retracted request needs, and are never polled
scheduler: sglang-0.5.23
model: toy
timing: {}
decode: {max_total_tokens: 140, num_reserved_decode_tokens: 10}
workload:
  script:
    - {input_tokens: 1, output_tokens: 80}
    - {input_tokens: 1, output_tokens: 80}
    - {at_s: 0.1, input_tokens: 1, output_tokens: 2}
    - {at_s: 0.1, input_tokens: 1, output_tokens: 2}
    - {at_s: 0.1, input_tokens: 1, output_tokens: 2}
    - {at_s: 0.1, input_tokens: 1, output_tokens: 2}
    - {at_s: 0.1, input_tokens: 1, output_tokens: 2}
    - {at_s: 0.1, input_tokens: 1, output_tokens: 2}
    - {at_s: 0.1, input_tokens: 1, output_tokens: 2}
faults:
  - {kind: delay_write, request: 2, by_ms: 1000}
