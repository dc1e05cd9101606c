# Eight copies of each MLP, of which a token uses one.
model: {base: llama3-8b, upcycle: {experts: 8, top_k: 1}}
topology: h200
gpus: 64
plan:
  global_batch: 1024
  ep: 8
