"""A simulation-first testbed for prefill/decode disaggregated LLM serving."""
