version: 1
kind: allreduce
description: A larger grid meets a row that a slow peer has not yet brought up to date
# Found in the model only; no report is known. phase-own-row-last repairs it with a patch.
algorithm: phase-two-shot
calls: [1, {packets: 2, blocks: 2}]
repair: {calls: [{packets: 1, blocks: 2}, {packets: 2, blocks: 2}]}
