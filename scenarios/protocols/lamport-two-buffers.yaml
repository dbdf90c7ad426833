version: 1
kind: allreduce
description: With two buffers, the deferred clear erases a fast peer's next push
buffers: 2
repair: {clear: same-call}
