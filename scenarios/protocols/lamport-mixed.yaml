version: 1
kind: allreduce
description: One-shot and two-shot calls, a graph and a checkpoint on one workspace
multicast: auto
calls:
  - {packets: 3, algorithm: lamport-two-shot}
  - {packets: 1, graph: decode}
  - 2
  - checkpoint
  - restore
  - {packets: 1, graph: decode}
  - {packets: 3, algorithm: lamport-two-shot}
  - {packets: 1, graph: decode}
  - 3
