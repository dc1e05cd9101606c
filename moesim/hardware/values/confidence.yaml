# Written by scripts/refit.py.
widths: {kernels: 0.1, software: 0.2, host: 0.3, network: 0.5, routing: 1}
below: 1
above: 1
measured:
- attention layers
- mla layers
- mlp layers
- moe layers
- ZeRO stage 1
- ZeRO stage 3
- blackwell GPUs
- hopper GPUs
- the 1f1b schedule
- the alltoall dispatcher
- the automodel framework with experts
- the b200
- the deepep dispatcher
- the deepseek framework with experts
- the dualpipe schedule
- the gb200-nvl72
- the gb300-nvl72
- the h100
- the h200
- the h800
- the hybridep dispatcher
- the interleaved schedule
- the megatron framework
- the megatron framework with experts
- the torchtitan framework
