version: 1
kind: allreduce
description: No device sync, but a blocking copy drains the stream and hides that
source: https://github.com/flashinfer-ai/flashinfer/pull/3939
init: [fill, blocking_copy, barrier]
