version: 1
kind: allreduce
description: A message spills into the next buffer, where a clear erases it
source: https://github.com/flashinfer-ai/flashinfer/pull/1991
calls: [2, 2]
workspace_packets: 1
validate_size: false
# The report is of a hang. The model reaches a wrong sum sooner: see it with `ignore: []`.
ignore: [corruption]
# `validate_size` alone turns the hang into a refusal; the caller then makes a larger workspace.
repair: {validate_size: true, workspace_packets: 2, ignore: []}
