description: One failed write fails every request to that decode rank until the next session probe
scheduler: sglang-0.5.23
model: toy
timing: {}
workload:
  script:
    - {input_tokens: 10, output_tokens: 4}
    - {at_s: 20, input_tokens: 10, output_tokens: 4}
faults:
  - {kind: fail_write, request: 0}
