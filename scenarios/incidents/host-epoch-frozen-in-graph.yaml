version: 1
kind: allreduce
description: A graph freezes the round's flag value, so the last replay's flag ends the wait
source: https://github.com/vllm-project/vllm/pull/46913
algorithm: flag-one-shot
calls: [{graph: first}, {graph: second}, {graph: first}]
round_state: host
repair: {round_state: device}
