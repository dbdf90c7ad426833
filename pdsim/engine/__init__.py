"""The prefill/decode scheduler: one copy of the code for every backend."""
