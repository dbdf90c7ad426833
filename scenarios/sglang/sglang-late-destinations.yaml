description: Destinations that reach prefill after it has dropped the request leave a room for good
model: toy
timing: {}
workload:
  script:
    - {input_tokens: 10, output_tokens: 4}
faults:
  - {kind: abort, request: 0, when: {point: prefill.bootstrap, request: 0}}
