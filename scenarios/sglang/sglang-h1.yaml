description: "Search for H1, a late write into reused pages, in a form that SGLang can confirm"
scheduler: sglang-base
patches: [decode-frees-pages-under-inflight-write]
model: toy
timing: {}
workload: {requests: 20, input_tokens: 64, output_tokens: 16}
# One prefill rank writes in order, so its late write is overwritten by the next owner's own.
prefill: {replicas: 2}
fuzz: {profile: sglang, fault_kinds: [abort, delay_write]}
