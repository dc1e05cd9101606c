# The stack that trained DeepSeek-V3, as its report describes it. Its source is not public.
runs:
  schedules: [1f1b, zb1p, dualpipe, dualpipev]
  dispatchers: [alltoall, deepep]
  recompute: [full, layernorm, mla_up_proj, moe_act]
  precisions: [bf16, fp8-blockwise]
  zero_stages: [0, 1]
  a2a_overlap: true
  drops_tokens: true
  lora: false
  switches:
    compile: [false]
    attention_kernel: [cudnn]  # for its own kernel, which `attention_kernel_speed` describes
    expert_kernel: [grouped]
    loss_kernel: [fused]
    permute_fusion: [true]
    master_weights: [true]
    optimizer: [adam]
    fp8_param_gather: [true]
defaults:
  schedule: dualpipe
  dispatcher: deepep
  a2a_overlap: true
  optimizer_precision: bf16
  dp_overlap: false
behaviour:
  fp8_dispatch: true
  fp8_saves: true
  reserves_sms: true
