# Written by scripts/refit.py.
below:
  kernels: 0.149
  software: 0.134
  host: 0.111
  network: 0.101
  routing: 0.434
  fine_tuning: 0.373
above:
  kernels: 0.15
  software: 0.472
  host: 0.124
  network: 0.608
  routing: 1.114
  fine_tuning: 0.497
measured:
- LoRA on all-linear
- LoRA on attention
- LoRA on with-experts
- TP overlap with experts
- ZeRO stage 0
- ZeRO stage 1
- ZeRO stage 2
- ZeRO stage 3
- ampere GPUs
- attention layers
- 'attention_kernel: cudnn'
- 'attention_kernel: flash2'
- 'attention_kernel: flash3'
- 'attention_kernel: flash4'
- 'attention_kernel: flex'
- 'attention_kernel: sdpa'
- 'base_weights: bf16'
- 'base_weights: fp32'
- blackwell GPUs
- cdna3 GPUs
- compressed_attention layers
- efa between nodes
- expert tensor parallelism
- 'expert_kernel: fused'
- 'expert_kernel: grouped'
- 'expert_kernel: loop'
- experts without expert parallelism
- gdn layers
- hopper GPUs
- hyper-connections
- infiniband between nodes
- latent experts
- 'loss_kernel: chunked'
- 'loss_kernel: fused'
- 'loss_kernel: plain'
- mamba2 layers
- mla layers
- mlp layers
- moe layers
- offloaded activations
- offloaded optimizer
- packed documents
- shared-expert overlap
- sparse_mla layers
- the 1f1b schedule
- the a100
- the a800
- the allgather dispatcher
- the alltoall dispatcher
- the automodel framework
- the automodel framework with experts
- the aws-p5
- the aws-p6-b300
- the b200
- the b300
- the deepep dispatcher
- the deepseek framework with experts
- the deepspeed framework
- the deepspeed framework with experts
- the dualpipe schedule
- the fsdp2 framework
- the fsdp2 framework with experts
- the gb200-nvl72
- the gb300-nvl72
- the gh200
- the h100
- the h100-96gb
- the h20
- the h200
- the h800
- the hybridep dispatcher
- the interleaved schedule
- the megatron framework
- the megatron framework with experts
- the mi300x
- the torchtitan framework
- the torchtitan framework with experts
- the transformers framework with experts
- training without master weights
