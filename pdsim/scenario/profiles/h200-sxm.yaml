version: 1
name: h200-sxm
origin: datasheet
description: NVIDIA H200 SXM 141 GB. Peaks are the datasheet's; all-reduce is the H100's.
memory_gb: 150.7
memory_gb_per_s: 4800
bf16_tflops: 989
fp8_tflops: 1979
compute_capability: [9, 0]
multicast: true
host_copy_gb_per_s: 50
# The H100 fit: both cards have the same NVLink.
all_reduce:
- {ranks: 2, latency_us: 18.8, gb_per_s: 294}
- {ranks: 4, latency_us: 24.4, gb_per_s: 230}
- {ranks: 8, latency_us: 35.0, gb_per_s: 209}
