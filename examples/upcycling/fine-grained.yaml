# Each of those experts split eight ways: 64 experts, top-8.
model: {base: llama3-8b, upcycle: {experts: 8, top_k: 1}, split_experts: 8}
topology: h200
gpus: 64
plan:
  global_batch: 1024
  ep: 8
