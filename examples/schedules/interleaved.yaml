# Interleaved 1F1B, with all-to-all overlap.
model: deepseek-v3
topology: h800
gpus: 2048
plan:
  global_batch: 16384
  ep: 64
  pp: 8
  vp: 4
  schedule: interleaved
  a2a_overlap: true
  precision: fp8-blockwise
  dispatcher: deepep
  recompute: [layernorm, mla_up_proj, moe_act]
  framework: deepseek
