# Checked against the source of vLLM 0.36.0.
mixes_phases: true
chunks_prefill: true
reserved_output_share: 0
balancing: fewest-requests
page_tokens: 64
graph_batches: {2: 1, 4: 4, 256: 8, 512: 16}
max_batch: 1024  # 256 on an A100, and below 70 GiB
max_step_tokens: {0: 2048, 70: 8192, 160: 16384}  # an A100 keeps 2048
memory_share: 0.92  # where the KV cache is sized ahead; an extensible one takes all that is free
dispatchers: [allgather, deepep, deepep-low-latency, nvlink]
two_batch_overlap: true
switches_deepep_mode: false
