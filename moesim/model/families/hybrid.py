"""The families that replace most of their attention with linear attention, Mamba or short convolutions."""

from collections.abc import Iterable, Sequence

from moesim.model.families.family import Family, Fields, Keys, UnsupportedMechanism
from moesim.model.families.keys import default_keys
from moesim.model.layers.latent_attention import LatentAttention
from moesim.model.pattern import MAX_LAYERS, compact

_ATTENTION_TYPES = ("attention", "full_attention", "sliding_attention")
_RECURRENT_TYPES = ("linear_attention", "mamba", "conv")
_NEMOTRON_LETTERS = {"M": "mamba", "*": "attention", "E": "moe", "-": "mlp"}
_NO_ROPE = "attention is priced with a rotary embedding, which this model does not have"


def _assuming(common: Fields, *notes: str) -> Fields:
    return {"assumptions": (*common.get("assumptions", ()), *notes)}


def _layers(names: Sequence[str], name: str, part: Fields) -> Fields:
    """Layers of these parts, of which `name` is the recurrent one."""
    used = {each for layer in names for each in layer.split("+")}
    fields: Fields = {"pattern": compact(names), "parts": {name: part} if name in used else None}
    if "attention" not in used:
        fields |= dict.fromkeys({*LatentAttention.model_fields, "window_pattern"} - {"hidden"})
    return fields


def _hybrid(keys: Keys, common: Fields, part: Fields, attends: Iterable[int]) -> Fields:
    """Each layer has a mixer and an MLP. `attends` are the layers with attention, unless the config lists its types."""
    name, layers = part["kind"], range(common["layers"])
    if types := keys.get("layer_types") or keys.get("layers_block_type"):
        for kind in sorted(set(types).difference(_ATTENTION_TYPES, _RECURRENT_TYPES)):
            raise UnsupportedMechanism(f"{kind.replace('_', ' ')} (layer_types)")
        attends = [at for at in layers if types[at] in _ATTENTION_TYPES]
    attends = set(attends)
    mlp = "moe" if common.get("experts") else "mlp"
    fields = _layers([f"{'attention' if at in attends else name}+{mlp}" for at in layers], name, part)
    if attends and layers[-1] not in attends:
        fields["mtp_pattern"] = f"attention+{mlp}"
    return fields


def _every(period: int, common: Fields) -> range:
    """The last layer of each period."""
    return range(period - 1, common["layers"], period)


def gdn_part(keys: Keys) -> Fields:
    return {
        "kind": "gdn",
        "heads": keys["linear_num_value_heads"],
        "key_heads": keys["linear_num_key_heads"],
        "head_dim": keys["linear_key_head_dim"],
        "v_head_dim": keys["linear_value_head_dim"],
        "conv_size": keys.get("linear_conv_kernel_dim", 4),
    }


def _gdn(keys: Keys, common: Fields) -> Fields:
    return _hybrid(keys, common, gdn_part(keys), _every(keys.get("full_attention_interval", 4), common))


def _qwen3_next(keys: Keys, common: Fields) -> Fields:
    mtp_layers = keys.get("mtp_num_hidden_layers", common.get("mtp_layers"))
    return {"output_gate": keys.get("attn_output_gate", True), "mtp_layers": mtp_layers} | _gdn(keys, common)


def _kimi_router(keys: Keys, common: Fields) -> Fields:
    if not common.get("experts"):
        return {}
    return {
        "top_k": keys.get("num_experts_per_token", common.get("top_k")),
        "groups": keys.get("num_expert_group", keys.get("n_group", 1)),
        "top_groups": keys.get("topk_group", 1),
        "score": keys.get("moe_router_activation_func", common.get("score", "sigmoid")),
        "latent_width": keys.get("routed_expert_hidden_size"),
    }


def _kimi_linear(keys: Keys, common: Fields) -> Fields:
    """Moonshot's own configs nest the linear layers' keys, and count layers from 1."""
    linear = keys.get("linear_attn_config", {})
    head_dim = linear.get("head_dim") or keys["linear_head_dim"]
    part = {
        "kind": "kda",
        "heads": linear.get("num_heads") or keys["linear_num_heads"],
        "head_dim": head_dim,
        "conv_size": linear.get("short_conv_kernel_size") or keys.get("linear_conv_kernel_dim", 4),
        "decay_rank": head_dim,
        "gate_rank": 0 if linear.get("use_full_rank_gate") else head_dim,
    }
    attends = [] if "layer_types" in keys else [at - 1 for at in linear["full_attn_layers"]]
    fields = {"output_gate": keys.get("mla_use_output_gate")} | _kimi_router(keys, common)
    notes = [_NO_ROPE]
    if block := keys.get("attn_res_block_size"):
        notes.append(
            f"attention residuals, over blocks of {block} layers, are priced as plain residual adds: their traffic, "
            "and the earlier blocks' outputs that a pipeline would send along, are left out"
        )
    return fields | _assuming(common, *notes) | _hybrid(keys, common, part, attends)


def _ling(keys: Keys, common: Fields) -> Fields:
    """Ling 3 has KDA, with its convolution. Ling 2.5 has the same model_type and lightning attention."""
    part = {"heads": common["heads"], "head_dim": keys.get("linear_head_dim") or keys.get("head_dim", 128)}
    if "short_conv_kernel_size" in keys:
        rank = 0 if keys.get("no_kda_lora", not keys.get("use_kda_lora")) else part["head_dim"]
        part |= {"kind": "kda", "conv_size": keys["short_conv_kernel_size"], "decay_rank": rank, "gate_rank": rank}
    else:
        part |= {"kind": "lightning", "qk_norm": bool(keys.get("use_qk_norm"))}
    fields = {"qk_norm": None} | _kimi_router(keys, common)
    if keys.get("gated_attention_proj_granularity_type") == "element_wise":
        fields["output_gate"] = True
    elif part["kind"] == "kda":
        fields["head_gate"] = True
    return fields | _hybrid(keys, common, part, _every(keys["layer_group_size"], common))


def _minimax(keys: Keys, common: Fields) -> Fields:
    head_dim = common.get("head_dim") or common["hidden"] // common["heads"]
    types = keys.get("attn_type_list") or [(at + 1) % 2 for at in range(common["layers"])]
    part = {"kind": "lightning", "heads": common["heads"], "head_dim": head_dim}
    return _hybrid(keys, common, part, (at for at, softmax in enumerate(types) if softmax))


def _nemotron_parts(keys: Keys, letters_key: str, types_key: str) -> list[str]:
    listed = keys[types_key] if types_key in keys else keys[letters_key]
    if len(listed) > MAX_LAYERS:
        raise ValueError(f"it has over {MAX_LAYERS} layers")
    names = {**_NEMOTRON_LETTERS, "linear_attention": "mamba", "full_attention": "attention"}
    parts = [names.get(each, each) for each in listed]
    for kind in sorted(set(parts).difference(names.values())):
        raise UnsupportedMechanism(f"layers of the type {kind[:60]!r}")
    return parts


def _nemotron_h(keys: Keys, common: Fields) -> Fields:
    """Each layer is one part, and the list of them decides how many there are."""
    names = _nemotron_parts(keys, "hybrid_override_pattern", "layers_block_type")
    part = {
        "kind": "mamba2",
        "heads": keys["mamba_num_heads"],
        "head_dim": keys["mamba_head_dim"],
        "state_dim": keys["ssm_state_size"],
        "groups": keys.get("mamba_n_groups") or keys["n_groups"],
        "chunk_size": keys.get("mamba_chunk_size") or keys.get("chunk_size", 128),
        "conv_size": keys.get("mamba_d_conv") or keys.get("conv_kernel", 4),
    }
    fields = {"layers": len(names)} | _layers(names, "mamba", part) | _assuming(common, _NO_ROPE)
    if "moe" not in names:  # transformers writes sizes of experts into dense models' configs too
        moe = ("experts", "top_k", "expert_width", "shared_experts", "shared_width", "groups", "top_groups", "score")
        return fields | dict.fromkeys((*moe, "latent_width"))
    fields |= {"score": "sigmoid"}
    if "attention" in names:  # every depth of prediction runs the same weights
        mtp = _nemotron_parts(keys, "mtp_hybrid_override_pattern", "mtp_layers_block_type")
        fields |= {"mtp_pattern": "+".join(mtp), "tied_mtp": True}
    return fields


def _bamba(keys: Keys, common: Fields) -> Fields:
    heads = keys["mamba_n_heads"]
    part = {
        "kind": "mamba2",
        "heads": heads,
        "head_dim": int(keys.get("mamba_expand", 2) * common["hidden"]) // heads,
        "state_dim": keys["mamba_d_state"],
        "groups": keys.get("mamba_n_groups", 1),
        "chunk_size": keys.get("mamba_chunk_size", 256),
        "conv_size": keys.get("mamba_d_conv", 4),
    }
    return _hybrid(keys, common, part, keys.get("attn_layer_indices", ()))


def _granite(keys: Keys, common: Fields) -> Fields:
    """Without experts, the shared MLP is the only one."""
    return _bamba(keys, common) | ({} if common.get("experts") else {"dense_width": keys["shared_intermediate_size"]})


def _jamba(keys: Keys, common: Fields) -> Fields:
    rank = keys.get("mamba_dt_rank", "auto")
    part = {
        "kind": "mamba1",
        "width": keys.get("mamba_expand", 2) * common["hidden"],
        "state_dim": keys.get("mamba_d_state", 16),
        "time_step_rank": -(-common["hidden"] // 16) if rank == "auto" else rank,
        "conv_size": keys.get("mamba_d_conv", 4),
    }
    fields = _hybrid(keys, common, part, range(keys["attn_layer_offset"], common["layers"], keys["attn_layer_period"]))
    if common.get("experts"):
        fields |= {"dense_layers": keys["expert_layer_offset"], "moe_every": keys["expert_layer_period"]}
    return fields | _assuming(common, _NO_ROPE)


def _short_convs(keys: Keys, common: Fields) -> Fields:
    part = {"kind": "short_conv", "conv_size": keys.get("conv_l_cache", 3)}
    fields = _hybrid(keys, common, part, keys.get("full_attn_idxs", _every(4, common)))
    notes = (
        [] if keys.keys() & {"layer_types", "full_attn_idxs"} else ["with no layer_types, every fourth layer attends"]
    )
    if keys.get("use_sandwich_norm"):
        notes.append("the norms after the mixers and MLPs are left out")
    return {"head_gate": keys.get("use_attention_gate")} | fields | _assuming(common, *notes)


def _lfm2(keys: Keys, common: Fields) -> Fields:
    width = keys.get("block_ff_dim") or common["dense_width"]
    if keys.get("block_auto_adjust_ff_dim", True):
        multiple = keys.get("block_multiple_of", 256)
        width = -(-int(keys.get("block_ffn_dim_multiplier", 1) * (2 * width // 3)) // multiple) * multiple
    return _short_convs(keys, common) | {"dense_width": width}


_LIQUID = {"qk_norm": True, "tied_embeddings": True}
FAMILIES = {
    **dict.fromkeys(
        ("qwen3_next", "qwen3_5", "qwen3_5_moe"), Family({"qk_norm": True}, {"head_dim": 256}, _qwen3_next)
    ),
    "lara_mini": Family({"qk_norm": True, "tied_embeddings": True}, read=_gdn),
    "olmo_hybrid": Family({"qk_norm": True}, read=_gdn),
    "kimi_linear": Family(read=_kimi_linear),
    "bailing_hybrid": Family(read=_ling),
    **dict.fromkeys(("minimax", "minimax_text_01", "minimax_m1"), Family({}, default_keys(kv_heads=8), _minimax)),
    "nemotron_h": Family(
        {"gated": False}, {"num_hidden_layers": 1, "mtp_hybrid_override_pattern": "*E", "head_dim": 128}, _nemotron_h
    ),
    "bamba": Family(read=_bamba),
    "granitemoehybrid": Family(read=_granite),
    "jamba": Family({}, default_keys(kv_heads=8), _jamba),
    "lfm2": Family(_LIQUID, read=_lfm2),
    "lfm2_moe": Family(_LIQUID | {"score": "sigmoid"}, default_keys(kv_heads=8, dense_layers=2), _short_convs),
    "lfm3": Family(_LIQUID, read=_short_convs),
}
