# NeMo Automodel. Its kernels are read from the source of release 0.7; what it runs is not checked.
runs:
  schedules: [gpipe, 1f1b, interleaved, zb1p, zbv, dualpipev]
  dispatchers: [alltoall, deepep, hybridep]
  recompute: [full]
  precisions: [bf16, fp8]
  zero_stages: [3]
  rank_orders: [tp-cp-ep-dp-pp]
  uneven_rounds: true
  offload: [optimizer, parameters]
  switches:
    attention_kernel: [cudnn, flash2, flash3, flash4, flex, sdpa]
    expert_kernel: [grouped, loop]
defaults:
  zero: 3
  layout: even
  loss_kernel: plain
  unfused: [mla_rope, rope, router]
  fp8_param_gather: false
tuned:
  dispatcher: [deepep]
behaviour:
  trains_mtp: false
  recompute_stops_early: true
  fsdp2: true
  dtensor_tp: true
  separate_projections: [dense]
