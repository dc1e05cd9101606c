# torchtitan. What it runs is checked against release 0.5's own config classes.
runs:
  lacks: [lightning, mamba1, mamba2, short_conv, zero_experts]
  schedules: [gpipe, 1f1b, interleaved, zb1p, zbv, dualpipev]
  dispatchers: [alltoall, deepep, hybridep]
  recompute: [full, selective]
  precisions: [bf16, fp8, mxfp8]
  zero_stages: [3]
  cuda_graphs: [full_iteration]
  rank_orders: [tp-cp-ep-dp-pp]
  uneven_rounds: true
  offload: [optimizer, parameters, activations]
  switches:
    attention_kernel: [cudnn, flash2, flash3, flash4, flex, sdpa]
    expert_kernel: [grouped, loop]
    loss_kernel: [plain, chunked]
    permute_fusion: [false]
    optimizer_precision: [fp32, bf16]
    base_weights: [bf16, fp32]
defaults:
  zero: 3
  layout: count-embedding-and-loss
  attention_kernel: sdpa
  loss_kernel: chunked
  permute_fusion: false
  unfused: [cast, router]
  fp8_param_gather: false
  base_weights: fp32
packed: {attention_kernel: flex}
tuned:
  compile: [true]
  fp8_param_gather: [true]
behaviour:
  trains_mtp: false
  fp32_router_input: true
  fsdp2: true
  dtensor_tp: true
  moe_style: scatter
  copies_qkv: true
  plain_loss: compiled
  selective_keeps: [gemms, all_to_alls, expert_outputs]
before:
  "2026-11":
    defaults: {unfused: [activation, cast, mla_rope, rope, router]}
    behaviour: {plain_loss: eager, selective_keeps: [all_to_alls]}
  "2026-10":
    defaults: {attention_kernel: flex}
    behaviour: {separate_projections: [dense, experts], copies_qkv: false}
  "2026-05":
    defaults: {loss_kernel: plain}
    behaviour: {moe_style: indexing}
  "2026-03":  # only some models' policies kept the all-to-alls
    defaults: {attention_kernel: sdpa}
    behaviour: {selective_keeps: [], fp32_router_input: false, compiles_permutes: false}
  "2025-10":
    behaviour: {sdpa_runs_cudnn_on: [blackwell]}
  "2025-08":
    behaviour: {recompute_stops_early: true}
  "2025-07":  # PyTorch's RMSNorm was not yet one kernel
    defaults: {unfused: [activation, cast, mla_rope, norm, rope, router]}
  "2025-04":
    behaviour: {compiled_loss: eager}
