version: 1
kind: allreduce
description: A small call clears too little of a large one, whose leftovers are summed later
source: https://github.com/NVIDIA/TensorRT-LLM/pull/6237
algorithm: lamport-two-shot
calls: [2, 1, 1, 2]
clear_extent: current
repair: {clear_extent: previous}
