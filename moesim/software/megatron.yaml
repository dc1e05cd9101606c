# Megatron-Core. What it runs is checked against release 0.21's own config classes.
runs:
  schedules: [1f1b, interleaved]
  dispatchers: [alltoall, allgather, deepep, hybridep]
  recompute: [full, core_attn, layernorm, mla_up_proj, moe_act, mlp, moe, shared_experts]
  precisions: [bf16, fp8, fp8-blockwise, mxfp8]
  zero_stages: [0, 1, 2, 3]
  cuda_graphs: ["on", full_iteration, attn, mlp, moe, moe_router, moe_preprocess]
  rank_orders: [tp-cp-ep-dp-pp, tp-cp-ep-pp-dp]
  a2a_overlap: true
  shared_expert_overlap: true
  expert_tp: true
  drops_tokens: true
behaviour:
  keeps_placeholder_gradients: true
profiles:
  - {scope: megatron-2025, before: "2026"}
  - {scope: megatron-2026, since: "2026"}
  # MXFP8 experts run as one fused kernel chain: first where whole iterations were captured, later everywhere.
  - {scope: megatron-fused, since: "2026", precision: mxfp8, cuda_graphs: full_iteration}
  - {scope: megatron-fused, since: "2026-06", precision: mxfp8}
