version: 1
name: a100-sxm
origin: datasheet
description: NVIDIA A100 SXM 80 GB. Peaks are the datasheet's; the rest is scaled from the H100's.
memory_gb: 85.9
memory_gb_per_s: 2039
bf16_tflops: 312
compute_capability: [8, 0]
multicast: false
host_copy_gb_per_s: 25
efficiency: {matmul: 0.79, attention: 0.55, memory: 0.86, kv_memory: 0.8}
kernels: {fp8_kv: 0.69}
overhead: {layer_us: 0}
engine: sglang
# The H100's, with its rates scaled by the ratio of the NVLink peaks, 600 to 900 GB/s.
all_reduce:
- {ranks: 2, latency_us: 18.8, gb_per_s: 196}
- {ranks: 4, latency_us: 24.4, gb_per_s: 153}
- {ranks: 8, latency_us: 35.0, gb_per_s: 139}
- {ranks: 2, latency_us: 2.7, gb_per_s: 180, algorithm: custom}
- {ranks: 4, latency_us: 3.2, gb_per_s: 110, algorithm: custom}
- {ranks: 8, latency_us: 4.5, gb_per_s: 89, algorithm: custom}
all_to_all: {latency_us: 13, gb_per_s: 213}
