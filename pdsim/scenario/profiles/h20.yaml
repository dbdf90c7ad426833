version: 1
name: h20
origin: datasheet
description: NVIDIA H20 96 GB. Peaks are an operator's figures; no kernel timings were at hand.
memory_gb: 102.6
memory_gb_per_s: 4000
bf16_tflops: 148
fp8_tflops: 296
compute_capability: [9, 0]
multicast: true
host_copy_gb_per_s: 50
network_gb_per_s: 25  # four NICs of 400 Gbit/s to a node
# Assumed: with a seventh of the H100's arithmetic, memory and power hold its kernels back less.
efficiency: {matmul: 0.9, attention: 0.8, memory: 0.86, kv_memory: 0.84}
kernels: {fp8: 0.95, experts: 0.8, fp8_kv: 0.69, decode_attention: 1.1, fp8_decode_attention: 1.9}
overhead: {layer_us: 0}
engine: sglang
# The H100's: both cards have the same NVLink.
all_reduce:
- {ranks: 2, latency_us: 18.8, gb_per_s: 294}
- {ranks: 4, latency_us: 24.4, gb_per_s: 230}
- {ranks: 8, latency_us: 35.0, gb_per_s: 209}
- {ranks: 2, latency_us: 2.7, gb_per_s: 270, algorithm: custom}
- {ranks: 4, latency_us: 3.2, gb_per_s: 165, algorithm: custom}
- {ranks: 8, latency_us: 4.5, gb_per_s: 134, algorithm: custom}
all_to_all: {latency_us: 13, gb_per_s: 320}
