version: 1
kind: window
description: One rank's pool grows and registers a window, while its peer launches the all-reduce
source: https://github.com/pytorch/pytorch/pull/192112
initial_segments: 1
steps:
  - {allocate: hidden, packets: 1}
  - {allocate: scratch, packets: [1, 2]}  # outgrows the segment on rank 1 only
  - {all_reduce: hidden}
repair: {late_segments: local}
