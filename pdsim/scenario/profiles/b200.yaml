version: 1
name: b200
origin: datasheet
description: NVIDIA B200 (HGX) 180 GiB. Peaks are the datasheet's; kernels are fitted to public timings.
memory_gb: 193.3
memory_gb_per_s: 7700
bf16_tflops: 2250
fp8_tflops: 4500
fp4_tflops: 9000
compute_capability: [10, 0]
multicast: true
host_copy_gb_per_s: 50
# From scripts/fit_kernels.py.
efficiency: {matmul: 0.68, attention: 0.43, memory: 0.83, kv_memory: 0.92}
kernels: {latency_us: 2.5, fp8_kv: 0.87, fp8: 0.76, fp4: 0.55,
  decode_attention: 1.2, fp8_decode_attention: 2.3}
overhead: {layer_us: 0}
engine: sglang
all_reduce:
- {ranks: 2, latency_us: 11.8, gb_per_s: 455}
- {ranks: 4, latency_us: 17.5, gb_per_s: 337}
- {ranks: 8, latency_us: 28.4, gb_per_s: 314}
- {ranks: 2, latency_us: 4.8, gb_per_s: 512, algorithm: custom}
- {ranks: 4, latency_us: 5.3, gb_per_s: 219, algorithm: custom}
- {ranks: 8, latency_us: 6.3, gb_per_s: 239, algorithm: custom}
all_to_all: {latency_us: 22, gb_per_s: 730}
