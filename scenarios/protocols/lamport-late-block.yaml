version: 1
kind: allreduce
description: Without the arrival counter, a late block reads the next round's buffer
calls: [2, 2]
blocks: 2
arrival_counter: false
tearing: none
repair: {arrival_counter: true, tearing: word}
