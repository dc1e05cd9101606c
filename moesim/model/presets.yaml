# Sizes from each model's published config.json. Fields are described in docs/scenario.md.
dbrx: {layers: 40, hidden: 6144, vocab: 100352, heads: 48, kv_heads: 8, dense_width: 10752,
  experts: 16, top_k: 4, expert_width: 10752}

deepseek-moe-16b: {layers: 28, hidden: 2048, vocab: 102400, heads: 16, dense_width: 10944, dense_layers: 1,
  experts: 64, top_k: 6, expert_width: 1408, shared_experts: 2}
deepseek-v2-lite: {base: deepseek-moe-16b, layers: 27, kv_lora_rank: 512, head_dim: 192, rope_dim: 64, v_head_dim: 128}
deepseek-v2: {base: deepseek-v2-lite, layers: 60, hidden: 5120, heads: 128, q_lora_rank: 1536, dense_width: 12288,
  experts: 160, expert_width: 1536, groups: 8, top_groups: 3}
deepseek-v3: {base: deepseek-v2, layers: 61, hidden: 7168, vocab: 129280, dense_width: 18432, dense_layers: 3,
  experts: 256, top_k: 8, expert_width: 2048, shared_experts: 1, top_groups: 4, score: sigmoid, mtp_layers: 1}
deepseek-v3.2: {layers: 61, hidden: 7168, vocab: 129280, dense_width: 18432, dense_layers: 3, mtp_layers: 1,
  experts: 256, top_k: 8, expert_width: 2048, shared_experts: 1, groups: 8, top_groups: 4, score: sigmoid,
  pattern: [sparse+moe], parts: {sparse: {kind: sparse_mla, heads: 128, head_dim: 192, v_head_dim: 128, rope_dim: 64,
    kv_lora_rank: 512, q_lora_rank: 1536, index_top_k: 2048, index_heads: 64}}}
deepseek-v4-flash: {layers: 43, hidden: 4096, residual_streams: 4, vocab: 129280, mtp_layers: 1,
  experts: 256, top_k: 6, expert_width: 2048, shared_experts: 1, score: sigmoid, mtp_pattern: [window+moe],
  pattern: [window+moe*2, csa+moe, hca+moe, csa+moe, hca+moe, csa+moe, hca+moe, csa+moe, hca+moe, csa+moe, hca+moe,
    csa+moe, hca+moe, csa+moe, hca+moe, csa+moe, hca+moe, csa+moe, hca+moe, csa+moe, hca+moe, csa+moe, hca+moe, csa+moe,
    hca+moe, csa+moe, hca+moe, csa+moe, hca+moe, csa+moe, hca+moe, csa+moe, hca+moe, csa+moe, hca+moe, csa+moe, hca+moe,
    csa+moe, hca+moe, csa+moe, hca+moe, csa+moe],
  assumptions: ["the first 3 layers route by a hash of the token, and are given the same routing as the others"],
  parts: {
    window: {kind: compressed_attention, heads: 64, q_lora_rank: 1024, output_groups: 8, output_rank: 1024},
    hca: {kind: compressed_attention, heads: 64, q_lora_rank: 1024, output_groups: 8, output_rank: 1024, ratio: 128},
    csa: {kind: compressed_attention, heads: 64, q_lora_rank: 1024, output_groups: 8, output_rank: 1024, ratio: 4,
      index_top_k: 512}}}
deepseek-v4-pro: {base: deepseek-v4-flash, layers: 61, hidden: 7168, experts: 384, expert_width: 3072,
  pattern: [hca+moe*2, csa+moe, hca+moe, csa+moe, hca+moe, csa+moe, hca+moe, csa+moe, hca+moe, csa+moe, hca+moe,
    csa+moe, hca+moe, csa+moe, hca+moe, csa+moe, hca+moe, csa+moe, hca+moe, csa+moe, hca+moe, csa+moe, hca+moe, csa+moe,
    hca+moe, csa+moe, hca+moe, csa+moe, hca+moe, csa+moe, hca+moe, csa+moe, hca+moe, csa+moe, hca+moe, csa+moe, hca+moe,
    csa+moe, hca+moe, csa+moe, hca+moe, csa+moe, hca+moe, csa+moe, hca+moe, csa+moe, hca+moe, csa+moe, hca+moe, csa+moe,
    hca+moe, csa+moe, hca+moe, csa+moe, hca+moe, csa+moe, hca+moe, csa+moe, hca+moe, csa+moe],
  parts: {
    window: {kind: compressed_attention, heads: 128, q_lora_rank: 1536, output_groups: 16, output_rank: 1024},
    hca: {kind: compressed_attention, heads: 128, q_lora_rank: 1536, output_groups: 16, output_rank: 1024, ratio: 128},
    csa: {kind: compressed_attention, heads: 128, q_lora_rank: 1536, output_groups: 16, output_rank: 1024, ratio: 4,
      index_top_k: 1024}}}
moonlight-16b-a3b: {base: deepseek-v2-lite, vocab: 163840, dense_width: 11264, score: sigmoid}
kimi-k2: {base: deepseek-v3, vocab: 163840, heads: 64, dense_layers: 1, experts: 384, groups: 1, top_groups: 1,
  mtp_layers: 0}

ernie-4.5-21b-a3b: {layers: 28, hidden: 2560, vocab: 103424, tied_embeddings: true, heads: 20, kv_heads: 4, head_dim: 128,
  dense_width: 12288, dense_layers: 1, experts: 64, top_k: 6, expert_width: 1536, shared_experts: 2}

gemma-4-26b-a4b: {layers: 30, hidden: 2816, vocab: 262144, tied_embeddings: true, heads: 16, kv_heads: 8, head_dim: 256,
  qk_norm: true, window: 1024, dense_width: 2112, experts: 128, top_k: 8, expert_width: 704,
  pattern: [attention+mlp+moe*5, global+mlp+moe],
  parts: {global: {kind: attention, heads: 16, kv_heads: 2, head_dim: 512, qk_norm: true, k_equals_v: true}}}

glm-4.5-air: {layers: 46, hidden: 4096, vocab: 151552, heads: 96, kv_heads: 8, head_dim: 128, dense_width: 10944,
  dense_layers: 1, experts: 128, top_k: 8, expert_width: 1408, shared_experts: 1, score: sigmoid, mtp_layers: 1}
glm-5: {layers: 78, hidden: 6144, vocab: 154880, dense_width: 12288, dense_layers: 3, mtp_layers: 1,
  experts: 256, top_k: 8, expert_width: 2048, shared_experts: 1, score: sigmoid,
  pattern: [sparse+moe], parts: {sparse: {kind: sparse_mla, heads: 64, head_dim: 256, v_head_dim: 256, rope_dim: 64,
    kv_lora_rank: 512, q_lora_rank: 2048, index_top_k: 2048, index_heads: 32}}}
glm-5.2: {base: glm-5, mtp_pattern: [sparse+moe],
  pattern: [sparse+moe*3, shared+moe*3, sparse+moe, shared+moe*3, sparse+moe, shared+moe*3, sparse+moe, shared+moe*3,
    sparse+moe, shared+moe*3, sparse+moe, shared+moe*3, sparse+moe, shared+moe*3, sparse+moe, shared+moe*3, sparse+moe,
    shared+moe*3, sparse+moe, shared+moe*3, sparse+moe, shared+moe*3, sparse+moe, shared+moe*3, sparse+moe,
    shared+moe*3, sparse+moe, shared+moe*3, sparse+moe, shared+moe*3, sparse+moe, shared+moe*3, sparse+moe,
    shared+moe*3, sparse+moe, shared+moe*3, sparse+moe, shared+moe*3],
  parts: {
    sparse: {kind: sparse_mla, heads: 64, head_dim: 256, v_head_dim: 256, rope_dim: 64, kv_lora_rank: 512,
      q_lora_rank: 2048, index_top_k: 2048, index_heads: 32},
    shared: {kind: sparse_mla, heads: 64, head_dim: 256, v_head_dim: 256, rope_dim: 64, kv_lora_rank: 512,
      q_lora_rank: 2048, index_top_k: 2048, index_heads: 0}}}
glm-4.7: {base: glm-4.5-air, layers: 92, hidden: 5120, qk_norm: true, dense_width: 12288, dense_layers: 3, experts: 160,
  expert_width: 1536}

gpt-oss-20b: {layers: 24, hidden: 2880, vocab: 201088, heads: 64, kv_heads: 8, head_dim: 64, window: 128,
  window_pattern: wf, dense_width: 2880, experts: 32, top_k: 4, expert_width: 2880, expert_bias: true, sinks: true}
gpt-oss-120b: {base: gpt-oss-20b, layers: 36, experts: 128}

granite-3.1-1b-a400m: {layers: 24, hidden: 1024, vocab: 49155, tied_embeddings: true, heads: 16, kv_heads: 8,
  dense_width: 512, experts: 32, top_k: 8, expert_width: 512}

kimi-linear-48b-a3b: {layers: 27, hidden: 2304, vocab: 163840, heads: 32, head_dim: 192, v_head_dim: 128, kv_lora_rank: 512,
  rope_dim: 64, dense_width: 9216, dense_layers: 1, experts: 256, top_k: 8, expert_width: 1024, shared_experts: 1,
  score: sigmoid, parts: {kda: {kind: kda, heads: 32, decay_rank: 128, gate_rank: 128}},
  pattern: [kda+moe*3, attention+moe, kda+moe*3, attention+moe, kda+moe*3, attention+moe, kda+moe*3, attention+moe,
    kda+moe*3, attention+moe, kda+moe*3, attention+moe, kda+moe*2, attention+moe]}

llama3-8b: {layers: 32, hidden: 4096, vocab: 128256, heads: 32, kv_heads: 8, dense_width: 14336}
llama3-70b: {base: llama3-8b, layers: 80, hidden: 8192, heads: 64, dense_width: 28672}
llama3-405b: {base: llama3-8b, layers: 126, hidden: 16384, heads: 128, dense_width: 53248}
llama4-scout: {layers: 48, hidden: 5120, vocab: 202048, heads: 40, kv_heads: 8, head_dim: 128, qk_norm: true,
  window: 8192, window_kind: chunked, window_pattern: wwwf, dense_width: 16384,
  experts: 16, top_k: 1, expert_width: 8192, shared_experts: 1, score: sigmoid}
llama4-maverick: {base: llama4-scout, qk_norm: false, experts: 128, dense_layers: 1, moe_every: 2}

# A token has 12 experts, of which 8 compute under even routing.
longcat-flash: {layers: 28, hidden: 6144, vocab: 131072, pattern: attention+mlp+attention+mlp+moe, heads: 64, head_dim: 192,
  v_head_dim: 128, kv_lora_rank: 512, q_lora_rank: 1536, rope_dim: 64, dense_width: 12288,
  experts: 512, zero_experts: 256, top_k: 8, expert_width: 2048}

mimo-v2-flash: {layers: 48, hidden: 4096, vocab: 152576, heads: 64, kv_heads: 8, head_dim: 192, v_head_dim: 128, sinks: true,
  window: 128, dense_width: 16384, dense_layers: 1, experts: 256, top_k: 8, expert_width: 2048, score: sigmoid,
  pattern: [global+moe, attention+moe*4, global+moe, attention+moe*5, global+moe, attention+moe*5, global+moe,
    attention+moe*5, global+moe, attention+moe*5, global+moe, attention+moe*5, global+moe, attention+moe*5, global+moe,
    attention+moe*5],
  parts: {global: {kind: attention, heads: 64, kv_heads: 4, head_dim: 192, v_head_dim: 128}}}

minimax-m2.5: {layers: 62, hidden: 3072, vocab: 200064, heads: 48, kv_heads: 8, head_dim: 128, qk_norm: true,
  dense_width: 1536, experts: 256, top_k: 8, expert_width: 1536, score: sigmoid, mtp_layers: 3}

mistral-large-3: {layers: 61, hidden: 7168, vocab: 131072, heads: 128, head_dim: 192, v_head_dim: 128, kv_lora_rank: 512,
  q_lora_rank: 1536, rope_dim: 64, dense_width: 16384, dense_layers: 3, experts: 128, top_k: 4, expert_width: 4096,
  shared_experts: 1}
mixtral-8x7b: {layers: 32, hidden: 4096, vocab: 32000, heads: 32, kv_heads: 8, dense_width: 14336,
  experts: 8, top_k: 2, expert_width: 14336}
mixtral-8x22b: {base: mixtral-8x7b, layers: 56, hidden: 6144, heads: 48, dense_width: 16384, expert_width: 16384}

nemotron-3-nano-4b: {layers: 42, hidden: 3136, vocab: 131072, heads: 40, kv_heads: 8, head_dim: 128, gated: false,
  dense_width: 12544, parts: {mamba: {kind: mamba2, heads: 96, head_dim: 80, groups: 8, chunk_size: 256}},
  pattern: [mamba, mlp, mamba, mlp, mamba, mlp, mamba*2, mlp, mamba, mlp, mamba, attention, mlp, mamba, mlp, mamba,
    attention, mlp, mamba, mlp, mamba, mlp, mamba, attention, mlp, mamba, mlp, mamba, mlp, mamba*2, attention, mlp,
    mamba*2]}
nemotron-3-nano: {layers: 52, hidden: 2688, vocab: 131072, heads: 32, kv_heads: 2, head_dim: 128, gated: false,
  dense_width: 1856, experts: 128, top_k: 6, expert_width: 1856, shared_experts: 1, shared_width: 3712, score: sigmoid,
  tied_mtp: true, mtp_pattern: attention+moe, parts: {mamba: {kind: mamba2, heads: 64, groups: 8}},
  pattern: [mamba, moe, mamba, moe, mamba, attention, moe, mamba, moe, mamba, moe, mamba, attention, moe, mamba, moe,
    mamba, moe, mamba, attention, moe, mamba, moe, mamba, moe, mamba, attention, moe, mamba, moe, mamba, moe, mamba,
    attention, moe, mamba, moe, mamba, moe, mamba, moe, mamba, attention, moe, mamba, moe, mamba, moe]}
nemotron-3.5-lightning: {base: nemotron-3-nano, mtp_layers: 1}
nemotron-3-super: {base: nemotron-3.5-lightning, layers: 88, hidden: 4096, dense_width: 2688, experts: 512, top_k: 22,
  expert_width: 2688, latent_width: 1024, shared_width: 5376, parts: {mamba: {heads: 128}},
  pattern: [mamba, moe, mamba, moe, mamba, moe, mamba, attention, moe, mamba, moe, mamba, moe, mamba, moe, mamba,
    attention, moe, mamba, moe, mamba, moe, mamba, moe, mamba, attention, moe, mamba, moe, mamba, moe, mamba, moe,
    mamba, moe, mamba, attention, moe, mamba, moe, mamba, moe, mamba, moe, mamba, moe, mamba, attention, moe, mamba,
    moe, mamba, moe, mamba, moe, mamba, moe, mamba, attention, moe, mamba, moe, mamba, moe, mamba, moe, mamba, moe,
    mamba, attention, moe, mamba, moe, mamba, moe, mamba, moe, mamba, attention, moe, mamba, moe]}
nemotron-3-ultra: {base: nemotron-3-super, layers: 108, hidden: 8192, heads: 64, dense_width: 5120, expert_width: 5120,
  latent_width: 2048, shared_width: 10240, parts: {mamba: {heads: 256}},
  pattern: [mamba, moe, mamba, moe, mamba, moe, mamba, attention, moe, mamba, moe, mamba, moe, mamba, attention, moe,
    mamba, moe, mamba, moe, mamba, moe, mamba, attention, moe, mamba, moe, mamba, moe, mamba, moe, mamba, attention,
    moe, mamba, moe, mamba, moe, mamba, attention, moe, mamba, moe, mamba, moe, mamba, moe, mamba, attention, moe,
    mamba, moe, mamba, moe, mamba, moe, mamba, attention, moe, mamba, moe, mamba, moe, mamba, attention, moe, mamba,
    moe, mamba, moe, mamba, moe, mamba, attention, moe, mamba, moe, mamba, moe, mamba, moe, mamba, attention, moe,
    mamba, moe, mamba, moe, mamba, attention, moe, mamba, moe, mamba, moe, mamba, moe, mamba, attention, moe, mamba,
    moe]}

olmoe-1b-7b: {layers: 16, hidden: 2048, vocab: 50304, heads: 16, qk_norm: true, dense_width: 1024,
  experts: 64, top_k: 8, expert_width: 1024}

qwen1.5-moe-a2.7b: {layers: 24, hidden: 2048, vocab: 151936, heads: 16, dense_width: 5632,
  experts: 60, top_k: 4, expert_width: 1408, shared_experts: 1, shared_width: 5632}
qwen2-57b-a14b: {layers: 28, hidden: 3584, vocab: 151936, heads: 28, kv_heads: 4, dense_width: 18944,
  experts: 64, top_k: 8, expert_width: 2560, shared_experts: 1, shared_width: 20480}
qwen2.5-7b: {layers: 28, hidden: 3584, vocab: 152064, heads: 28, kv_heads: 4, dense_width: 18944}
qwen2.5-14b: {base: qwen2.5-7b, layers: 48, hidden: 5120, heads: 40, kv_heads: 8, dense_width: 13824}
qwen2.5-32b: {base: qwen2.5-14b, layers: 64, dense_width: 27648}
qwen3-4b: {base: qwen3-8b, hidden: 2560, tied_embeddings: true, head_dim: 128, dense_width: 9728}
qwen3-8b: {layers: 36, hidden: 4096, vocab: 151936, heads: 32, kv_heads: 8, qk_norm: true, dense_width: 12288}
qwen3-14b: {base: qwen3-8b, layers: 40, hidden: 5120, heads: 40, dense_width: 17408}
qwen3-32b: {base: qwen3-8b, layers: 64, hidden: 5120, heads: 64, head_dim: 128, dense_width: 25600}
qwen3-30b-a3b: {layers: 48, hidden: 2048, vocab: 151936, heads: 32, kv_heads: 4, head_dim: 128, qk_norm: true,
  dense_width: 6144, experts: 128, top_k: 8, expert_width: 768}
qwen3-235b-a22b: {base: qwen3-30b-a3b, layers: 94, hidden: 4096, heads: 64, dense_width: 12288, expert_width: 1536}
qwen3-next-80b-a3b: {layers: 48, hidden: 2048, vocab: 151936, heads: 16, kv_heads: 2, head_dim: 256, qk_norm: true,
  output_gate: true, dense_width: 5120, experts: 512, top_k: 10, expert_width: 512, shared_experts: 1, shared_width: 512,
  pattern: [gdn+moe*3, attention+moe], parts: {gdn: {kind: gdn, heads: 32, key_heads: 16, v_head_dim: 128}}}
qwen3.5-35b-a3b: {base: qwen3-next-80b-a3b, layers: 40, vocab: 248320, mtp_layers: 1, dense_width: 0, experts: 256, top_k: 8}
qwen3.5-122b-a10b: {base: qwen3.5-35b-a3b, layers: 48, hidden: 3072, heads: 32, expert_width: 1024, shared_width: 1024,
  parts: {gdn: {heads: 64}}}
qwen3.5-397b-a17b: {base: qwen3.5-122b-a10b, layers: 60, hidden: 4096, experts: 512, top_k: 10}
qwen3-coder-480b: {base: qwen3-30b-a3b, layers: 62, hidden: 6144, heads: 96, kv_heads: 8, dense_width: 8192, experts: 160,
  expert_width: 2560}

# Decoders in the style of two encoder-decoder papers, not copies of their models: plain MLPs, MoE in every other layer.
gshard: {layers: 36, hidden: 1024, vocab: 64000, heads: 16, head_dim: 128, gated: false, dense_width: 8192,
  dense_layers: 1, moe_every: 2, experts: 128, top_k: 2, expert_width: 8192}
switch: {layers: 24, hidden: 1024, vocab: 32128, heads: 16, gated: false, dense_width: 4096,
  dense_layers: 1, moe_every: 2, experts: 128, top_k: 1, expert_width: 4096}
