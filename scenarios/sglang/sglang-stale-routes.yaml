description: After a prefill restart that falls between heartbeats, decode writes to the old ports
scheduler: sglang-0.5.23
model: toy
timing: {}
workload:
  script:
    - {input_tokens: 10, output_tokens: 4}
    - {at_s: 60, input_tokens: 10, output_tokens: 4}
faults:
  - {kind: crash, role: prefill, at_s: 1, restart_after_ms: 7000}
