version: 1
name: a100-sxm
origin: datasheet
description: NVIDIA A100 SXM 80 GB. Peaks are the datasheet's; all-reduce is scaled from the H100's.
memory_gb: 85.9
memory_gb_per_s: 2039
bf16_tflops: 312
compute_capability: [8, 0]
multicast: false
host_copy_gb_per_s: 25
# The H100 fit, with its rates scaled by the ratio of the NVLink peaks, 600 to 900 GB/s.
all_reduce:
- {ranks: 2, latency_us: 18.8, gb_per_s: 196}
- {ranks: 4, latency_us: 24.4, gb_per_s: 153}
- {ranks: 8, latency_us: 35.0, gb_per_s: 139}
