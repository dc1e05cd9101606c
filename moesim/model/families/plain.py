"""The families that the common keys describe, one line each."""

from moesim.model.families.family import Family, Fields, Keys


def _gpt2(keys: Keys, common: Fields) -> Fields:
    return {"dense_width": common.get("dense_width", 4 * common["hidden"])}


FAMILIES = {
    **dict.fromkeys(("llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "dbrx", "phi3"), Family()),
    **dict.fromkeys(("deepseek", "deepseek_v2", "phimoe", "granite", "granitemoe", "granitemoeshared"), Family()),
    **dict.fromkeys(("qwen3", "qwen3_moe", "olmoe", "olmo2"), Family({"qk_norm": True})),
    **dict.fromkeys(("deepseek_v3", "kimi_k2", "glm4_moe"), Family({"score": "sigmoid"})),
    **dict.fromkeys(("gemma", "minicpm"), Family({"tied_embeddings": True})),
    "gpt_oss": Family({"expert_bias": True, "sinks": True}),
    "llama4": Family({"shared_experts": 1, "score": "sigmoid"}),
    "gpt2": Family({"gated": False, "tied_embeddings": True}, read=_gpt2),
    "gpt_neox": Family({"gated": False}),
}
