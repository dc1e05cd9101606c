"""The keys that most families share, and the fields that they give."""

import re
from collections.abc import Mapping
from typing import Any

from moesim.base.errors import InputError
from moesim.base.schema import tidy_keys
from moesim.model.families.family import Fields, Keys
from moesim.model.pattern import MAX_LAYERS

# Our field, and what publishers call it.
KEYS = {
    "layers": ("num_hidden_layers", "n_layers", "n_layer", "num_layers"),
    "hidden": ("hidden_size", "d_model", "n_embd", "dim"),
    "vocab": ("vocab_size", "padded_vocab_size"),
    "heads": ("num_attention_heads", "n_heads", "n_head"),
    "kv_heads": ("num_key_value_heads", "kv_n_heads", "n_kv_heads", "num_kv_heads"),
    "head_dim": ("head_dim", "kv_channels"),
    "v_head_dim": ("v_head_dim",),
    "kv_lora_rank": ("kv_lora_rank",),
    "q_lora_rank": ("q_lora_rank",),
    "rope_dim": ("qk_rope_head_dim",),
    "qk_norm": ("use_qk_norm", "qk_layernorm"),
    "tied_embeddings": ("tie_word_embeddings",),
    "mtp_layers": ("num_nextn_predict_layers", "num_mtp_layers", "num_mtp_modules"),
    "dense_width": ("intermediate_size_mlp", "intermediate_size", "ffn_hidden_size", "n_inner", "inter_dim"),
    "experts": ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts"),
}
MOE_KEYS = {
    "top_k": ("num_experts_per_tok", "experts_per_token", "moe_top_k", "moe_topk", "moe_k", "n_activated_experts"),
    "expert_width": ("moe_intermediate_size", "moe_inter_dim", "intermediate_size", "ffn_hidden_size"),
    "shared_experts": ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts", "num_shared_expert"),
    "shared_width": (
        "shared_expert_intermediate_size", "shared_intermediate_size", "moe_shared_expert_intermediate_size",
    ),
    "dense_layers": ("first_k_dense_replace", "n_dense_layers", "moe_layer_start_index", "num_dense_layers"),
    "dense_layer_ids": ("mlp_only_layers",),
    "groups": ("n_group", "n_expert_groups"),
    "top_groups": ("topk_group", "n_limited_groups"),
    "score": ("scoring_func", "score_function", "score_func"),
}  # fmt: skip
PATTERN_KEYS = (
    *("moe_layer_freq", "decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval", "moe_layers"),
    *("layer_types", "mlp_layer_types", "sliding_window", "use_sliding_window", "max_window_layers"),
    *("sliding_window_pattern", "attention_chunk_size", "no_rope_layers", "qk_nope_head_dim", "topk_method"),
)


def common_fields(flat: Keys, family: str, fields: Fields) -> Fields:
    if not 0 < int(fields["layers"]) <= MAX_LAYERS:
        raise ValueError(f"it has {fields['layers']} layers, outside 1 to {MAX_LAYERS}")
    fields = fields | _attention(flat, family, fields)
    if int(fields.pop("experts", 0)) > 1:
        fields |= _experts(flat, fields)
    return fields


def flatten(config: Mapping[str, Any], name: str) -> dict[str, Any]:
    flat = tidy_keys(config)
    for section in ("text_config", "attn_config", "ffn_config"):
        if not isinstance(inner := flat.get(section) or {}, Mapping):
            raise InputError(f"{name}: {section} should hold keys. Compare it with the original.")
        flat |= {key: value for key, value in tidy_keys(inner).items() if key != "model_type" or "text" in section}
    return {key: _whole(value) for key, value in flat.items()}


def with_defaults(flat: Keys, defaults: Keys) -> Keys:
    """A key that is null, or given under another name, takes no default."""
    given = {*flat, *(key for names in KEYS.values() if flat.keys() & names for key in names)}
    omitted = {key: value for key, value in defaults.items() if key not in given}
    return {key: value for key, value in {**flat, **omitted}.items() if value is not None}


def _whole(value: Any) -> Any:
    """A size that an editor or a converter has turned into "64" or 64.0."""
    return int(float(value)) if re.fullmatch(r"\s*[0-9]{1,12}(\.0*)?\s*", str(value)) else value


def pick(flat: Keys, keys: Mapping[str, tuple[str, ...]]) -> dict[str, Any]:
    return {field: flat[key] for field, names in keys.items() for key in reversed(names) if key in flat}


def _attention(flat: Keys, family: str, fields: Mapping[str, Any]) -> dict[str, Any]:
    if fields.get("kv_lora_rank"):
        return {"head_dim": int(flat.get("qk_nope_head_dim", 128)) + int(fields.get("rope_dim", 0)), "kv_heads": 0}
    layers = int(fields["layers"])
    chunked = bool(flat.get("attention_chunk_size"))
    window = flat.get("attention_chunk_size") or flat.get("sliding_window")
    if not window or not flat.get("use_sliding_window", not family.startswith("qwen")):
        return {}
    if flat.get("layer_types"):
        windowed = [kind in ("sliding_attention", "chunked_attention") for kind in flat["layer_types"]]
    elif chunked:  # Llama 4: the layers without RoPE, every fourth, see the whole sequence
        windowed = flat.get("no_rope_layers") or [(layer + 1) % 4 for layer in range(layers)]
    elif period := flat.get("sliding_window_pattern", 2 if family == "gpt_oss" else 0):
        windowed = [(layer + 1) % period for layer in range(layers)]
    else:
        windowed = [layer >= flat.get("max_window_layers", 0) for layer in range(layers)]
    pattern = "".join("w" if flag else "f" for flag in windowed)
    period = next(n for n in range(1, len(pattern) + 1) if (pattern[:n] * len(pattern)).startswith(pattern))
    return {"window": window, "window_kind": "chunked" if chunked else "sliding", "window_pattern": pattern[:period]}


def _experts(flat: Keys, fields: Mapping[str, Any]) -> dict[str, Any]:
    moe = pick(flat, MOE_KEYS | {"experts": KEYS["experts"]})
    if moe.get("shared_width"):
        moe.setdefault("shared_experts", 1)
    if flat.get("topk_method") == "greedy" or "top_groups" not in moe:
        moe |= {"groups": 1, "top_groups": 1}
    first, layers = int(moe.get("dense_layers", 0)), range(int(fields["layers"]))
    frequency = flat.get("moe_layer_freq", 1)
    step = flat.get("decoder_sparse_step") or flat.get("interleave_moe_layer_step") or flat.get("moe_layer_interval", 1)
    if "mlp_layer_types" in flat:
        frequency = [kind != "dense" for kind in flat["mlp_layer_types"]]
    elif "moe_layers" in flat:
        frequency, step = [layer in flat["moe_layers"] for layer in layers], 1
    if isinstance(frequency, list):
        moe["dense_layer_ids"] = [layer for layer, sparse in enumerate(frequency) if not sparse]
    elif step > 1:  # these families count layers from 1, DeepSeek from 0
        moe |= {"moe_every": step, "dense_layers": first + (-first - 1) % step}
    else:
        moe |= {"moe_every": frequency, "dense_layers": first + -first % frequency}
    return moe
