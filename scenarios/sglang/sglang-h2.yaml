description: "Search for H2, transfers left unpolled behind a retraction, in a form that SGLang can confirm"
scheduler: sglang-base
patches: [h2-transfers-unpolled-while-retracted]
model: toy
timing: {}
workload: {requests: 20, input_tokens: 64, output_tokens: 16}
fuzz:
  profile: sglang
  fault_kinds: [delay_write]
  # It takes requests that outgrow what admission foresaw, and reserves that outweigh one of them.
  ranges: {decode.clip_max_new_tokens: [1], decode.num_reserved_decode_tokens: [8]}
