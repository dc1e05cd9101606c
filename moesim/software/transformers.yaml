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
  loss_kernel: plain
  permute_fusion: false
  unfused: [activation, cast, mla_rope, norm, rope, router]
  fp8_param_gather: false
packed: {attention_kernel: flash2}
behaviour:
  trains_mtp: false
  sinks_need_own_kernel: true
  recompute_stops_early: true
  fsdp2: true
  dtensor_tp: true
  separate_projections: [dense]
before:
  "2026":
    defaults: {expert_kernel: loop}
    behaviour: {stacks_experts: false, separate_projections: [dense, experts]}
