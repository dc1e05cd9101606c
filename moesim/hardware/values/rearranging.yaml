# The host's part of moving experts in a running engine. Assumed from the calls that SGLang and vLLM make; none is measured.

rearrange_layer_us: {unit: us, range: [1, 2000000], prior: 1000,
  about: Planning one layer's moves in Python and waiting for its batch of sends}
rearrange_expert_us: {unit: us, range: [1, 1000000], prior: 100,
  about: More of it for each expert that a GPU sends or receives as up to four tensors}
