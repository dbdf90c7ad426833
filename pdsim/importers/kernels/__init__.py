"""FlashInfer's all-reduce kernels, compiled from an include tree to PTX."""
