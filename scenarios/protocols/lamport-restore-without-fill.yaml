version: 1
kind: allreduce
description: A restore maps new memory but puts no sentinels in it, and a graph is replayed
calls: [{graph: decode}, checkpoint, restore, {graph: decode}]
restore: [reset_control, device_sync, barrier]
repair: {restore: [fill, reset_control, device_sync, barrier]}
