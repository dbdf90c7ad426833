version: 1
kind: allreduce
description: With one buffer, a fast peer's next push is summed too early
buffers: 1
clear: same-call
repair: {buffers: 2}
