version: 1
kind: allreduce
description: With one flag per peer, a fast rank overwrites a count before it is seen
source: https://github.com/vllm-project/vllm/pull/8558
algorithm: counter-one-shot
calls: [1, 1]
flag_tables: 1
repair: {flag_tables: 2}
