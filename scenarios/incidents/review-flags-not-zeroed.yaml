version: 1
kind: allreduce
description: Latent; with an allocator that does not zero, the first barrier passes early
source: https://github.com/flashinfer-ai/flashinfer/pull/3939
algorithm: phase-two-shot
calls: [3, 3]
allocator: dirty  # `zeroed` hides it
repair: {init: [zero_flags, device_sync, barrier]}
