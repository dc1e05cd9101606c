# Hugging Face's Trainer with Accelerate, as TRL, Axolotl and LLaMA-Factory run it.
runs:
  schedules: [1f1b]
  pipelines: false
  dispatchers: [alltoall, deepep]
  recompute: [full]
  precisions: [bf16, fp8]
  zero_stages: [0, 2, 3]
  offload: [optimizer, parameters, activations]
defaults:
  ep: 1
  zero: 3
  attention_kernel: sdpa
  expert_kernel: grouped
  loss_kernel: chunked  # TRL's; the bare Trainer's is plain
  permute_fusion: false
  unfused: [activation, cast, mla_rope, norm, rope, router]
  fp8_param_gather: false
packed: {attention_kernel: flash2}
behaviour:
  trains_mtp: false
  runs_transformers: true
  sinks_need_own_kernel: true
  recompute_stops_early: true
  moe_style: unsort
  groups_gemms_only_on: [hopper, blackwell]
  fp32_adapters: true
  merges_expert_adapters: true
  fsdp2: true
  dtensor_tp: true
  separate_projections: [dense]
  chunked_loss: liger
before:
  "2026-09":  # Liger 0.8.3
    behaviour: {chunked_loss: liger_widening}
  "2026-07":  # TRL 1.7
    defaults: {loss_kernel: plain}
  "2026-02":  # transformers 5.0. Until then each expert was a module, and checkpoints were reentrant
    defaults: {expert_kernel: loop}
    behaviour: {stacks_experts: false, separate_projections: [dense, experts], recompute_stops_early: false}
