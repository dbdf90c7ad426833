"""Real CUDA kernels for the Lamport all-reduce, built at run time from scenario keys."""
