description: Prefill rejects a prompt without telling decode, which holds its pages for 300 s
model: toy
timing: {}
patches: [router-leaves-other-leg]
prefill: {max_total_tokens: 64}
decode: {max_total_tokens: 1024}
workload:
  script:
    - {input_tokens: 100, output_tokens: 4}
