version: 1
kind: allreduce
description: A slow rank's fill erases the first push of a fast one
source: https://github.com/flashinfer-ai/flashinfer/pull/1138
calls: [1]
init: [fill, device_sync]
repair: {init: [fill, device_sync, barrier]}
