# Megatron-Core. What it runs is checked against release 0.21's own config classes.
runs:
  lacks: [lightning, mamba1, short_conv, block_sparse_attention, zero_experts]
  schedules: [1f1b, interleaved]
  dispatchers: [alltoall, allgather, deepep, hybridep]
  recompute: [full, core_attn, layernorm, mla_up_proj, moe_act, mlp, moe, shared_experts, gdn, mhc]
  precisions: [bf16, fp8, fp8-blockwise, mxfp8]
  zero_stages: [0, 1, 2, 3]
  cuda_graphs: ["on", full_iteration, attn, mamba, mlp, moe, moe_router, moe_preprocess]
  rank_orders: [tp-cp-ep-dp-pp, tp-cp-ep-pp-dp]
  a2a_overlap: true
  shared_expert_overlap: true
  expert_tp: true
  drops_tokens: true
  offload: [optimizer, activations]
  switches:
    compile: [false]
    attention_kernel: [cudnn, flash2, flash3, flash4, eager]
    loss_kernel: [plain, fused]
    master_weights: [true]
    base_weights: [bf16, fp8]  # for LoRA, which Megatron-Bridge and ms-swift add
# Those of a Megatron-Bridge or NeMo recipe. Megatron-LM's bare flags fuse less, which `moesim import` reads.
defaults:
  layout: even
  attention_kernel: cudnn
  expert_kernel: grouped
  loss_kernel: fused
  permute_fusion: true
  unfused: [mla_rope, router, upcast]
  fp8_param_gather: true
  activation_offload_share: 0.2  # it takes a list of modules, and one or two are what the host link can hide
tuned:
  dispatcher: [alltoall, deepep, hybridep]
  a2a_overlap: [false, true]
  unfused: [none]
  cpu_binding: [true]
behaviour:
  keeps_placeholder_gradients: true
  grouped_gemm: streams
  moe_style: chunks
  copies_qkv: true
  sequence_first: true
  stacks_experts: false
  shares_expert_adapters: true
  sums_in_fp32: true
  plain_loss: vocab_parallel
before:
  "2026":
    tuned: {dispatcher: [alltoall], a2a_overlap: [false]}
    behaviour: {pads_fp8_rows: true}
  "2025-08":
    tuned: {unfused: [mla_rope+router+upcast]}
  "2024-07":
    defaults: {loss_kernel: plain}
  "2025-03":
    defaults: {permute_fusion: false}
