"""The families that the common keys describe, one line each."""

from moesim.model.families.family import Family
from moesim.model.families.keys import default_keys as omitted

SIGMOID, QK_NORM, TIED = {"score": "sigmoid"}, {"qk_norm": True}, {"tied_embeddings": True}
MLA = {"kv_lora_rank": 512, "q_lora_rank": 1536, "rope_dim": 64, "v_head_dim": 128}
_NO_WINDOW = {"use_sliding_window": False, "sliding_window": 4096}

_QWEN3_MOE = Family(QK_NORM, omitted(kv_heads=4, dense_width=6144, **_NO_WINDOW))
_DEEPSEEK_V3 = Family(SIGMOID, omitted(**MLA, dense_width=18432, dense_layers=3, shared_experts=1))
_GLM4_MOE = Family(SIGMOID, omitted(kv_heads=8, dense_width=10944, dense_layers=1, shared_experts=1))

FAMILIES = {
    **dict.fromkeys(("llama", "phi3", "dbrx", "deepseek", "granite", "granitemoe", "granitemoeshared"), Family()),
    **dict.fromkeys(("mistral", "mixtral", "phimoe"), Family({}, omitted(kv_heads=8))),
    **dict.fromkeys(("olmoe", "olmo2", "flex_olmo"), Family(QK_NORM)),
    **dict.fromkeys(("gemma", "minicpm"), Family(TIED)),
    **dict.fromkeys(("deepseek_v3", "kimi_k2"), _DEEPSEEK_V3),
    **dict.fromkeys(("glm4_moe", "glm4v_moe"), _GLM4_MOE),
    **dict.fromkeys(("qwen3_moe", "qwen3_omni_moe"), _QWEN3_MOE),
    "afmoe": Family(SIGMOID | QK_NORM | {"output_gate": True}, omitted(
        head_dim=128, dense_layers=1, shared_experts=2, sliding_window=1024, global_attn_every_n_layers=4)),
    "aria": Family({}, omitted(shared_experts=2)),
    "axk1": Family(SIGMOID, omitted(**MLA, dense_layers=1, shared_experts=1)),
    "beam": Family(
        SIGMOID | QK_NORM | {"output_gate": True},
        omitted(kv_heads=8, head_dim=128, dense_layers=3, sliding_window=512),
        windowed=lambda layer, layers: layer % 6 < 5 and layer < layers - 1),
    "cohere2_moe": Family(TIED, omitted(head_dim=128, sliding_window=4096, sliding_window_pattern=4)),
    "deepseek_ocr2": Family({}, omitted(shared_experts=2)),
    "deepseek_v2": Family({}, omitted(**MLA, shared_experts=2)),
    "dots1": Family(SIGMOID | QK_NORM, omitted(kv_heads=32, sliding_window=4096, max_window_layers=62)),
    "ergo": Family(SIGMOID | QK_NORM | {"gated": False}, omitted(
        kv_heads=8, dense_width=32768, dense_layers=1, shared_width=8192, sliding_window=512,
        sliding_window_pattern=4)),
    "ernie4_5_moe": Family(TIED, omitted(kv_heads=4, dense_layers=1, shared_experts=2)),
    "exaone_moe": Family(SIGMOID | QK_NORM, omitted(
        kv_heads=32, dense_layers=1, shared_experts=1, sliding_window=4096, sliding_window_pattern=4)),
    "flint": Family(
        SIGMOID | QK_NORM | {"sinks": True},
        omitted(kv_heads=4, head_dim=128, dense_layer_ids=[0, 1], shared_width=1024, sliding_window=513),
        windowed=lambda layer, layers: 2 <= layer < layers - 1 and layer % 4 != 1),
    "glm4_moe_lite": Family(SIGMOID, omitted(
        **MLA | {"q_lora_rank": 768, "v_head_dim": 256}, qk_nope_head_dim=192, dense_layers=1, shared_experts=1)),
    "gpt_neox": Family({"gated": False}),
    "gpt_oss": Family({"expert_bias": True, "sinks": True}, omitted(
        kv_heads=8, head_dim=64, sliding_window=128, sliding_window_pattern=2)),
    "granitemoe_swa": Family({"sinks": True}, omitted(sliding_window=128), windowed=lambda layer, _: layer % 4 > 0),
    "hunyuan_v1_moe": Family(QK_NORM, omitted(shared_experts=1)),
    "hy_v3": Family(SIGMOID | QK_NORM, omitted(kv_heads=8, head_dim=128, dense_layers=1, shared_experts=1)),
    "kolibri1": Family(SIGMOID | QK_NORM, omitted(
        kv_heads=4, head_dim=128, shared_width=512, sliding_window=513, sliding_window_pattern=5)),
    "llama4": Family(SIGMOID | {"shared_experts": 1}, omitted(
        kv_heads=8, head_dim=128, qk_norm=True, attention_chunk_size=8192)),
    "mellum": Family(QK_NORM, omitted(kv_heads=4, head_dim=128), windowed=lambda layer, layers: False),
    "minicpm5_moe": Family(SIGMOID | {"output_gate": True}, omitted(
        kv_heads=2, head_dim=128, dense_layers=1, shared_experts=1)),
    "minimax_m2": Family(SIGMOID | QK_NORM, omitted(kv_heads=8, head_dim=128)),
    "mistral4": Family({}, omitted(
        **MLA | {"kv_lora_rank": 256, "q_lora_rank": 1024}, qk_nope_head_dim=64, shared_experts=1)),
    "muse_spark": Family(
        SIGMOID | QK_NORM | {"output_gate": True},
        omitted(kv_heads=16, head_dim=64, latent_width=4096, sliding_window=2048),
        windowed=lambda layer, layers: (layers - 1 - layer) % 4 > 0),
    "param2moe": Family(SIGMOID | QK_NORM | TIED, omitted(kv_heads=8, head_dim=64, dense_layers=1, shared_experts=2)),
    "qwen2": Family({}, omitted(**_NO_WINDOW)),
    "qwen2_moe": Family({}, omitted(kv_heads=16, shared_width=5632, **_NO_WINDOW)),
    "qwen3": Family(QK_NORM, omitted(head_dim=128, **_NO_WINDOW)),
    "qwen3_vl_moe": Family(QK_NORM | TIED, omitted(kv_heads=16, **_NO_WINDOW)),
    "sarvam_mla": Family(SIGMOID, omitted(**MLA | {"q_lora_rank": 0}, dense_layers=1, shared_experts=1)),
    "sarvam_moe": Family(SIGMOID | QK_NORM, omitted(kv_heads=4, head_dim=64, dense_layers=1, shared_experts=1)),
    "solar_open": Family(SIGMOID, omitted(kv_heads=8, head_dim=128, shared_experts=1)),
}  # fmt: skip
