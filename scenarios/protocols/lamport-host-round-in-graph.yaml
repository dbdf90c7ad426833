version: 1
kind: allreduce
description: A graph freezes the buffer index that the host passes in
calls: [{graph: decode}, {graph: decode}]
round_state: host
repair: {round_state: device}
