version: 1
source: https://github.com/smg-project/smg/pull/2466
model: toy
patches: [bootstrap-deadline-races-decode-queue]
prefill: {max_total_tokens: 1024}
decode: {max_total_tokens: 11, num_reserved_decode_tokens: 2}
timing: {prefill_ms: 60, decode_ms: 20}
timeouts: {bootstrap_s: 0.15, waiting_s: 2, heartbeat_interval_s: 0.5, http_s: 0.2}
workload:
  script:
  - {input_tokens: 3, output_tokens: 5, samples: 2}
