# Qwen3-235B-A22B on 256 H100, with the plan left open for `moesim search`.
model: qwen3-235b-a22b
topology: h100
gpus: 256
plan:
  global_batch: 2048
  seq_len: 4096
  precision: bf16
train_tokens: 1e12
