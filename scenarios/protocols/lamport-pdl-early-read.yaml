version: 1
kind: allreduce
description: A kernel that overlaps the one before it reads the control words before it waits
pdl: true
pdl_wait: after-control-words
repair: {pdl_wait: first}
