version: 1
kind: ring
description: On a weakly ordered CPU, the written flag overtakes the message
fences: false
repair: {fences: true}
