version: 1
kind: allreduce
description: Torch symmetric memory's in-place two-shot all-reduce
algorithm: signal-pad-two-shot
ranks: 3
calls: [3, 1]
