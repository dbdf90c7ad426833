version: 1
kind: allreduce
description: Three ranks with changing sizes and torn packets
ranks: 3
calls: [2, 1, 1, 2]
