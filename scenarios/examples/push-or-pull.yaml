version: 1
description: Long prompts over a slow link; compare with --set transfer.mode=pull
page_size: 64
prefill: {chunked_prefill_size: 2048}
link: {bandwidth_gb_per_s: 12.5}
workload: {requests: 200, rate_per_s: 1, input_tokens: 8192, output_tokens: 128}
