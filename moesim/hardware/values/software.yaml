# Constants of training software. See kernels.yaml for the layout. `pytorch` is moesim's own measuring stack: the bare
# kernels, with nothing fitted to published runs.

operator_us: {unit: us, range: [1, 200], prior: 12, fit: {launch: [], runs: [all]}, spread: 0.3,
  about: Host time for each further operator of a step with its autograd node}
launch_us: {unit: us, range: [1, 200], prior: 40, by_scope: {deepseek: 10, torchtitan: 20, automodel: 25, pytorch: 12,
  transformers: 25, deepspeed: 25, fsdp2: 20},
  fit: {launch: [], runs: [megatron]}, about: Host time to launch one step of a layer through the framework's wrappers}
dispatch_call_launches: {unit: launches, range: [0.5, 20], prior: 1, by_scope: {megatron: 2}, spread: 0.25,
  fit: {runs: [megatron]}, about: Host time of each call that a dispatch or a combine makes}
collective_launches: {unit: launches, range: [0.5, 20], prior: 2, by_scope: {megatron: 4}, spread: 0.7,
  fit: {runs: [megatron]}, about: Host time of a TP or CP collective with its buffers and stream waits}
checkpoint_us: {unit: us, range: [1, 3000], prior: 150, by_scope: {deepseek: 20, pytorch: 20},
  about: Host time to enter each recomputed stretch of a layer}
expert_launch_us: {unit: us, range: [0.01, 200], prior: 12, spread: 0.3,
  fit: {runs: [megatron]}, about: Host time for each expert of a grouped GEMM that launches one kernel for each}
fp8_expert_launch_us: {unit: us, range: [0.01, 200], prior: 15,
  about: Host time to quantise one expert's rows there}
overlap_node_us: {unit: us, range: [0.01, 1000], prior: 20, by_scope: {megatron: 100},
  fit: {runs: [megatron]}, about: Host time to schedule one segment of an overlapped layer}
host_serial_share: {unit: share, range: [0.01, 1], prior: 0.25, by_scope: {pytorch: 0.05}, fit: {runs: []},
  about: Share of a segment's host time that passes before its large kernels start}
host_slowdown: {unit: ratio, range: [0.3, 4], prior: 1, by_scope: {grace: 1.15}, fit: {runs: [grace]}, spread: 0.15,
  about: This CPU's launch time over an x86 server's}
bound_host_share: {unit: ratio, range: [0.3, 1], prior: 0.8, fit: {runs: [all]}, spread: 0.25,
  about: Host time of a rank that is pinned beside its GPU over that of one that is not}
sync_us: {unit: us, range: [5, 3000], prior: 100, by_scope: {deepseek: 20, pytorch: 50},
  fit: {launch: []}, about: From the token counts being ready to the host launching the dispatch}
step_overhead_ms: {unit: ms, range: [0.01, 500], prior: 8, by_scope: {pytorch: 0.01},
  about: Host work once a step such as loading data and logging}

fused_kernel_speed: {unit: ratio, range: [0.1, 1.2], prior: 0.8, by_scope: {pytorch: 1}, spread: 0.3, fit: {runs: [all]},
  about: The framework's fused norms and activations and permutes against the kernels that were timed alone}
cast_kernel_speed: {unit: ratio, range: [0.1, 1.2], prior: 0.6, by_scope: {pytorch: 1}, spread: 0.4,
  fit: {dualpipe_profile: [deepseek], runs: [all]},
  about: The same for casts to FP8 with their scales and transposes}
strided_gb_per_sm_s: {unit: GB/s an SM, range: [0.1, 200], prior: 14, fit: {runs: [all]}, spread: 0.4,
  about: PyTorch's own operators where they broadcast or slice or cast and so are not vectorised}
index_gb_per_sm_s: {unit: GB/s an SM, range: [0.1, 200], prior: 9, fit: {runs: [all]}, spread: 0.4,
  about: Its indexing and scatter-add}
expert_kernel_us: {unit: us, range: [0.01, 50], prior: 3,
  fit: {runs: [megatron]}, about: GPU time lost for each kernel that serves one expert}

blockwise_gemm_speed: {unit: ratio, range: [0.4, 1.2], prior: 0.9, fit: {dualpipe_profile: [all]},
  about: A GEMM with DeepSeek's tile scales against one with a scale a tensor}
blockwise_wgrad_speed: {unit: ratio, range: [0.3, 1.2], prior: 0.75, fit: {dualpipe_profile: [all]},
  about: The same for weight gradients where both inputs have fine scales}
expert_gemm_speed: {unit: ratio, range: [0.4, 1.4], prior: 1,
  spread: 0.15, fit: {runs: [megatron]}, about: The framework's grouped GEMM against PyTorch's}
fused_expert_speed: {unit: ratio, range: [0.4, 1.6], prior: 1.15,
  spread: 0.15, fit: {runs: [all]}, about: The grouped GEMM of a fused expert kernel against PyTorch's}
attention_kernel_speed: {unit: ratio, range: [0.3, 1.5], prior: 1, spread: 0.2,
  fit: {dualpipe_profile: [deepseek]}, about: A stack's own attention kernel against the public one}

sm_contention: {unit: ratio, range: [0.2, 4], prior: 1.8, by_scope: {deepseek: 1},
  fit: {contention: [], runs: [megatron]}, about: Slowdown of tensor-core kernels over the share of SMs that communication holds}
ring_sms: {unit: SMs, range: [1, 64], prior: 16, by_scope: {cdna3: 64, cdna4: 64, deepseek: 8}, fit: {runs: [all]},
  about: SMs that NCCL holds to gather weights or scatter gradients}
overlapped_transfer_slowdown: {unit: ratio, range: [1, 2.5], prior: 1.15, by_scope: {pytorch: 1}, spread: 0.2,
  fit: {dualpipe_profile: [deepseek], runs: [megatron]},
  about: An all-to-all that overlaps with compute against the same one alone}
tp_hidden_share: {unit: share, range: [0.05, 1], prior: 0.7, fit: {runs: []}, spread: 0.3,
  about: How much of an overlapped TP or CP transfer its kernel hides}
rank_jitter: {unit: share, range: [0.0001, 0.2], prior: 0.01, by_scope: {pytorch: 0.0001}, fit: {runs: [all]},
  about: Standard deviation of compute time between the GPUs of a job which all wait for the slowest}

host_link_efficiency: {unit: share of the link's rate, range: [0.05, 1], prior: 0.5,
  about: Copies to or from the host while all GPUs of a node make them; pairs often share a switch port}
cpu_update_gb_per_s: {unit: GB/s a node, range: [5, 2000], prior: 120,
  about: Memory traffic of Adam on a node's CPUs; about four billion parameters a second}
# Timed on a CPU, with tiny layers and a fake process group. Over two gathers and a reduction, DeepSpeed 0.20 adds 30 times
# the host time of a linear layer's own seven or eight operators, and PyTorch 2.13's FSDP2 about 3 times.
sharded_tensor_operators: {unit: operators, range: [0.001, 500], prior: 0.001,
  by_scope: {deepspeed: 73, transformers: 7, fsdp2: 7, torchtitan: 7, automodel: 7},
  about: Host time for each weight tensor that ZeRO-3 or FSDP2 gathers or reduces}

runtime_reserve_gib: {unit: GiB, range: [0, 64], prior: 2.5, by_scope: {cpu: 0},
  about: Memory outside the allocator for the CUDA context and NCCL}
allocator_slack: {unit: share, range: [0.001, 1], prior: 0.1, by_scope: {megatron: 0.05}, fit: {runs: [all]},
  about: Reserved beyond allocated over the activations and workspace; less with expandable segments}
routed_allocator_slack: {unit: share, range: [0.001, 2], prior: 0.15, by_scope: {megatron: 0.08},
  about: Added where routing changes the sizes of tensors from one layer to the next}
stranded_slack: {unit: share, range: [0.001, 1], prior: 0.04,
  about: The part of that which lies between live tensors so that a full GPU cannot get it back}
