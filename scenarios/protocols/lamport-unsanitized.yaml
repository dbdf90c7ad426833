version: 1
kind: allreduce
description: An input of -0.0 is the sentinel, so it never seems to arrive
inputs: signed-zeros
sanitize: false
repair: {sanitize: true}
