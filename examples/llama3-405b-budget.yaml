# A run shaped like Llama 3 405B's: a batch ramp, most tokens at 8k, and then long context. For `moesim budget`.
model: llama3-405b
topology: h100
gpus: 16384
train_tokens: 15.6e+12
plan:
  tp: 8
  cp: 2
  pp: 16
  vp: 8
  global_batch: 2048
  seq_len: 8192
budget:
  spare_nodes: 16
  ramp: {start_batch: 1024, tokens: 2.9e+12}
  phases:
    - name: 8k   # takes the tokens that the others leave
    - name: 128k
      tokens: 0.8e+12
      plan: {seq_len: 131072, cp: 32, global_batch: 128}
