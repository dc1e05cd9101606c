# The same models and Trainer as in `transformers`, with DeepSpeed's ZeRO in place of FSDP.
base: transformers
runs:
  precisions: [bf16]
  zero_stages: [0, 1, 2, 3]
defaults:
  grad_precision: bf16
behaviour:
  fp32_adapters: false  # its engine casts the whole model
  fsdp2: false
  dtensor_tp: false
  offloads_gradients: true
  keeps_bf16_shards: true
