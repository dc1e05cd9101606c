# Written by scripts/refit.py.
below:
  fine_tuning: 0.3
  kernels: 0.166
  software: 0.113
  host: 0.133
  network: 0.101
  routing: 0.566
above:
  fine_tuning: 0.3
  kernels: 0.131
  software: 0.518
  host: 0.128
  network: 0.559
  routing: 1.166
measured:
- TP overlap with experts
- ZeRO stage 1
- ZeRO stage 3
- ampere GPUs
- attention layers
- 'attention_kernel: cudnn'
- 'attention_kernel: flash2'
- 'attention_kernel: flex'
- 'attention_kernel: sdpa'
- blackwell GPUs
- cdna3 GPUs
- compressed_attention layers
- efa between nodes
- expert tensor parallelism
- 'expert_kernel: fused'
- 'expert_kernel: grouped'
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
- shared-expert overlap
- sparse_mla layers
- the 1f1b schedule
- the a800
- the allgather dispatcher
- the alltoall dispatcher
- the automodel framework with experts
- the aws-p5
- the aws-p6-b300
- the b200
- the b300
- the deepep dispatcher
- the deepseek framework with experts
- the dualpipe schedule
- the gb200-nvl72
- the gb300-nvl72
- the gh200
- the h100
- the h100-96gb
- the h200
- the h800
- the hybridep dispatcher
- the interleaved schedule
- the megatron framework
- the megatron framework with experts
- the mi300x
- the torchtitan framework
- the torchtitan framework with experts
