# Likely causes of the largest errors, for docs/accuracy.md. Keys of `runs` are patterns of run ids.
runs:
  qwen3-235b-a22b-h100-4: >-
    Measured 49% slower than the same plan on DeepEP, which HybridEP's benchmarks do not explain. Scored, never fitted.
  bridge-tables-[57]: A tuned run whose CUDA graphs are not stated, so it is predicted without them and waits on the host.
  card-lightning-10: Slower for each GPU than the same job on H100, which its source does not explain.
  card-lightning-1[12]: Waits on the host, where Megatron-Bridge's adapters probably cost less to launch than other layers.
  card-glm52-[234]: One or two micro-batches through a deep pipeline, with sparse attention's unmeasured backward.
  prime-lora-*: An RL trainer timed over three steps, with about 2 s in each that is not the model's.
  swift-2: ZeRO-3's hooks on 18,000 expert tensors, with a full GPU whose allocator probably stalls as well.
  halo-bench-[1-6]: Its trainer's own kernels are not stated.
  halo-bench-*: Two GPUs and one micro-batch of Gemma 4, whose 512-wide heads no fast attention kernel takes.
  bridge-cards-5: Its recomputation is not stated, and it ran in deterministic mode.
  card-glm52-1: It ran in deterministic mode, which slows sparse attention's backward.
  bridge-offload-*: Predicted to wait on the host, which here was faster than most. Its batch is also uncertain.
  user-h200-1: Small kernels under DTensor's TP and expert TP, whose host time is not modelled.
  user-h200-*: Whether it was compiled is not stated. Its memory says that it was.
  aws-dsv3-*: NCCL's all-to-all on this EFA cluster is probably far slower in training than in its benchmark.
  aws-q30-*: DeepEP's port to EFA costs more for each message than its benchmark suggests.
  jupiter-*: It ran with GPUDirect RDMA off, which the preset does not describe.
  titan-2024-[89]: Its micro-batch and its stages are not stated.
  titan-2024-[67]: Ring attention in torchtitan, which costs more than is modelled.
  titan-pr1690-*: DTensor's TP still costs more than is counted.
  bridge-cards-3: A router from random weights over two nodes, probably more skewed than `young`.
  xtuner-1[345]: A real router under a capacity, probably more skewed than `natural`.
  torchao-dense-[34]: No kernel was timed on an MI300X.
  torchao-dense-[12]: The GPU's power limit is not stated.
  gpt-oss-120b-gb200-4: Priced with fused experts, where its biases and clamps may still have run apart.
tables:
  gemm: >-
    narrow shapes such as n = 448 run up to a third slower than the best tile would; cuBLAS probably picks a poor kernel.
    Large products have under 1% of bias. A tree ensemble on the shapes explains none of the remaining error.
  grouped_gemm: weight gradients of few, small experts, where the longest expert probably sets the time.
  moe_layer: the smallest layers are predicted 40 to 80 us too fast; top-k and sort probably cost more than a launch.
  memory_ops: RMSNorm's rate depends on the row's width, which is not modelled.
  collectives: >-
    NCCL changes protocol between 2 and 32 MiB, and not always to the faster one. Nearly all rows that cross a NIC have 16
    GPUs, so leaving those out loses the NIC's latency.
  dispatch: calls of 1 to 16 tokens between nodes, and HybridEP in FP8 on 36 GPUs.
