description: "Search for H5, a slot leaked by an abort, in a form that SGLang can confirm"
scheduler: sglang-base
patches: [metadata-slot-leak-on-waiting-queue-abort]
model: toy
timing: {}
workload: {requests: 20, input_tokens: 64, output_tokens: 16}
fuzz: {profile: sglang}
