version: 1
kind: allreduce
description: Two ranks of four rendezvous on the world group, which the others never join
source: https://github.com/flashinfer-ai/flashinfer/pull/3247
calls: [1]
world_size: 4
rendezvous: world
repair: {rendezvous: group}
