description: Over NIXL, a pipelined prefill without MLA crashes on its first request
model: toy
timing: {}
prefill:
  pp_size: 2
  engine_args: {disaggregation_transfer_backend: nixl}
workload:
  script:
    - {input_tokens: 10, output_tokens: 4}
