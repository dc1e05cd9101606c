# Written by scripts/refit.py and scripts/refit_serving.py.
ratios:
  one pool:
    tokens_per_s_per_gpu:
    - 0.655
    - 1.298
    ttft_ms:
    - 0.515
    - 5.28
    tpot_ms:
    - 0.845
    - 1.426
    ttft_median_ms:
    - 0.728
    - 6.37
    e2e_ms:
    - 0.877
    - 1.561
  two pools:
    tokens_per_s_per_gpu:
    - 0.6
    - 1.275
    ttft_ms:
    - 0.544
    - 7.485
    tpot_ms:
    - 0.74
    - 1.517
    ttft_median_ms:
    - 0.553
    - 13.23
    e2e_ms:
    - 0.779
    - 1.662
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
