# NeMo Automodel. Its kernels, and what it runs, are read from the source of release 0.7.
runs:
  schedules: [gpipe, 1f1b, interleaved, zb1p, zbv, dualpipev]
  dispatchers: [alltoall, allgather, deepep, hybridep]  # its `torch` dispatcher gathers; a plan that names none has alltoall
  recompute: [full, selective]
  precisions: [bf16, fp8, fp8-blockwise, mxfp8]
  zero_stages: [0, 3]
  cuda_graphs: [attn, moe_router, moe_preprocess]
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
