version: 1
description: H5, an abort in prefill's waiting queue keeps the metadata slot
source: https://github.com/sgl-project/sglang/pull/17483
model: toy
patches: [metadata-slot-leak-on-waiting-queue-abort]
