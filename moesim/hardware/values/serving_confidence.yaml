# Written by scripts/refit.py and scripts/refit_serving.py.
ratios:
  one pool:
    tokens_per_s_per_gpu:
    - 0.662
    - 1.297
    ttft_ms:
    - 0.504
    - 5.346
    tpot_ms:
    - 0.841
    - 1.409
    ttft_median_ms:
    - 0.76
    - 6.3
    e2e_ms:
    - 0.875
    - 1.558
  two pools:
    tokens_per_s_per_gpu:
    - 0.599
    - 1.259
    ttft_ms:
    - 0.548
    - 7.5
    tpot_ms:
    - 0.761
    - 1.525
    ttft_median_ms:
    - 0.551
    - 13.431
    e2e_ms:
    - 0.787
    - 1.665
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
