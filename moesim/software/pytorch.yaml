# Plain PyTorch, as `moesim measure` runs it.
runs:
  schedules: [gpipe, 1f1b, interleaved, zb1p, zbv, dualpipev]
  dispatchers: [alltoall]
  recompute: [full, selective]
  precisions: [bf16]
  zero_stages: [0, 1, 2, 3]
  drops_tokens: true
  switches:
    attention_kernel: [cudnn, flash2, flash3, flash4, flex, sdpa]
    expert_kernel: [grouped, loop]
behaviour:
  trains_mtp: false
  fp32_router_input: true
  recompute_stops_early: true
