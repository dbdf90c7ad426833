version: 1
description: Whether speculative decoding pays at this load; compare with --set speculative=null
model: llama-3.1-70b
page_size: 64
speculative: {num_draft_tokens: 4, accept_length: 2.4}
prefill: {tp_size: 4}
decode: {tp_size: 4}
workload: {requests: 160, max_concurrency: 32, input_tokens: 512, output_tokens: 256}
