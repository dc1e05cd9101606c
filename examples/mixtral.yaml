# The worked example of docs/model.md: one expert on each GPU of a node.
model: mixtral-8x7b
topology: h100
gpus: 64
plan:
  global_batch: 256
  pp: 8
  ep: 8
routing: balanced
