"""What a request waits for in each stage on its way to the first token."""

TTFT_STAGES = {
    "prefill_prepare": "waiting for prefill's server and scheduler to take the request in",
    "decode_prepare": "waiting for decode's server and scheduler to take the request in",
    "decode_bootstrap": "waiting for decode to admit it, mostly for want of free KV pages",
    "prefill_bootstrap": "waiting for prefill's scheduler to see that it may start",
    "prefill_waiting": "queued for a prefill batch, for want of compute or of free KV pages",
    "prefill_forward": "in the prompt's own batches",
    "prefill_transfer_kv_cache": "moving KV to decode",
    "decode_transferred": "moving KV to decode",
    "decode_waiting": "waiting for a place in the running batch",
}
