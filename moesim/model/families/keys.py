"""The keys that most families share, and the fields that they give."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from moesim.base.errors import InputError
from moesim.base.schema import tidy_keys
from moesim.model.families.family import Family, Fields, Keys
from moesim.model.pattern import MAX_LAYERS, shortest_period

# Our field, and what publishers call it.
KEYS = {
    "layers": ("num_hidden_layers", "n_layers", "n_layer", "num_layers"),
    "hidden": ("hidden_size", "d_model", "n_embd", "dim"),
    "vocab": ("vocab_size", "padded_vocab_size"),
    "heads": ("num_attention_heads", "n_heads", "n_head"),
    "kv_heads": ("num_key_value_heads", "kv_n_heads", "n_kv_heads", "num_kv_heads", "num_attention_groups"),
    "head_dim": ("head_dim", "kv_channels"),
    "v_head_dim": ("v_head_dim",),
    "kv_lora_rank": ("kv_lora_rank",),
    "q_lora_rank": ("q_lora_rank",),
    "rope_dim": ("qk_rope_head_dim",),
    "qk_norm": ("use_qk_norm", "qk_layernorm", "qk_norm"),
    "tied_embeddings": ("tie_word_embeddings", "tied_embeddings"),
    "mtp_layers": ("num_nextn_predict_layers", "num_mtp_layers", "num_mtp_modules"),
    "dense_width": (
        "intermediate_size_mlp", "prefix_dense_intermediate_size", "first_dense_intermediate_size",
        "mlp_only_intermediate_size", "intermediate_size", "ffn_hidden_size", "n_inner", "inter_dim", "hidden_dim",
    ),
    "experts": ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts"),
}  # fmt: skip
OWN_WIDTH_KEYS = ("moe_intermediate_size", "moe_inter_dim", "expert_ffn_hidden_size", "expert_hidden_dim")
MOE_KEYS = {
    "top_k": (
        "num_experts_per_tok", "experts_per_token", "moe_top_k", "moe_topk", "moe_k", "n_activated_experts",
        "top_k_experts", "num_experts_per_token",
    ),
    "expert_width": (*OWN_WIDTH_KEYS, "intermediate_size", "ffn_hidden_size"),
    "latent_width": ("moe_latent_size", "moe_hidden_size"),
    "shared_experts": ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts", "num_shared_expert"),
    "shared_width": (
        "shared_expert_intermediate_size", "shared_intermediate_size", "moe_shared_expert_intermediate_size",
        "share_expert_dim", "share_expert_dims",
    ),
    "dense_layers": (
        "first_k_dense_replace", "n_dense_layers", "moe_layer_start_index", "num_dense_layers", "num_dense_blocks",
    ),
    "dense_layer_ids": ("mlp_only_layers",),
    "groups": ("n_group", "n_expert_groups", "num_expert_groups"),
    "top_groups": ("topk_group", "n_limited_groups", "num_limited_groups", "num_expert_groups_per_tok"),
    "score": ("scoring_func", "score_function", "score_func", "expert_selection_fn", "moe_router_activation"),
}  # fmt: skip
WINDOW_PERIOD_KEYS = ("global_attn_every_n_layers", "global_attention_every_n_layers", "sliding_window_pattern")
PATTERN_KEYS = (
    *("moe_layer_freq", "decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval", "moe_layers"),
    *("moe_layers_enum", "moe_layer_end_index", "route_every_n", "mlp_layer_types", "topk_method", "use_mtp"),
    *("layer_types", "sliding_window", "use_sliding_window", "max_window_layers", *WINDOW_PERIOD_KEYS),
    *("attention_chunk_size", "no_rope_layers", "qk_nope_head_dim", "qk_head_dim"),
)
_ALL_KEYS = KEYS | MOE_KEYS
_DECODERS = ("thinker_config", "llm_config", "language_config", "text_config")
_SECTIONS = ("attn_config", "ffn_config", "moe")


def flatten(config: Mapping[str, Any], name: str) -> dict[str, Any]:
    flat = tidy_keys(config)
    for section in (*_DECODERS, *_SECTIONS):
        inner = flat.pop(section, None) or {}
        if isinstance(inner, Mapping):
            flat |= {
                key: value
                for key, value in tidy_keys(inner).items()
                if key != "model_type" or (value and section in _DECODERS)
            }
        elif section != "moe":  # which is a switch in some configs
            raise InputError(f"{name}: {section} should hold keys. Compare it with the original.")
    return {key: _typed(value) for key, value in flat.items()}


def _typed(value: Any) -> Any:
    """What an editor or a converter has turned into "64", 64.0 or "false"."""
    if isinstance(value, list):
        return [_typed(each) for each in value]
    text = str(value).strip().lower()
    if re.fullmatch(r"[0-9]{1,12}(\.0*)?", text):
        return int(float(text))
    return {"true": True, "false": False}.get(text, value)


def default_keys(**sizes: Any) -> Keys:
    """A family's defaults, each by the name of its field, or of its key where it gives none directly."""
    names = {field: keys[0] for field, keys in _ALL_KEYS.items()} | {"dense_width": "intermediate_size"}
    return {names.get(field, field): value for field, value in sizes.items()}


def with_defaults(flat: Keys, defaults: Keys) -> Keys:
    """A key that is null, or that is given under another name, takes no default."""
    given = set(flat)
    if "kv_lora_rank" in flat:  # a trimmed config has lost the null of a direct query projection
        given.add("q_lora_rank")
    for field, names in _ALL_KEYS.items():
        if field != "expert_width" and any(flat.get(key) is not None for key in names):  # it shares the dense width's
            given.update(names)
    omitted = {key: value for key, value in defaults.items() if key not in given}
    return {key: value for key, value in {**flat, **omitted}.items() if value is not None}


def pick(flat: Keys, keys: Mapping[str, tuple[str, ...]]) -> Fields:
    found = {field: flat[key] for field, names in keys.items() for key in reversed(names) if key in flat}
    return {field: value if field == "dense_layer_ids" else _one(value) for field, value in found.items()}


def _one(value: Any) -> Any:
    """Some configs repeat a size for every layer."""
    return value[0] if isinstance(value, list) and value and value.count(value[0]) == len(value) else value


def common_fields(flat: Keys, family: Family, name: str) -> Fields:
    fields = {"name": name, **family.fields, **pick(flat, KEYS)}
    for field in ("layers", "hidden", "heads", "vocab"):
        if field not in fields:
            raise InputError(f"{name} has no {KEYS[field][0]}. Give a decoder's whole config.json.")
    if not 0 < (layers := int(fields["layers"])) <= MAX_LAYERS:
        raise ValueError(f"it has {layers} layers, outside 1 to {MAX_LAYERS}")
    if fields.get("kv_lora_rank"):
        fields |= {"head_dim": int(flat.get("qk_nope_head_dim", 128)) + int(fields.get("rope_dim", 0)), "kv_heads": 0}
    else:
        fields |= _window(flat, family, layers)
    if flat.get("use_mtp") is False:
        fields["mtp_layers"] = 0
    if fields.pop("experts", 0) not in (0, 1):
        return fields | _experts(flat, layers)
    return {field: value for field, value in fields.items() if field not in (*MOE_KEYS, "expert_bias")}


def window_fields(window: int, windowed: Iterable[Any], kind: str = "sliding") -> Fields:
    """From whether each layer has the window."""
    pattern = "".join("w" if flag else "f" for flag in windowed)
    if "w" not in pattern:
        return dict.fromkeys(("window", "window_kind", "window_pattern"))
    return {"window": window, "window_kind": kind, "window_pattern": shortest_period(pattern)}


def _window(flat: Keys, family: Family, layers: int) -> Fields:
    chunked = bool(flat.get("attention_chunk_size"))
    window = flat.get("attention_chunk_size") or flat.get("sliding_window")
    if not window or not flat.get("use_sliding_window", True):
        return {}
    windowed: Iterable[Any]
    if flat.get("layer_types"):
        windowed = [kind in ("sliding_attention", "chunked_attention") for kind in flat["layer_types"][:layers]]
    elif family.windowed:
        windowed = [family.windowed(layer, layers) for layer in range(layers)]
    elif chunked:  # Llama 4: the layers without RoPE, every fourth, see the whole sequence
        windowed = flat.get("no_rope_layers") or [(layer + 1) % 4 for layer in range(layers)]
    elif period := pick(flat, {"period": WINDOW_PERIOD_KEYS}).get("period"):
        period = len(period) if isinstance(period, str) else period  # EXAONE writes LLLG
        windowed = [(layer + 1) % period for layer in range(layers)]
    else:
        windowed = [layer >= flat.get("max_window_layers", 0) for layer in range(layers)]
    fields = window_fields(window, windowed, "chunked" if chunked else "sliding")
    return {field: value for field, value in fields.items() if value}


def _experts(flat: Keys, layers: int) -> Fields:
    moe = pick(flat, MOE_KEYS | {"experts": KEYS["experts"]})
    if moe.get("shared_width"):
        moe.setdefault("shared_experts", 1)
    if flat.get("topk_method") == "greedy" or not moe.get("top_groups") or not moe.get("groups"):
        moe |= {"groups": 1, "top_groups": 1}
    first, frequency = int(moe.get("dense_layers", 0)), flat.get("moe_layer_freq", 1)
    step = flat.get("decoder_sparse_step") or flat.get("interleave_moe_layer_step") or flat.get("moe_layer_interval", 1)
    if "mlp_layer_types" in flat:
        frequency = [kind != "dense" for kind in flat["mlp_layer_types"]]
    elif (listed := flat.get("moe_layers", flat.get("moe_layers_enum"))) is not None:
        numbers = set(re.findall(r"\d+", str(listed)))
        frequency = [str(layer) in numbers for layer in range(layers)]
    if isinstance(frequency, list):
        dense = [layer for layer, sparse in enumerate(frequency[:layers]) if not sparse]
        first = sum(at == layer for at, layer in enumerate(dense))
        moe |= {"dense_layers": first, "dense_layer_ids": dense[first:]}
    elif step > 1:  # these families count layers from 1, DeepSeek from 0
        moe |= {"moe_every": step, "dense_layers": first + (-first - 1) % step}
    else:
        frequency = flat.get("route_every_n", frequency)
        moe |= {"moe_every": frequency, "dense_layers": first + -first % frequency}
    if 0 <= (last := flat.get("moe_layer_end_index", -1)) < layers - 1:
        moe["dense_layer_ids"] = [*moe.get("dense_layer_ids", ()), *range(last + 1, layers)]
    return moe
