# Constants of inference engines' kernels and collectives; docs/serving-costs.md has their formulas.
# No table holds an AMD GPU, so the values for cdna3 and cdna4 are estimates.

engine_gemm_floor_us: {unit: us, range: [0.3, 50], prior: 4, fit: {engine_gemm: [ampere, hopper, blackwell]},
  about: The smallest GEMM in a CUDA graph}
engine_gemm_depth_us: {unit: us, range: [0.1, 20], prior: 2, fit: {engine_gemm: [all]},
  about: Added to walk a k of 1024}
weight_only_floor_us: {unit: us, range: [0.1, 50], prior: 3, fit: {engine_gemm: [all]},
  about: Added where weights are unpacked to BF16}
engine_gemm_memory_efficiency: {unit: share of HBM rate, range: [0.2, 1], prior: 0.93,
  by_scope: {ampere: 0.8, cdna3: 0.7, cdna4: 0.7}, fit: {engine_gemm: [ampere, blackwell]},
  about: The rate at which a GEMM streams its weights}
engine_gemm_speed: {unit: share of a large GEMM's rate, range: [0.2, 2], prior: 1,
  fit: {engine_gemm: [ampere, hopper, blackwell]}, about: The rate of its products}
engine_blockwise_speed: {unit: ratio, range: [0.2, 2], prior: 1, fit: {engine_gemm: [hopper, blackwell]},
  about: The same with blockwise FP8 scales}
engine_fp4_speed: {unit: ratio, range: [0.2, 2], prior: 0.9, fit: {engine_gemm: [all]},
  about: The same in NVFP4}
weight_only_gemm_speed: {unit: ratio, range: [0.1, 2], prior: 0.8, fit: {engine_gemm: [all]},
  about: The same where weights are unpacked to BF16}
engine_gemm_padding_rows: {unit: rows, range: [1, 256], prior: 32, fit: {engine_gemm: [all]},
  about: Idle rows in its tiles and last wave}
engine_gemm_overlap: {unit: exponent, range: [1, 20], prior: 2.5, fit: {engine_gemm: [all]},
  about: How well its products hide its traffic}
quantise_floor_us: {unit: us, range: [0.1, 50], prior: 1.5, fit: {engine_gemm: [all]},
  about: The smallest cast of tokens to FP8 or FP4}
quantise_efficiency: {unit: share of HBM rate, range: [0.1, 1], prior: 0.6, fit: {engine_gemm: [all]},
  about: The rate of that cast}
replay_l2_mb: {unit: MB, range: [1, 500], prior: 30, fit: {engine_gemm: [hopper, blackwell]},
  about: What stays in L2 when a benchmark replays one GEMM}

experts_floor_us: {unit: us, range: [1, 200], prior: 20, by_scope: {blackwell: 13},
  fit: {fused_moe: [ampere, hopper, blackwell]}, about: The smallest call of fused experts from sort to sum}
experts_floor_scale: {unit: ratio, range: [0.3, 4], prior: 1, fit: {fused_moe: [vllm, trtllm]},
  about: An engine's against SGLang's before Blackwell}
experts_blockwise_floor_us: {unit: us, range: [0.5, 100], prior: 9, fit: {fused_moe: [all]},
  about: Added by the two casts to blockwise FP8}
experts_memory_efficiency: {unit: share of HBM rate, range: [0.2, 1], prior: 0.92, by_scope: {cdna3: 0.7, cdna4: 0.7},
  about: The rate at which experts' weights stream}
experts_speed: {unit: share of a large GEMM's rate, range: [0.1, 2], prior: 1.15, by_scope: {ampere: 0.6, cdna3: 0.8},
  fit: {fused_moe: [ampere]}, about: The rate of their products without the traffic that a GEMM's rate includes}
experts_blockwise_speed: {unit: share of a large GEMM's rate, range: [0.1, 2], prior: 0.65,
  fit: {fused_moe: [hopper, blackwell]}, about: The same with blockwise FP8 scales}
experts_padding_rows: {unit: rows, range: [1, 256], prior: 30, by_scope: {blackwell: 64},
  fit: {fused_moe: [ampere, hopper, blackwell]}, about: Idle rows in the tiles of one expert}
experts_overlap: {unit: exponent, range: [1, 20], prior: 1.6, fit: {fused_moe: [all]},
  about: How well the products hide the weights' traffic}
experts_row_bytes: {unit: bytes a value, range: [0.5, 50], prior: 8, fit: {fused_moe: [hopper, blackwell]},
  about: Traffic of a row on its way in and out}
experts_row_scale: {unit: ratio, range: [0.3, 6], prior: 1, fit: {fused_moe: [vllm, trtllm]},
  about: An engine's against SGLang's before Blackwell}
experts_activation_bytes: {unit: bytes a value, range: [0.5, 100], prior: 12, fit: {fused_moe: [all]},
  about: Traffic of a row between the two GEMMs}
experts_token_bytes: {unit: bytes a value, range: [0.5, 100], prior: 5, fit: {fused_moe: [all]},
  about: Traffic of each token that arrives}
experts_pick_bytes: {unit: bytes a value, range: [0.05, 20], prior: 1, fit: {fused_moe: [all]},
  about: Added for each of its picks on any GPU}
marlin_speed: {unit: share of a large GEMM's rate, range: [0.1, 2], prior: 0.45, fit: {fused_moe: [ampere, hopper]},
  about: Marlin's products on weights that it unpacks to BF16}
marlin_padding_rows: {unit: rows, range: [1, 256], prior: 12, fit: {fused_moe: [all]},
  about: Its idle rows for one expert}
triton_mxfp4_floor_us: {unit: us, range: [1, 300], prior: 60, fit: {fused_moe: [vllm, trtllm]},
  about: The smallest call of Triton's kernels that unpack MXFP4}
triton_mxfp4_speed: {unit: share of a large GEMM's rate, range: [0.1, 2], prior: 0.7, fit: {fused_moe: [vllm, trtllm]},
  about: The rate of their products}
triton_mxfp4_padding_rows: {unit: rows, range: [1, 256], prior: 20, fit: {fused_moe: [all]},
  about: Their idle rows for one expert}
deepgemm_floor_us: {unit: us, range: [1, 200], prior: 28, fit: {fused_moe: [hopper, blackwell]},
  about: The smallest call of DeepGEMM's grouped GEMMs behind an all-to-all}
cutlass_floor_us: {unit: us, range: [1, 200], prior: 30, fit: {fused_moe: [blackwell]},
  about: The same of CUTLASS's for other dtypes}
deepgemm_speed: {unit: share of a large GEMM's rate, range: [0.1, 2], prior: 0.8, fit: {fused_moe: [hopper, blackwell]},
  about: The rate of DeepGEMM's products}
dispatched_row_bytes: {unit: bytes a value, range: [0.5, 100], prior: 10, fit: {fused_moe: [hopper, blackwell]},
  about: Traffic of a row around the grouped GEMMs}
dispatched_padding_rows: {unit: rows, range: [1, 256], prior: 40, fit: {fused_moe: [all]},
  about: Their idle rows for one expert}
dispatched_overlap: {unit: exponent, range: [1, 20], prior: 4, fit: {fused_moe: [all]},
  about: How well they hide the weights' traffic}

decode_floor_us: {unit: us, range: [1, 100], prior: 9, fit: {decode_attention: [ampere, hopper, blackwell]},
  about: The smallest decode attention with its KV append}
decode_latent_floor_us: {unit: us, range: [1, 100], prior: 12, fit: {decode_attention: [hopper, blackwell]},
  about: The same for absorbed MLA}
decode_split_us: {unit: us, range: [0.1, 50], prior: 1.5, fit: {decode_attention: [all]},
  about: Splitting one cache of 1024 keys among the SMs}
decode_wave_us: {unit: us, range: [0.05, 50], prior: 1, fit: {decode_attention: [hopper, blackwell]},
  about: For an SM to begin and end one cache}
decode_query_passes: {unit: passes, range: [0.1, 20], prior: 1.5, fit: {decode_attention: [all]},
  about: Over the queries and the outputs}
decode_memory_efficiency: {unit: share of HBM rate, range: [0.2, 1], prior: 0.88, by_scope: {cdna3: 0.7, cdna4: 0.7},
  fit: {decode_attention: [ampere, hopper, blackwell]}, about: The rate at which the cache streams}
hopper_bf16_cache_speed: {unit: ratio, range: [0.2, 1.5], prior: 1, fit: {decode_attention: [trtllm]},
  about: The same of an engine's own kernel for grouped queries on Hopper}
hopper_fp8_cache_speed: {unit: ratio, range: [0.1, 1.5], prior: 0.55, by_scope: {trtllm: 0.9},
  fit: {decode_attention: [sglang, vllm, trtllm]},
  about: The same with an FP8 cache}
decode_efficiency: {unit: share of BF16 peak, range: [0.1, 1], prior: 0.6,
  fit: {decode_attention: [hopper, blackwell]}, about: The rate of its products}
decode_fp8_speed: {unit: ratio, range: [0.3, 2], prior: 1.2, fit: {decode_attention: [hopper, blackwell]},
  about: The same with an FP8 cache}
decode_least_rows: {unit: rows, range: [1, 256], prior: 16, fit: {decode_attention: [all]},
  about: Query heads that a tile multiplies however few share the cache}
decode_latent_least_rows: {unit: rows, range: [1, 256], prior: 48, fit: {decode_attention: [hopper, blackwell]},
  about: The same for absorbed MLA}
decode_overlap: {unit: exponent, range: [1, 20], prior: 4, fit: {decode_attention: [all]},
  about: How well the products hide the cache's traffic}
replay_cache_l2_mb: {unit: MB, range: [1, 500], prior: 30, fit: {decode_attention: [hopper, blackwell]},
  about: What stays in L2 when a benchmark replays one attention}

prefill_call_us: {unit: us, range: [0.5, 200], prior: 8, fit: {engine_prefill: [sglang, vllm, trtllm]},
  about: The KV append and other small kernels around prefill attention}
prefill_fp8_speed: {unit: ratio, range: [0.5, 2], prior: 1.25, fit: {engine_prefill: [hopper, blackwell]},
  about: Its scores in FP8 against BF16}
prefill_cast_bytes: {unit: bytes a value, range: [0.1, 50], prior: 3, fit: {engine_prefill: [sglang, trtllm]},
  about: Traffic of the cast of its inputs to FP8}
prefill_wave_us: {unit: us, range: [0.01, 20], prior: 0.05, by_scope: {hopper: 1}, fit: {engine_prefill: [hopper]},
  about: What an SM takes longer than in training to begin a tile of queries}

one_shot_us: {unit: us, range: [0.5, 100], prior: 4, fit: {serving_collectives: [ampere, hopper, blackwell]},
  about: The smallest call of an engine's own all-reduce}
one_shot_scale: {unit: ratio, range: [0.3, 5], prior: 1, fit: {serving_collectives: [vllm, trtllm]},
  about: An engine's against SGLang's}
one_shot_peer_us: {unit: us, range: [0.005, 10], prior: 0.1, fit: {serving_collectives: [all]},
  about: Added for each rank}
one_shot_speed: {unit: share of NCCL's rate, range: [0.1, 1.29], prior: 0.9, fit: {serving_collectives: [all]},
  about: Its payload rate in one shot}
two_shot_us: {unit: us, range: [0.3, 100], prior: 5, by_scope: {trtllm: 12},
  fit: {serving_collectives: [sglang, vllm, trtllm]}, about: Added by a second shot}
two_shot_speed: {unit: share of NCCL's rate, range: [0.1, 1.29], prior: 0.8,
  fit: {serving_collectives: [ampere, hopper, blackwell]}, about: Its payload rate in two shots}
one_sided_us: {unit: us, range: [1, 200], prior: 11, fit: {serving_collectives: [all]},
  about: The smallest call of TensorRT-LLM's NVLink all-to-all}
one_sided_doubling_us: {unit: us, range: [0.1, 50], prior: 2, fit: {serving_collectives: [all]},
  about: Added for each doubling of its ranks}
one_sided_combine_latency: {unit: ratio, range: [0.5, 5], prior: 1.3, fit: {serving_collectives: [all]},
  about: Its latency in combine against dispatch}
one_sided_nvlink_speed: {unit: share of NCCL's rate, range: [0.1, 2], prior: 0.95, fit: {serving_collectives: [all]},
  about: Its payload rate}
