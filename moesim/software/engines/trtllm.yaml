# Not checked against its source. AIConfigurator 0.12.0 gives the same chunks_prefill, page_tokens and max_step_tokens,
# and 0.9 as the cache's share of free memory. The rest is assumed.
mixes_phases: true
chunks_prefill: false
reserved_output_share: 1
balancing: fewest-requests
page_tokens: 32
graph_batches: {32: 1, 128: 8, 2048: 64}
max_batch: 2048
max_step_tokens: {0: 8192}
memory_share: 0.9
dispatchers: [nvlink, allgather, deepep, deepep-low-latency]
two_batch_overlap: false
prefill_wait_steps: 50  # `attention_dp_config.enable_balance`, which NVIDIA's recipes turn on
window_share: 1  # unless `max_attention_window` is set
compiled_before: "2025-01"  # when its PyTorch backend appeared
