description: "Search for H6, a failed lookup taken for ready, in a form that SGLang can confirm"
scheduler: sglang-base
patches: [h6-failed-lookup-lifted-to-ready]
model: toy
timing: {}
workload: {requests: 20, input_tokens: 64, output_tokens: 16}
fuzz: {profile: sglang}
