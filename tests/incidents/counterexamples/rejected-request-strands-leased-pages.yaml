version: 1
source: https://github.com/vllm-project/vllm/pull/41269
model: toy
patches: [rejected-request-strands-leased-pages]
prefill: {max_total_tokens: 25}
decode: {max_total_tokens: 24, num_reserved_decode_tokens: 0}
timing: {prefill_ms: 60, decode_ms: 20}
timeouts: {bootstrap_s: 2, waiting_s: 2, heartbeat_interval_s: 0.5, late_write_s: 0.5, http_s: 0.2}
workload:
  script:
  - {at_s: 0.4, input_tokens: 1, output_tokens: 1}
  - {input_tokens: 1, output_tokens: 1}
  - {input_tokens: 24, output_tokens: 1}
transfer: {mode: pull, lease_s: 0.3}
