# Likely causes of the largest errors, for docs/accuracy.md. Keys of `runs` are patterns of run ids.
runs:
  qwen3-235b-a22b-h100-4: >-
    Measured 49% slower than the same plan on DeepEP, which HybridEP's benchmarks do not explain. Scored, never fitted.
  deepseek-v3-gb300-*: >-
    The GB300 has the GB200's data-sheet rate but a higher power limit, and its large GEMMs probably sustain still more than
    other models' runs suggest.
  qwen3-235b-a22b-gb300-*: As for DeepSeek-V3 on the GB300, whose GEMMs probably sustain more than the GB200's.
  qwen3-235b-a22b-b200-[12]: >-
    Predicted to wait on the host. With a capacity, this release may have padded its experts and never read token counts.
  gpt-oss-120b-b200-*: Half of the step is all-to-all over NICs, and this cluster's may be faster than 400 Gb/s.
  gpt-oss-120b-gb200-*: >-
    Unfused biases and clamps take a third of the step. In cross-validation, their cost is learned on other GPUs.
  qwen3-235b-a22b-h100-[23]: >-
    Bound by the NICs even with overlap. In cross-validation, nothing else says how much compute slows such a transfer.
  qwen3-235b-a22b-h100-5: FSDP's gathers hide almost wholly here; the SMs that they take are assumed, not measured.
  qwen3-235b-a22b-h100-1[01]: Ring attention at 65,536 tokens, where no attention kernel was measured.
  qwen3-30b-a3b-gb200-3: Slower than the same plan on the B200 with more graphed, so Grace's launches probably cost more here.
  qwen3-30b-a3b-h100-4: >-
    Eager FP8 with small kernels, close to the host's limit, where a little launch time more or less moves the whole step.
  qwen3-30b-a3b-h100-5: Automodel's kernels are assumed, as three runs cannot settle them.
  deepseek-v2-b200-*: Unfused MLA and permute kernels in a stock Megatron, where tuned runs set the constants.
  deepseek-v3-gb200-6: Overlap without a whole-iteration graph loses more to the host's waits than is modelled.
  llama3-8b-*: The B200 and GB200 ran within 3% of each other, though their data sheets differ by 11%.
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
