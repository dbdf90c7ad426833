version: 1
kind: allreduce
description: Barriers pair blocks by index, so ranks that launch different grids go wrong
algorithm: phase-two-shot
calls: [2]
blocks: [1, 2]
repair: {blocks: 2}
