description: A request that is aborted in prefill's waiting queue leaves its room behind for good
scheduler: sglang-0.5.23
model: toy
timing: {}
prefill: {chunked_prefill_size: 16}
workload:
  script:
    - {input_tokens: 64, output_tokens: 4}
    - {input_tokens: 10, output_tokens: 4}
faults:
  - {kind: abort, request: 1, when: {point: prefill.waiting, request: 1}}
