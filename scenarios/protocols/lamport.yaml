version: 1
kind: allreduce
description: Lamport one-shot with three buffers, as it should be
algorithm: lamport-one-shot
ranks: 2
dtype: bf16                # fp16, fp32
calls: [1, 1, 1, 1]        # 16-byte packets in each call
buffers: 3
clear: next-call           # or same-call
clear_extent: previous     # or current
fill: word                 # or element, half, none
poll: word                 # or element, first-word
sanitize: true
init: [fill, device_sync, barrier]
