description: "Search for H4, an abort unseen in prealloc, in a form that SGLang can confirm"
scheduler: sglang-base
patches: [h4-abort-unseen-in-ready-prealloc]
model: toy
timing: {}
workload: {requests: 20, input_tokens: 64, output_tokens: 16}
fuzz: {profile: sglang}
