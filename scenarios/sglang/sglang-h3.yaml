description: "Search for H3, a prompt that can never be admitted, in a form that SGLang can confirm"
scheduler: sglang-base
patches: [h3-intake-ignores-decode-reserve]
model: toy
timing: {}
workload: {requests: 20, input_tokens: 64, output_tokens: 16}
fuzz: {profile: sglang}
