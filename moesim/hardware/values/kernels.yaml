# Constants of single kernels. `prior` and `by_scope` are starting values; `fit` names the table that fits each scope.
# Values fitted for `all` on the H100 carry over to other GPUs as shares of their own data sheets.

kernel_floor_us: {unit: us, range: [0.1, 200], prior: 1, fit: {memory_ops: [all]},
  about: Time of the smallest memory-bound kernel}
stream_efficiency: {unit: share of HBM rate, range: [0.02, 1], prior: 0.89, fit: {memory_ops: [all]},
  about: Element-wise kernels}
norm_efficiency: {unit: share of HBM rate, range: [0.02, 1], prior: 0.68, fit: {memory_ops: [all]},
  about: Kernels that reduce along a row}
gather_efficiency: {unit: share of HBM rate, range: [0.02, 1], prior: 0.65, fit: {memory_ops: [all]},
  about: Permutes that copy each token to several rows}
adam_efficiency: {unit: share of HBM rate, range: [0.02, 1], prior: 0.78, fit: {memory_ops: [all]},
  about: The fused Adam update}
l2_resident_mb: {unit: MB, range: [0.1, 500], prior: 45, fit: {memory_ops: [all]},
  about: Traffic at which half of a memory-bound kernel's loss against the HBM rate appears}
memory_kernel_speed: {unit: ratio, range: [0.3, 1.2], prior: 1, fit: {fp8_casts: [ada, blackwell]},
  about: The share of HBM's rate that memory-bound kernels reach against the H100's share}

static_power_share: {unit: share of rated power, range: [0.01, 0.3], prior: 0.2,
  about: What a busy GPU draws whatever its clock}
power_exponent: {unit: exponent, range: [1, 4], prior: 2,
  about: The rest of the power grows as this power of the clock since voltage rises with it}
power_headroom: {unit: ratio, range: [0.5, 1.5], prior: 1, fit: {gemm_by_gpu: [gb300-nvl72]},
  about: This GPU's sustained GEMM rate against what its generation and power limit predict}

gemm_floor_us: {unit: us, range: [0.1, 200], prior: 2, fit: {gemm: [all], gemm_by_gpu: [ampere, blackwell]},
  about: Start and drain of a GEMM}
gemm_fp8_floor_us: {unit: us, range: [0.01, 200], prior: 0.7, fit: {gemm: [all]},
  about: Added by an FP8 GEMM's scales}
gemm_wave_us: {unit: us, range: [0.001, 50], prior: 0.2, fit: {gemm: [all]},
  about: Refilling the pipeline for each wave of tiles}
gemm_fp8_burst: {unit: share of BF16's burst, range: [0.05, 1], prior: 1, by_scope: {hopper: 0.8}, fit: {gemm: [hopper]},
  about: The FP8 main loop pauses to add its partial sums in FP32}
gemm_burst: {unit: share of peak, range: [0.05, 1], prior: 0.98, fit: {gemm: [all]},
  about: Rate of one SM's main loop before the power limit bites}
gemm_bf16_sustained: {unit: share of peak, range: [0.05, 1.2], prior: 0.76, spread: 0.1,
  by_scope: {ampere: 1.05, ada: 0.7, blackwell: 0.75, cdna3: 0.52, cdna4: 0.6},
  fit: {gemm: [hopper], gemm_by_gpu: [ampere, ada, blackwell]}, about: BF16 rate that the power limit alone would allow}
gemm_fp8_sustained: {unit: share of peak, range: [0.05, 1.2], prior: 0.66,
  by_scope: {blackwell: 0.78, cdna3: 0.48, cdna4: 0.58}, spread: 0.1,
  fit: {gemm: [hopper], gemm_by_gpu: [ada, blackwell]}, about: FP8 rate that the power limit alone would allow}
gemm_tile_traffic: {unit: ratio, range: [0.01, 3], prior: 0.95, by_scope: {ampere: 0.5, ada: 0.5},
  fit: {gemm: [all]}, about: Time to load the operands of a 128 x 128 tile over that of multiplying them}
gemm_l2_energy: {unit: ratio, range: [0.01, 3], prior: 0.3, fit: {gemm: [all]},
  about: Energy to fetch those operands from L2 over that of multiplying them}
gemm_memory_energy: {unit: ratio, range: [0.01, 2], prior: 0.3, fit: {gemm: [all]},
  about: Share of a GEMM's memory time that adds to its power-limited time}
gemm_memory_efficiency: {unit: share of HBM rate, range: [0.02, 1], prior: 0.87, fit: {gemm: [all]},
  about: Memory-bound GEMMs}
gemm_epilogue_efficiency: {unit: share of HBM rate, range: [0.05, 4], prior: 1.05, fit: {gemm: [all], gemm_by_gpu: [ada, blackwell]},
  about: Rate at which finished tiles are written}
gemm_split_us: {unit: us, range: [0.1, 50], prior: 3, fit: {gemm: [all]},
  about: The extra reduction of a split-K GEMM}
gemm_overlap: {unit: exponent, range: [1, 20], prior: 5.3, fit: {gemm: [all]},
  about: How sharply the largest of the wave and memory and power limits takes over}
fp32_gemm_share: {unit: share of BF16 peak, range: [0.005, 2], prior: 0.04,
  fit: {gemm: []}, about: GEMMs in FP32 without tensor cores}

grouped_floor_us: {unit: us, range: [0.1, 500], prior: 5, fit: {grouped_gemm: [all]},
  about: Start and drain of a grouped GEMM}
grouped_expert_us: {unit: us, range: [0.01, 100], prior: 0.13, fit: {grouped_gemm: [all]},
  about: Set-up of each expert's problem}
grouped_sustained: {unit: share of dense rate, range: [0.3, 1.6], prior: 1.15, fit: {grouped_gemm: [all]},
  about: The grouped kernel's power limit against the dense one's}
grouped_memory_energy: {unit: ratio, range: [0.01, 2], prior: 0.25, fit: {grouped_gemm: [all]},
  about: Share of a grouped GEMM's memory time that adds to its power-limited time}
grouped_padding_energy: {unit: ratio, range: [0.01, 1], prior: 0.2, fit: {grouped_gemm: [all]},
  about: Energy of multiplying a tile's padding against that of real rows}
grouped_overlap: {unit: exponent, range: [1, 20], prior: 2.3, fit: {grouped_gemm: [all]},
  about: As gemm_overlap for the grouped kernel}

attention_efficiency: {unit: share of peak, range: [0.02, 1], prior: 0.83,
  by_scope: {ampere: 0.78, ada: 0.6, blackwell: 0.78, cdna3: 0.4, cdna4: 0.45},
  fit: {attention: [hopper], prefill_attention: [ampere, ada, blackwell]}, about: Rate of the matrix products in fused attention}
attention_softmax_ps: {unit: ps a score on one SM, range: [0.1, 2000], prior: 34,
  fit: {attention: [all], prefill_attention: [blackwell]}, about: Softmax at 16 exponentials a clock}
attention_exp_share: {unit: share, range: [0.05, 1], prior: 0.7, fit: {prefill_attention: [all]},
  about: How much of the softmax's time goes to its exponentials}
attention_overlap: {unit: exponent, range: [1, 20], prior: 1, by_scope: {blackwell: 3}, fit: {prefill_attention: [blackwell]},
  about: How well a pipelined kernel overlaps softmax with products; at 1 their times add}
attention_tail: {unit: share of the longest tile, range: [0.01, 1], prior: 0.33, fit: {attention: [all], prefill_attention: [blackwell]},
  about: How long the average SM idles while the last tiles of queries finish}
attention_tile_us: {unit: us, range: [0.001, 50], prior: 0.001, by_scope: {blackwell: 1}, fit: {prefill_attention: [blackwell]},
  about: Filling and draining an SM's pipeline for each tile of queries}
attention_floor_us: {unit: us, range: [0.1, 200], prior: 6, fit: {attention: [all]},
  about: Start and drain of the forward kernel}
attention_passes: {unit: passes, range: [0.01, 20], prior: 0.5, fit: {attention: [all]},
  about: Exposed traffic over queries and keys and values and outputs in forward}
# On Blackwell, shared memory takes 1.3 times as long as the products (the FlashAttention-4 paper). No table times that.
attention_backward_efficiency: {unit: share of forward rate, range: [0.3, 2], prior: 0.97, by_scope: {blackwell: 0.77},
  fit: {attention: [all]}, about: Rate of the products in backward}
attention_backward_softmax_ps: {unit: ps a score on one SM, range: [0.1, 2000], prior: 72, fit: {attention: [all]},
  about: Softmax and its gradient in backward}
attention_backward_floor_us: {unit: us, range: [0.1, 400], prior: 40, fit: {attention: [all]},
  about: Start and drain of the backward kernels}
attention_backward_passes: {unit: passes, range: [0.1, 20], prior: 5, fit: {attention: [all]},
  about: Traffic over queries and outputs in backward with its FP32 accumulator}
attention_wide_head_slowdown: {unit: ratio, range: [1, 2], prior: 1.17, fit: {attention: [all]},
  about: Backward's smaller tiles for heads over 128 wide}

# Other attention kernels, as the speed of a score against cuDNN's with the same instructions and overlap. Those with no
# `fit` are unmeasured priors, from the rates in the FlashAttention-2, -3 and -4 and FlexAttention papers.
mma_sync_share: {unit: share of peak, range: [0.05, 1], prior: 1, by_scope: {hopper: 0.62, blackwell: 0.33},
  about: What Ampere's tensor-core instruction reaches}
flash2_speed: {unit: ratio, range: [0.05, 1.5], prior: 0.95, about: FlashAttention-2}
flash2_backward_speed: {unit: ratio, range: [0.05, 1.5], prior: 0.88, about: FlashAttention-2 in backward}
flash3_speed: {unit: ratio, range: [0.05, 1.5], prior: 1, fit: {prefill_attention: [all]}, about: FlashAttention-3}
flash3_backward_speed: {unit: ratio, range: [0.05, 1.5], prior: 1.05, about: FlashAttention-3 in backward}
flash4_speed: {unit: ratio, range: [0.05, 1.5], prior: 1, about: FlashAttention-4}
flash4_backward_speed: {unit: ratio, range: [0.05, 1.5], prior: 1, about: FlashAttention-4 in backward}
flex_speed: {unit: ratio, range: [0.05, 1.5], prior: 0.8, about: FlexAttention in Triton}
flex_backward_speed: {unit: ratio, range: [0.05, 1.5], prior: 0.65, about: FlexAttention in Triton in backward}
efficient_speed: {unit: ratio, range: [0.05, 1.5], prior: 0.55, about: PyTorch's memory-efficient kernel}
efficient_backward_speed: {unit: ratio, range: [0.05, 1.5], prior: 0.38, about: PyTorch's memory-efficient kernel in backward}

# The scans of recurrent mixers. Tables time only their forward kernels, and none of Mamba's.
gdn_gb_per_sm_s: {unit: GB/s on one SM, range: [2, 200], prior: 30, fit: {scans: [all]},
  about: Traffic of the chunk kernels of Gated DeltaNet and of lightning attention}
kda_gb_per_sm_s: {unit: GB/s on one SM, range: [2, 200], prior: 20, fit: {scans: [all]},
  about: Traffic of KDA's chunk kernels}
scan_chunk_us: {unit: us, range: [0.05, 20], prior: 1.3, fit: {scans: [all]},
  about: Carrying a state over one chunk while SMs are idle}
ssd_gb_per_sm_s: {unit: GB/s on one SM, range: [2, 200], prior: 24, fit: {runs: [all]},
  about: Traffic of Mamba-2's chunk kernels; the prior lies between those of fla's similar Triton kernels}
selective_scan_ps: {unit: ps an element of the state on one SM, range: [10, 2000], prior: 100, by_scope: {ampere: 220},
  about: The first Mamba's scan at about 20 FP32 instructions an element}

# Sparse attention, from the timings of single kernels in NVIDIA's AIConfigurator 0.12 on the H200 and B200: FlashMLA's
# sparse forward, DeepGEMM's indexer scores (in FP8, so BF16's share is an estimate) and SGLang's top-k. None times backward.
sparse_attention_efficiency: {unit: share of peak, range: [0.02, 1], prior: 0.65,
  by_scope: {ampere: 0.5, ada: 0.45, blackwell: 0.54, cdna3: 0.3, cdna4: 0.33}, about: Rate of the products over listed keys}
sparse_attention_backward_speed: {unit: ratio, range: [0.05, 2], prior: 0.2,  # TileLang's kernel, about 115 TFLOPS against 600 forward
  about: Backward against its products at forward's rate and its scattered sums at HBM's}
indexer_efficiency: {unit: share of peak, range: [0.02, 1], prior: 0.6, about: Rate of an indexer's scores}
indexer_top_k_passes: {unit: passes, range: [1, 20], prior: 4, about: Reads of the scores to find the best}

# What an inference engine adds to the kernel in prefill_attention.csv. No training step uses these.
engine_call_us: {unit: us, range: [0.1, 200], prior: 5, fit: {prefill_attention: [all]},
  about: The small kernels around an engine's attention}
trtllm_rotary_ps: {unit: ps an element, range: [0.01, 100], prior: 2, fit: {prefill_attention: [all]},
  about: TensorRT-LLM's rotary embedding of the queries}
trtllm_attention_speed: {unit: ratio, range: [0.3, 1.5], prior: 1, fit: {prefill_attention: [ampere, hopper]},
  about: TensorRT-LLM's attention against cuDNN's}
