version: 1
description: Long prompts over a 25 Gbit/s link, where moving the KV takes longer than computing it.
page_size: 64
link: {bandwidth_gb_per_s: 3.1, latency_us: 50}
workload: {requests: 300, rate_per_s: 2, input_tokens: 8192, output_tokens: 128}
