version: 1
kind: allreduce
description: A buffer rounded to 16 bytes leaves its second stage aligned to only 8
source: https://github.com/flashinfer-ai/flashinfer/pull/4473
algorithm: lamport-two-shot
calls: [2, 2]
patches: [stage_offset_misaligned.py:HalvedBuffer]
repair: {patches: []}
