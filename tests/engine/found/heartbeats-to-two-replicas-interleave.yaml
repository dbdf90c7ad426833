version: 1
description: Paced probes of two replicas follow each other without a gap, and are no tight loop
model: toy
prefill: {replicas: 2}
link: {latency_us: 10000}
timing: {prefill_ms: 60, decode_ms: 20}
timeouts: {heartbeat_interval_s: 0.01}
workload:
  script:
  - {input_tokens: 8, output_tokens: 1}
  - {at_s: 0.015, input_tokens: 8, output_tokens: 1}
faults:
- {kind: delay_write, by_ms: 60000}
