version: 1
kind: window
description: Ranks place a tensor at different offsets of one window, and sum other memory
initial_segments: 1
steps:
  - {allocate: scratch, packets: [0, 1]}
  - {allocate: hidden, packets: 1}
  - {all_reduce: hidden}
repair: {initial_segments: 0, late_segments: local}
