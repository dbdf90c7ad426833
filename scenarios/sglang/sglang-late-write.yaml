description: A write that outlasts the deferred release lands in another request's pages
scheduler: sglang-0.5.23
model: toy
timing: {}
prefill: {replicas: 2}
decode: {max_total_tokens: 64, num_reserved_decode_tokens: 4}
workload:
  script:
    - {input_tokens: 40, output_tokens: 4}
    - {at_s: 31, input_tokens: 40, output_tokens: 20}
faults:
  - {kind: delay_write, request: 0, by_ms: 31100}
  - {kind: abort, request: 0, when: {point: prefill.write, request: 0}}
