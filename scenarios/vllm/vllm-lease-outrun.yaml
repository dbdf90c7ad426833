version: 1
description: Prefill pauses for 16 s late in a lease, and vLLM's decode reads another request's KV.
model: toy
page_size: 4
prefill: {max_total_tokens: 16}
decode: {max_total_tokens: 64, max_running_requests: 1}
timing: {prefill_ms: 60, decode_ms: 1000}
workload:
  script:
    - {input_tokens: 4, output_tokens: 50}  # keeps decode's one running slot
    - {at_s: 1, input_tokens: 12, output_tokens: 2}
    - {at_s: 40, input_tokens: 14, output_tokens: 1}  # takes the blocks of the one before
faults:
  - {kind: pause, role: prefill, at_s: 19.5, for_ms: 16000}
