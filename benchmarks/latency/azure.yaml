description: Forty requests from the tenth minute of Azure's 2023 conversation trace, given by --trace.
model: llama-3.1-8b
shared_card: true
page_size: 16
prefill: {max_total_tokens: 98304, max_running_requests: 128}
decode: {max_total_tokens: 131072, max_running_requests: 128}
workload: {trace: azure_2023_conversation.csv, start_s: 600, requests: 40, speedup: 2}
