# Checked against the source of SGLang 1.0.1.
mixes_phases: false
chunks_prefill: true
reserved_output_share: 0.1  # the floor to which it decays from 0.7
balancing: round-robin
page_tokens: 1  # some attention kernels raise it to 64
graph_batches: {2: 1, 16: 4, 256: 8, 512: 16, 4096: 32}  # beyond 512 where the launch names its batch
max_batch: 4096
max_step_tokens: {0: 2048, 20: 4096, 60: 8192, 160: 16384}
splits_step_tokens: true
memory_share: 0.9  # assumed: its own default covers weights and cache only, and varies with the launch
dispatchers: [allgather, deepep, deepep-low-latency, nvlink]
two_batch_overlap: true
window_share: 0.8  # --swa-full-tokens-ratio
decode_pool_headroom_tokens: 512  # --num-reserved-decode-tokens
decode_pool_swaps: true
