"""FlashInfer's own all-reduce kernels on one card, with ranks as streams."""
