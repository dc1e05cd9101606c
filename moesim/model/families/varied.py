"""Families of softmax attention whose layers differ in their sizes, or hold more than attention and one MLP."""

from collections import Counter
from collections.abc import Mapping, Sequence

from moesim.model.families.family import Family, Fields, Keys, UnsupportedMechanism
from moesim.model.families.keys import KEYS, default_keys, pick, window_fields
from moesim.model.families.plain import MLA, QK_NORM, SIGMOID, TIED
from moesim.model.families.unfamiliar import require_plain
from moesim.model.layers.attention import GroupedAttention
from moesim.model.pattern import compact

_ATTENTION = tuple(field for field in GroupedAttention.model_fields if field != "hidden")


def _windowed(common: Fields) -> list[bool]:
    pattern = common.get("window_pattern") or "f"
    return [pattern[layer % len(pattern)] == "w" for layer in range(common["layers"])]


def _per_layer_config(keys: Keys, layers: int) -> list[Fields]:
    """The sizes in which each layer differs, as transformers saves them."""
    listed: Mapping[str, Keys] = keys["per_layer_config"]
    sizes = {int(layer): pick(changes, KEYS) for layer, changes in listed.items()}
    return [sizes.get(layer, {}) for layer in range(layers)]


def _attention_by_layer(common: Fields, changes: Sequence[Fields], rest: str = "moe") -> Fields:
    """The commonest attention keeps the model's own fields, so that users can override them. The others are parts."""
    base = {field: common[field] for field in _ATTENTION if common.get(field) and not field.startswith("window")}
    sizes = [{field: value for field, value in (base | each).items() if value} for each in changes]
    counts = Counter(tuple(each.items()) for each in sizes if not each.get("k_equals_v"))
    main = dict(counts.most_common(1)[0][0]) if counts else {}
    windowed = _windowed(common)
    parts: dict[str, Fields] = {}
    layers = []
    for own, has_window in zip(sizes, windowed, strict=True):
        name = "attention"
        if own != main:
            part = {"kind": "attention", **own, "window": common["window"] if has_window else 0}
            name = "local" if has_window else "global"
            if parts.get(name, part) != part:
                name = next((each for each in parts if parts[each] == part), f"{name}{len(parts)}")
            parts[name] = part
        layers.append(f"{name}+{rest}")
    main_windows = [has_window for own, has_window in zip(sizes, windowed, strict=True) if own == main]
    if len(set(main_windows)) < 2:
        windowed = main_windows[:1]
    window = window_fields(common.get("window", 0), windowed)
    return dict.fromkeys(base) | main | window | {"pattern": compact(layers), "parts": parts}


def _gemma4(keys: Keys, common: Fields) -> Fields:
    """Its dense MLP runs beside the experts, with norms of its own."""
    require_plain({**keys, "enable_moe_block": False}, "gemma4")
    if keys.get("use_bidirectional_attention") == "all":
        raise UnsupportedMechanism("an encoder (use_bidirectional_attention)")
    if bool(keys.get("enable_moe_block")) != bool(common.get("experts")):
        raise ValueError("enable_moe_block and num_experts go together")
    windowed, shared = [*_windowed(common)[:-1], False], bool(keys.get("attention_k_eq_v"))
    wide = {"head_dim": keys.get("global_head_dim", 512)}
    if shared and "num_global_key_value_heads" in keys:
        wide["kv_heads"] = keys["num_global_key_value_heads"]
    changes = _per_layer_config(keys, len(windowed)) if "per_layer_config" in keys else [wide] * len(windowed)
    changes = [{} if local else own | {"k_equals_v": shared} for own, local in zip(changes, windowed, strict=True)]
    common = common | window_fields(keys["sliding_window"], windowed)
    return _attention_by_layer(common, changes, "mlp+moe" if common.get("experts") else "moe")


def _mimo(keys: Keys, common: Fields) -> Fields:
    """Its windows slide, although the config also calls them chunks."""
    window = keys.get("sliding_window_size", keys["sliding_window"])
    common = common | window_fields(window, keys.get("hybrid_layer_pattern") or _windowed(common))
    local = {"kv_heads": 2 * common["kv_heads"], "sinks": keys.get("add_swa_attention_sink_bias", True)}
    local |= pick({key.removeprefix("swa_"): keys[key] for key in keys if key.startswith("swa_")}, KEYS)
    full = {"sinks": keys.get("add_full_attention_sink_bias", False)}
    return _attention_by_layer(common, [local if each else full for each in _windowed(common)])


def _step(keys: Keys, common: Fields) -> Fields:
    heads = keys.get("attention_other_setting", {}).get("num_attention_heads", common["heads"])
    local = {"heads": keys.get("num_sliding_attention_heads", heads)}
    return _attention_by_layer(common, [local if each else {} for each in _windowed(common)])


def _laguna(keys: Keys, common: Fields) -> Fields:
    gate = "head_gate" if keys.get("gating", True) in (True, "per-head") else "output_gate"
    heads = keys.get("num_attention_heads_per_layer") or [common["heads"]] * common["layers"]
    return _attention_by_layer(common, [{"heads": each, gate: True} for each in heads[: common["layers"]]])


def _longcat(keys: Keys, common: Fields) -> Fields:
    """A token's choices fall on the experts that compute nothing as often as on any other."""
    zero, experts, chosen = keys.get("zero_expert_num", 0), common["experts"], common["top_k"]
    top_k = max(round(chosen * experts / (experts + zero)), 1)
    # Each n-gram length has tables of `ratio` rows for each word, which together are as wide as the embedding.
    table = int(keys.get("ngram_vocab_size_ratio", 0) * common["vocab"]) * common["hidden"]
    return {
        "layers": keys.get("num_layers") or common["layers"] // 2,  # num_hidden_layers counts the attentions
        "pattern": "attention+mlp+attention+mlp+moe",
        "mtp_pattern": "attention+mlp" if common.get("mtp_layers") else None,
        "top_k": top_k,
        "zero_experts": zero,
        "extra_embedding_parameters": table,
        "assumptions": (f"{top_k} of a token's {chosen} experts compute, as under even routing",) if zero else (),
    }


def _ernie_vl(keys: Keys, common: Fields) -> Fields:
    """Image tokens have experts of their own, whose sizes follow those of the text's."""
    first = {field: common[field][0] for field in ("experts", "expert_width") if isinstance(common[field], list)}
    return first | {"notes": ("the experts for image tokens are not counted",)}


def _unlimited_ocr(keys: Keys, common: Fields) -> Fields:
    """A token attends to a window, and to the whole of the prompt and the image."""
    note = "attention is full, as it is where the prompt and the image fill a sequence"
    return window_fields(0, ()) | {"assumptions": (note,) if keys.get("sliding_window") else ()}


def _gpt2(keys: Keys, common: Fields) -> Fields:
    require_plain(keys, "gpt2")
    return {"dense_width": common.get("dense_width", 4 * common["hidden"])}


_STEP = Family(
    SIGMOID | QK_NORM | {"head_gate": True}, default_keys(kv_heads=8, head_dim=128, dense_layers=3, shared_width=1280),
    _step, windowed=lambda layer, layers: False,
)  # fmt: skip
FAMILIES = {
    "ernie4_5_vl_moe": Family(TIED, default_keys(kv_heads=4, dense_layers=1, shared_experts=2), _ernie_vl),
    "gemma4": Family(QK_NORM | TIED, default_keys(
        kv_heads=4, head_dim=256, sliding_window=512, sliding_window_pattern=6, hidden_size_per_layer_input=256),
        _gemma4),
    "gpt2": Family(TIED | {"gated": False}, read=_gpt2),
    "laguna": Family(
        SIGMOID | QK_NORM, default_keys(kv_heads=8, head_dim=128, dense_layers=1, shared_width=512, sliding_window=512),
        _laguna, windowed=lambda layer, layers: False),
    "longcat_flash": Family({}, default_keys(**MLA, zero_expert_num=256), _longcat),
    **dict.fromkeys(("mimo_v2_flash", "mimo_v2"), Family(
        SIGMOID, default_keys(kv_heads=4, head_dim=192, v_head_dim=128, dense_layers=1, sliding_window=128),
        _mimo, windowed=lambda layer, _: layer > 0 and layer % 6 < 5)),
    **dict.fromkeys(("step3p5", "step3p7"), _STEP),
    "unlimited_ocr": Family(
        {}, default_keys(kv_heads=10, dense_layers=1, shared_experts=2, sliding_window=128), _unlimited_ocr),
}  # fmt: skip
