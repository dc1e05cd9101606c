# The same job on GB200 racks, with Megatron's usual plan for them.
model: deepseek-v3
topology: gb200-nvl72
gpus: 2048
plan:
  global_batch: 16384
  ep: 64
  pp: 4
  vp: 4
  schedule: interleaved
  cuda_graphs: full_iteration
  a2a_overlap: true
  precision: mxfp8
  dispatcher: hybridep
  recompute: [layernorm, mla_up_proj, moe_act]
  framework: megatron
