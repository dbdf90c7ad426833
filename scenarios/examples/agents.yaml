version: 1
description: Agents whose context grows across tool calls; compare router.policy=round_robin.
page_size: 64
prefill: {replicas: 4}
decode: {replicas: 2}
router: {policy: cache_aware}
workload:
  requests: 1500
  rate_per_s: 2
  prefixes: 4
  prefix_tokens: 2048
  input_tokens: {distribution: lognormal, mean: 4000, std: 1500, min: 2100}
  output_tokens: {distribution: exponential, mean: 150, max: 2000}
  turns: {distribution: uniform, min: 2, max: 12}
  turn_input_tokens: {distribution: lognormal, mean: 600, std: 800, max: 8000}
  pause_s: {distribution: exponential, mean: 3}
