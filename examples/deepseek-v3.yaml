# DeepSeek-V3 as it was trained. Published: 19.926 s a step (arXiv:2505.09343, Table 4).
model: deepseek-v3
topology: h800
gpus: 2048
plan:
  tp: 1
  pp: 16
  ep: 64
  schedule: dualpipe
  global_batch: 15360   # sequences
  micro_batch: 1
  seq_len: 4096
  precision: fp8-blockwise
  dispatcher: deepep
  a2a_overlap: true
  recompute: [layernorm, mla_up_proj, moe_act]
  framework: deepseek
routing: natural
placement: contiguous
