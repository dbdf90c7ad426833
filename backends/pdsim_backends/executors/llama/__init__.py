"""A Llama-architecture forward pass over paged KV."""
