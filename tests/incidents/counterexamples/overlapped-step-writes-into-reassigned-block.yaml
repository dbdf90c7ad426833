version: 1
source: https://github.com/vllm-project/vllm/pull/45357
model: toy
patches: [overlapped-step-writes-into-reassigned-block]
page_size: 4
prefill: {max_total_tokens: 1024}
decode: {max_total_tokens: 17, num_reserved_decode_tokens: 0}
timing: {prefill_ms: 10, decode_ms: 20}
timeouts: {bootstrap_s: 2, waiting_s: 2, heartbeat_interval_s: 0.5, http_s: 0.2}
workload:
  script:
  - {input_tokens: 1, output_tokens: 1}
  - {input_tokens: 7, output_tokens: 3, samples: 2}
