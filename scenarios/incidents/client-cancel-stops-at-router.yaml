version: 1
description: A client's cancel stops at the router while prefill is open
source: https://github.com/ai-dynamo/dynamo/pull/14775
model: toy
patches: [client-cancel-stops-at-router]
