# A dense model.
model: llama3-8b
topology: h200
gpus: 64
plan:
  global_batch: 1024
  ep: 1
