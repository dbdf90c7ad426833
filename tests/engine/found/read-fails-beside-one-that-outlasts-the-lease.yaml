version: 1
description: The leader's read fails while another rank's outlasts the lease
model: toy
prefill: {max_total_tokens: 1024}
decode: {tp_size: 2, max_total_tokens: 1024, num_reserved_decode_tokens: 0}
link: {bandwidth_gb_per_s: 1.4e-05}
timing: {prefill_ms: 60, decode_ms: 20}
timeouts: {bootstrap_s: 2, waiting_s: 2, heartbeat_interval_s: 0.5, late_write_s: 0.5, http_s: 0.2}
workload:
  script:
  - {input_tokens: 67, output_tokens: 1}
faults:
- {kind: timeout_write, request: 0, to_rank: 0, by_ms: 450}
transfer: {mode: pull, lease_s: 2, kv_load_failure_policy: recompute}
