"""FlashInfer's own all-reduce kernels as a flag protocol."""
