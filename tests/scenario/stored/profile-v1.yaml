# Format version 1, as released; the figures are made up. Never edit this.
version: 1
name: stored
origin: measured
description: A stored sample.
memory_gb: 40
memory_gb_per_s: 1000
bf16_tflops: 100
fp8_tflops: 200
compute_capability: [9, 0]
multicast: true
gpus_per_node: 4
host_copy_gb_per_s: 20
efficiency: {matmul: 0.5, attention: 0.3, memory: 0.8}
overhead: {layer_us: 10, tick_us: 100, control_us: 50}
all_reduce:
- {ranks: 2, latency_us: 10, gb_per_s: 100}
