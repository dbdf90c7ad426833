"""How KV gets from prefill to decode: the two ends of a transfer, and each pair of them."""
