# DeepSeek's own stack, as its overview and profiles describe it. Its source is not public, so its rules are assumed.
mixes_phases: false
chunks_prefill: true
reserved_output_share: 0.1
balancing: fewest-requests
page_tokens: 64
graph_batches: {512: 1}
max_batch: 128
max_step_tokens: {0: 16384}
memory_share: 0.9
dispatchers: [deepep-low-latency, deepep]
two_batch_overlap: true
