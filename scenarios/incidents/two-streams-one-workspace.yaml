version: 1
kind: allreduce
description: Two streams read the same round, and one consumes the other's packets
source: https://github.com/sgl-project/sglang/pull/31135
calls: [{stream: 0}, {stream: 1}]
buffers: 2
clear: same-call
sentinel: positive-zero
tearing: none
# The report is of a hang. The model reaches a wrong sum sooner: see it with `ignore: []`.
ignore: [corruption]
repair: {workspace_per_stream: true, tearing: word, ignore: []}
