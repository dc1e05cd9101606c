"""Reads a Hugging Face config.json as data. Nothing in it is executed."""

import re
from collections.abc import Mapping
from typing import Any

from moesim.base.errors import InputError
from moesim.base.schema import parse, tidy_keys
from moesim.model.architecture import MAX_LAYERS, Model

# Our field, and what publishers call it.
_KEYS = {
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
_MOE_KEYS = {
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
_PATTERN_KEYS = (
    *("moe_layer_freq", "decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval", "moe_layers"),
    *("layer_types", "mlp_layer_types", "sliding_window", "use_sliding_window", "max_window_layers"),
    *("sliding_window_pattern", "attention_chunk_size", "no_rope_layers", "qk_nope_head_dim", "topk_method"),
)

# What each family's code does without saying so in its config.
_FAMILIES: dict[str, dict[str, Any]] = {
    **{name: {} for name in ("llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "dbrx", "phi3")},
    "gpt_oss": {"expert_bias": True},
    **{name: {} for name in ("deepseek", "deepseek_v2", "phimoe", "granite", "granitemoe", "granitemoeshared")},
    **{name: {"qk_norm": True} for name in ("qwen3", "qwen3_moe", "olmoe", "olmo2")},
    **{name: {"score": "sigmoid"} for name in ("deepseek_v3", "kimi_k2", "glm4_moe")},
    **{name: {"tied_embeddings": True} for name in ("gemma", "minicpm")},
    "llama4_text": {"shared_experts": 1, "score": "sigmoid"},
    "gpt2": {"gated": False, "tied_embeddings": True},
    "gpt_neox": {"gated": False},
}

_OWN_EXPERT_WIDTH = ("deepseek", "deepseek_v2", "deepseek_v3", "kimi_k2", "glm4_moe", "qwen2_moe", "qwen3_moe")
_MOE_FAMILIES = ("mixtral", "dbrx", "gpt_oss", "olmoe", "phimoe", "granitemoe", "granitemoeshared", "llama4_text")

# Keys that betray a mechanism with no cost model here.
_REFUSED = {
    r"^linear_(attn|conv|key|value|num)|full_attention_interval|attn_type_list": "linear attention",
    r"mamba|^ssm_|^state_size|hybrid_override_pattern": "state-space (Mamba) layers",
    r"^index_(topk|n_heads|head_dim)": "sparse attention with an indexer",
    r"is_encoder_decoder|num_decoder_layers|cross_attention": "an encoder or cross-attention",
    r"^conv_(l_cache|kernel)": "convolution layers",
    r"zero_expert": "zero-computation experts",
    r"moe_latent_size": "latent experts",
    r"num_kv_shared_layers|use_cla$": "keys shared between layers",
    r"parallel_attn_mlp_res": "a dense MLP in parallel with the experts",
}
_STRUCTURAL = re.compile(r"expert|moe|attn|attention|layer|head|_dim$|_size$|rank|window|ffn|mlp|conv|kv")
_HARMLESS = re.compile(
    r"dropout|pdrop|bias|eps|coef|loss|rope|rotary|multiplier|scal|jitter|clip|act_fn|implementation|normaliz"
    r"|^ep_size$|_config$|softcap|temperature"
)


def model_from_config(config: Mapping[str, Any], name: str) -> Model:
    flat = _flatten(config, name)
    family = str(flat.get("model_type", "")).strip().lower()
    _refuse_unmodelled(flat, family, name)
    fields: dict[str, Any] = {"name": name, **_FAMILIES.get(family, {}), **_pick(flat, _KEYS)}
    for field in ("layers", "hidden", "heads", "vocab"):
        if field not in fields:
            raise InputError(f"{name} has no {_KEYS[field][0]}. Give a decoder's whole config.json.")
    _require_expert_sizes(flat, family, name)
    try:
        if not 0 < int(fields["layers"]) <= MAX_LAYERS:
            raise ValueError(f"it has {fields['layers']} layers, outside 1 to {MAX_LAYERS}")
        fields |= _attention(flat, family, fields)
        if int(fields.pop("experts", 0)) > 1:
            fields |= _experts(flat, fields)
        elif family == "gpt2":
            fields.setdefault("dense_width", 4 * fields["hidden"])
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise InputError(f"{name} holds a size that cannot be used ({error}). Compare it with the original.") from None
    if family not in _FAMILIES:
        fields |= _guesses(flat, family)
    return parse(Model, fields, name)


def _flatten(config: Mapping[str, Any], name: str) -> dict[str, Any]:
    flat = tidy_keys(config)
    for section in ("text_config", "attn_config", "ffn_config"):
        if not isinstance(inner := flat.get(section) or {}, Mapping):
            raise InputError(f"{name}: {section} should hold keys. Compare it with the original.")
        flat |= {key: value for key, value in tidy_keys(inner).items() if key != "model_type" or "text" in section}
    return {key: _whole(value) for key, value in flat.items() if value is not None}


def _whole(value: Any) -> Any:
    """A size that an editor or a converter has turned into "64" or 64.0."""
    return int(float(value)) if re.fullmatch(r"\s*[0-9]{1,12}(\.0*)?\s*", str(value)) else value


def _pick(flat: Mapping[str, Any], keys: Mapping[str, tuple[str, ...]]) -> dict[str, Any]:
    return {field: flat[key] for field, names in keys.items() for key in reversed(names) if key in flat}


def _refuse_unmodelled(flat: Mapping[str, Any], family: str, name: str) -> None:
    found = [(what, key) for pattern, what in _REFUSED.items() for key in flat if flat[key] and re.search(pattern, key)]
    if isinstance(kinds := flat.get("layer_types"), list):
        plain = {"full_attention", "sliding_attention", "chunked_attention", "attention"}
        found += [(kind.replace("_", " "), "layer_types") for kind in sorted(set(map(str, kinds)) - plain)]
    if re.search(r"bert|^vit|^clip", family):
        found.append(("an encoder", "model_type"))
    if family not in _FAMILIES:
        known = {*_PATTERN_KEYS, *(key for names in (_KEYS | _MOE_KEYS).values() for key in names)}
        strange = [k for k in flat if flat[k] and k not in known and _STRUCTURAL.search(k) and not _HARMLESS.search(k)]
        found += [("a structure that is not recognised", ", ".join(strange))] if strange else []
    if found:
        raise InputError(
            f"{name} ({family or 'no model_type'}) uses {found[0][0]} ({found[0][1]}), which moesim cannot cost. "
            "To approximate it knowingly, give its sizes in the scenario: `model: {base: ..., layers: ...}`."
        )


def _require_expert_sizes(flat: Mapping[str, Any], family: str, name: str) -> None:
    """A missing or mistyped key must not turn an MoE into a dense model, or give its experts the dense MLP's width."""
    found = _pick(flat, _MOE_KEYS | {"experts": _KEYS["experts"]})
    own_width = family in _OWN_EXPERT_WIDTH
    if not (own_width or family in _MOE_FAMILIES or found.get("top_k", 1) not in (0, 1)):
        return
    if not isinstance(found.get("experts"), int) or found["experts"] < 1:
        raise InputError(f"{name} is an MoE, but gives no number of experts. Add one of {', '.join(_KEYS['experts'])}.")
    if own_width and not flat.keys() & {"moe_intermediate_size", "moe_inter_dim"}:
        raise InputError(f"{name} has no moe_intermediate_size, the width of its experts. Add it.")


def _attention(flat: Mapping[str, Any], family: str, fields: Mapping[str, Any]) -> dict[str, Any]:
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


def _experts(flat: Mapping[str, Any], fields: Mapping[str, Any]) -> dict[str, Any]:
    moe = _pick(flat, _MOE_KEYS | {"experts": _KEYS["experts"]})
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


def _guesses(flat: Mapping[str, Any], family: str) -> dict[str, Any]:
    activation = str(flat.get("hidden_act") or flat.get("hidden_activation") or flat.get("activation_function", "silu"))
    gated = bool(re.search("silu|swi|glu", activation)) or "hidden_activation" in flat
    return {
        "gated": gated,
        "assumptions": (
            f"model_type {family or '(none)'} is not known: read as a pre-norm causal decoder from its keys",
            f"MLPs are {'gated' if gated else 'plain'}, going by the activation {activation}",
            f"embeddings are {'tied' if flat.get('tie_word_embeddings') else 'not tied'}",
        ),
    }
