ratios:
  one pool: {tokens_per_s_per_gpu: [0.7, 1.4], ttft_ms: [0.5, 2], tpot_ms: [0.7, 1.4], e2e_ms: [0.7, 1.4]}
  two pools: {tokens_per_s_per_gpu: [0.7, 1.4], ttft_ms: [0.5, 2], tpot_ms: [0.7, 1.4], e2e_ms: [0.7, 1.4]}
measured: []
