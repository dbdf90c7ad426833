version: 1
kind: ring
description: The shared-memory ring of SGLang's shm_broadcast, with fences
readers: 2
chunks: 2
messages: 5
