# Written by scripts/refit.py and scripts/refit_serving.py.
ratios:
  one pool:
    tokens_per_s_per_gpu:
    - 0.717
    - 1.216
    ttft_ms:
    - 0.465
    - 3.516
    tpot_ms:
    - 0.845
    - 1.315
    e2e_ms:
    - 0.866
    - 1.488
  two pools:
    tokens_per_s_per_gpu:
    - 0.627
    - 1.22
    ttft_ms:
    - 0.579
    - 5.571
    tpot_ms:
    - 0.785
    - 1.381
    e2e_ms:
    - 0.812
    - 1.593
measured:
- allgather on blackwell
- allgather on hopper
- allreduce on ampere
- allreduce on blackwell
- allreduce on cdna3
- allreduce on hopper
- alltoall on blackwell
- bf16 weights on ampere
- bf16 weights on blackwell
- bf16 weights on cdna3
- bf16 weights on hopper
- deepep on hopper
- deepep-low-latency on blackwell
- deepep-low-latency on hopper
- deepseek on hopper
- fp8 weights on blackwell
- fp8 weights on cdna3
- fp8 weights on hopper
- int4 weights on hopper
- layers of the kind attention
- layers of the kind mla
- layers of the kind mlp
- layers of the kind moe
- mxfp4 weights on blackwell
- mxfp4 weights on hopper
- nvfp4 weights on blackwell
- nvlink on blackwell
- sglang on blackwell
- sglang on cdna3
- sglang on hopper
- the transport infiniband
- trtllm on ampere
- trtllm on blackwell
- trtllm on hopper
- vllm on blackwell
- vllm on hopper
