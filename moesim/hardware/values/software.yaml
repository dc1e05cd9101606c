# Constants of training software. See kernels.yaml for the layout. `pytorch` is moesim's own measuring stack: the bare
# kernels, with nothing fitted to published runs.

launch_us: {unit: us, range: [1, 200], prior: 40, by_scope: {deepseek: 10, torchtitan: 20, automodel: 25, pytorch: 12},
  fit: {launch: [], runs: [megatron]}, about: Host time to launch one kernel through the framework}
expert_launch_us: {unit: us, range: [0.01, 200], prior: 0.01, by_scope: {megatron: 12},
  fit: {runs: [megatron]}, about: Host time for each expert of a grouped GEMM}
fp8_expert_launch_us: {unit: us, range: [0.01, 200], prior: 0.01, by_scope: {megatron: 15},
  fit: {runs: [megatron]}, about: Host time to quantise each expert's rows}
overlap_node_us: {unit: us, range: [0.01, 1000], prior: 20, by_scope: {megatron: 100},
  fit: {runs: [megatron]}, about: Host time to schedule one segment of an overlapped layer}
host_serial_share: {unit: share, range: [0.01, 1], prior: 0.25, by_scope: {pytorch: 0.05}, fit: {runs: []},
  about: Share of a segment's host time that passes before its large kernels start}
host_slowdown: {unit: ratio, range: [0.3, 4], prior: 1, by_scope: {grace: 1.15}, fit: {runs: [grace]}, spread: 0.15,
  about: This CPU's launch time over an x86 server's}
sync_us: {unit: us, range: [5, 3000], prior: 100, by_scope: {deepseek: 20, pytorch: 50},
  fit: {launch: []}, about: From the token counts being ready to the host launching the dispatch}
step_overhead_ms: {unit: ms, range: [0.01, 500], prior: 8, by_scope: {pytorch: 0.01},
  about: Host work once a step such as loading data and logging}

elementwise_passes: {unit: ratio, range: [0.9, 8], prior: 1.5, by_scope: {pytorch: 1, megatron-2026: 1.2, automodel: 1.2},
  fit: {dualpipe_profile: [deepseek], runs: [megatron-2025, megatron-2026]},
  about: Memory traffic of norms and activations and RoPE over that of one fused kernel each}
permute_passes: {unit: ratio, range: [0.3, 8], prior: 1.5, by_scope: {pytorch: 1, torchtitan: 1.2, automodel: 1.2},
  fit: {dualpipe_profile: [deepseek], runs: [megatron-2025, megatron-2026, megatron-fused]},
  about: The same for the permutes and activations around the experts}
cast_passes: {unit: ratio, range: [0.05, 8], prior: 1.2, by_scope: {pytorch: 1, torchtitan: 3},
  fit: {runs: [megatron]}, about: The same for FP8 casts; under 1 where they are fused into their neighbours}
expert_cast_passes: {unit: ratio, range: [0.05, 8], prior: 1.2, by_scope: {pytorch: 1, megatron-2025: 2.5, megatron-fused: 0.8},
  fit: {runs: [megatron-2025, megatron-2026, megatron-fused]},
  about: The same for the experts' rows with the padding that FP8 needs}
bias_passes: {unit: ratio, range: [0.1, 30], prior: 1, by_scope: {megatron: 6, megatron-fused: 3},
  fit: {runs: [megatron]}, about: The same for experts' biases and clamps}
loss_passes: {unit: ratio, range: [0.3, 12], prior: 1, by_scope: {megatron: 1.5},
  about: The same for the cross entropy}
expert_kernel_us: {unit: us, range: [0.01, 50], prior: 0.01, by_scope: {megatron: 3, megatron-fused: 0.01},
  fit: {runs: [megatron]}, about: GPU time lost for each expert where each has its own GEMM and cast kernels}

blockwise_gemm_speed: {unit: ratio, range: [0.4, 1.2], prior: 0.9, fit: {dualpipe_profile: [all]},
  about: A GEMM with DeepSeek's tile scales against one with a scale a tensor}
blockwise_wgrad_speed: {unit: ratio, range: [0.3, 1.2], prior: 0.75, fit: {dualpipe_profile: [all]},
  about: The same for weight gradients where both inputs have fine scales}
expert_gemm_speed: {unit: ratio, range: [0.4, 1.4], prior: 1, by_scope: {megatron: 1.05, megatron-fused: 1.15},
  spread: 0.15, fit: {runs: [megatron, megatron-fused]}, about: The framework's grouped GEMM against PyTorch's}
attention_speed: {unit: ratio, range: [0.3, 1.5], prior: 1, by_scope: {torchtitan: 0.6}, spread: 0.2,
  fit: {dualpipe_profile: [deepseek], runs: [torchtitan]}, about: The framework's attention kernel against cuDNN's}

sm_contention: {unit: ratio, range: [0.2, 4], prior: 1.8, by_scope: {deepseek: 1},
  fit: {contention: [], runs: [megatron]}, about: Slowdown of tensor-core kernels over the share of SMs that communication holds}
ring_sms: {unit: SMs, range: [1, 64], prior: 8, about: SMs that NCCL holds to gather weights or scatter gradients}
overlapped_transfer_slowdown: {unit: ratio, range: [1, 2.5], prior: 1.15, by_scope: {pytorch: 1}, spread: 0.2,
  fit: {dualpipe_profile: [deepseek], runs: [megatron]},
  about: An all-to-all that overlaps with compute against the same one alone}
tp_hidden_share: {unit: share, range: [0.05, 1], prior: 0.7, fit: {runs: []}, spread: 0.3,
  about: How much of an overlapped TP or CP transfer its kernel hides}
rank_jitter: {unit: share, range: [0.0001, 0.2], prior: 0.01, by_scope: {pytorch: 0.0001}, fit: {runs: [all]},
  about: Standard deviation of compute time between GPUs that wait for one another}

runtime_reserve_gib: {unit: GiB, range: [0, 64], prior: 2.5, by_scope: {cpu: 0},
  about: Memory outside the allocator for the CUDA context and NCCL}
