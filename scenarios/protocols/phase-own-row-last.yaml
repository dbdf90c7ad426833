version: 1
kind: allreduce
description: A patched phase barrier that is safe when the grid grows
algorithm: phase-two-shot
calls: [1, {packets: 2, blocks: 2}]
patches: [own_row_last.py:OwnRowLast]
