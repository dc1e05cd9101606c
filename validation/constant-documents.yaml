# Written by scripts/refit.py.
operator_us:
- aws-dsv3
- aws-q30
- bridge-cards
- bridge-offload
- bridge-recompute
- dgxc-dsv3
- jupiter
- simumax
- xtuner
- zoo-qwen3
megatron.launch_us:
- aws-dsv3
- aws-q30
- bridge-cards
- bridge-offload
- bridge-overlap
- bridge-recompute
- bridge-tables
- dgxc-dsv3
- jupiter
- parallel-folding
- simumax
- xtuner
- zoo-mixtral
- zoo-qwen3
megatron.dispatch_call_launches:
- aws-dsv3
- aws-q30
- bridge-cards
- bridge-offload
- bridge-overlap
- bridge-recompute
- bridge-tables
- dgxc-dsv3
- jupiter
- parallel-folding
- simumax
- xtuner
- zoo-mixtral
- zoo-qwen3
megatron.collective_launches:
- aws-dsv3
- aws-q30
- bridge-cards
- bridge-offload
- bridge-recompute
- dgxc-dsv3
- simumax
- xtuner
- zoo-qwen3
megatron.expert_launch_us:
- aws-dsv3
- aws-q30
- bridge-cards
- bridge-offload
- bridge-recompute
- bridge-tables
- dgxc-dsv3
- jupiter
- simumax
- xtuner
megatron.fp8_expert_launch_us:
- bridge-tables
megatron.overlap_node_us:
- aws-dsv3
- aws-q30
- bridge-cards
- zoo-qwen3
grace.host_slowdown:
- bridge-tables
- dgxc-dsv3
- jupiter
- zoo-qwen3
bound_host_share:
- bridge-cards
- bridge-overlap
- bridge-tables
- parallel-folding
- zoo-mixtral
- zoo-qwen3
fused_kernel_speed:
- automodel-summary
- aws-dsv3
- aws-q30
- bridge-cards
- bridge-overlap
- bridge-tables
- dgxc-dsv3
- flagperf-llama
- jupiter
- parallel-folding
- pith-i79
- simumax
- titan-2024
- titan-h200
- titan-pr1690
- torchao-dense
- xtuner
- zoo-configs
- zoo-mixtral
- zoo-qwen3
cast_kernel_speed:
- bridge-cards
- bridge-tables
- flagperf-llama
- parallel-folding
- titan-2024
- titan-h200
- torchao-dense
- zoo-configs
- zoo-mixtral
- zoo-qwen3
strided_gb_per_sm_s:
- automodel-summary
- aws-dsv3
- bridge-cards
- bridge-tables
- dgxc-dsv3
- flagperf-llama
- simumax
- titan-2024
- titan-pr1610
- titan-pr1690
- titan-pr2107
- user-h200
index_gb_per_sm_s:
- automodel-summary
- titan-pr1610
- titan-pr2107
- user-h200
megatron.expert_kernel_us:
- bridge-cards
- bridge-overlap
- bridge-tables
- simumax
- zoo-qwen3
megatron.expert_gemm_speed:
- aws-dsv3
- aws-q30
- bridge-cards
- bridge-overlap
- bridge-tables
- dgxc-dsv3
- jupiter
- parallel-folding
- simumax
- xtuner
- zoo-configs
- zoo-mixtral
- zoo-qwen3
fused_expert_speed:
- bridge-cards
- bridge-tables
- zoo-configs
megatron.sm_contention:
- bridge-cards
- bridge-tables
- zoo-configs
- zoo-qwen3
ring_sms:
- bridge-tables
- titan-2024
- titan-h200
- titan-pr1690
- torchao-dense
- zoo-qwen3
megatron.overlapped_transfer_slowdown:
- aws-q30
- bridge-cards
- bridge-tables
- zoo-configs
rank_jitter:
- simumax
- titan-2024
allocator_slack:
- pith-i79
- titan-2024
- titan-pr1690
- titan-pr2107
- torchao-dense
