# A team's own trainer on PyTorch's FSDP2: fused norms, activations and loss, with PyTorch's permutes and grouped GEMM.
runs:
  schedules: [gpipe, 1f1b, interleaved, zb1p, zbv, dualpipev]
  dispatchers: [alltoall, deepep, hybridep]
  recompute: [full, selective]
  precisions: [bf16, fp8, fp8-blockwise, mxfp8]
  zero_stages: [0, 2, 3]
  offload: [optimizer, parameters, activations]
  uneven_rounds: true
defaults:
  ep: 1
  zero: 3
  layout: even
  attention_kernel: sdpa
  loss_kernel: fused
  permute_fusion: false
  unfused: [cast, mla_rope, router]
  fp8_param_gather: false
  base_weights: fp32
packed: {attention_kernel: flash2}
behaviour:
  trains_mtp: false
  recompute_stops_early: true
  fsdp2: true
  dtensor_tp: true
  separate_projections: [dense]
  chunked_loss: liger
before:
  "2026-09":  # Liger 0.8.3
    behaviour: {chunked_loss: liger_widening}
