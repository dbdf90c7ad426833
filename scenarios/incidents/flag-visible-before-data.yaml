version: 1
kind: allreduce
description: Without a release, a barrier's flag overtakes the partial sums
source: https://github.com/vllm-project/vllm/pull/2760
algorithm: counter-two-shot
calls: [2, 2]
release: false
repair: {release: true}
