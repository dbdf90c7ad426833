version: 1
kind: allreduce
description: A real hang, since a host barrier does not wait for the fill; a blocking copy masks it
source: https://github.com/flashinfer-ai/flashinfer/pull/3939
# The reviewed code had a blocking copy here by accident: see lamport-blocking-copy.
calls: [1]
init: [fill, barrier]
repair: {init: [fill, device_sync, barrier]}
