"""The families whose attention is sparse or compressed."""

from collections.abc import Sequence
from typing import Any

from moesim.model.families.family import Family, Fields, Keys, UnsupportedMechanism
from moesim.model.families.hybrid import gdn_part
from moesim.model.families.keys import default_keys
from moesim.model.pattern import compact

_MLA_SIZES = ("heads", "head_dim", "v_head_dim", "kv_lora_rank", "q_lora_rank", "rope_dim")
_GQA_SIZES = ("heads", "kv_heads", "head_dim")
_OWN_ATTENTION = (*_MLA_SIZES, "kv_heads", "qk_norm", "window", "window_kind", "window_pattern")


def _with_mixers(common: Fields, names: Sequence[str], parts: dict[str, Any], mtp: str) -> Fields:
    """The named parts take the place of the model's own attention."""
    if len(names) < common["layers"]:
        raise ValueError(f"it lists the kinds of {len(names)} of its {common['layers']} layers")
    names = names[: common["layers"]]
    mtp = mtp if common.get("mtp_layers") else names[-1]
    return dict.fromkeys(_OWN_ATTENTION) | {
        "pattern": compact([f"{name}+moe" for name in names]),
        "mtp_pattern": None if mtp == names[-1] else (f"{mtp}+moe",),
        "parts": {name: parts[name] for name in (*names, mtp)},
    }


def _layer_kinds(keys: Keys, names: dict[str, str]) -> list[str]:
    for kind in keys["layer_types"]:
        if kind not in names:
            raise UnsupportedMechanism(f"{str(kind).replace('_', ' ')} (layer_types)")
    return [names[kind] for kind in keys["layer_types"]]


def _indexed_layers(keys: Keys, layers: int) -> list[str]:
    """`sparse` for a layer with an indexer, and `shared` for one that reuses its choice."""
    if kinds := keys.get("indexer_types") or keys.get("index_topk_pattern"):
        return ["shared" if kind in ("shared", "S") else "sparse" for kind in kinds]
    every, offset = max(keys.get("index_topk_freq", 1), 1), keys.get("index_skip_topk_offset", 2)
    return ["shared" if max(layer - offset + 1, 0) % every else "sparse" for layer in range(layers)]


def _sparse_mla(keys: Keys, common: Fields, **more: Any) -> dict[str, Fields]:
    sizes = {name: common[name] for name in _MLA_SIZES if name in common}
    part = {"kind": "sparse_mla", **sizes, "index_top_k": keys["index_topk"], **more}
    indexer = {"index_heads": keys["index_n_heads"], "index_dim": keys["index_head_dim"]}
    return {"sparse": part | indexer, "shared": part | {"index_heads": 0}}


def _dsa(keys: Keys, common: Fields, **more: Any) -> Fields:
    return _with_mixers(common, _indexed_layers(keys, common["layers"]), _sparse_mla(keys, common, **more), "sparse")


def _axk2(keys: Keys, common: Fields) -> Fields:
    notes = ("attention's gate is projected from the layer's input, not the query latent", "norms have no gates")
    return _dsa(keys, common, output_gate=True) | {"assumptions": notes}


def _hy_v4(keys: Keys, common: Fields) -> Fields:
    note = "hyper-connections are priced as DeepSeek's, which also mix the streams with one another"
    streams = {"residual_streams": keys["hc_mult"], "assumptions": (note,)}
    return _dsa(keys, common, output_gate=True, sinks=True) | streams


def _mistral_large4(keys: Keys, common: Fields) -> Fields:
    layers = range(common["layers"])
    if list(keys.get("kv_source_layers", layers)) != list(layers):
        raise UnsupportedMechanism("keys shared between layers (kv_source_layers)")
    rotates = keys.get("no_rope_layers") or [(at + 1) % keys.get("no_rope_layer_interval", 4) for at in layers]
    parts = _sparse_mla(keys, common)
    parts |= {f"{name}_nope": part | {"rope_dim": 0} for name, part in parts.items()}
    names = _indexed_layers(keys, len(layers))
    return _with_mixers(common, [names[at] if rotates[at] else f"{names[at]}_nope" for at in layers], parts, "sparse")


def _glm5_next(keys: Keys, common: Fields) -> Fields:
    dim = keys["linear_head_dim"]
    linear = {"kind": "kda", "heads": keys["linear_num_heads"], "head_dim": dim, "decay_rank": dim, "gate_rank": dim}
    parts = _sparse_mla(keys, common, index_pool=keys["index_kpool"])
    parts["linear"] = linear | {"conv_size": keys["linear_conv_kernel_dim"]}
    kinds = _layer_kinds(keys, {"linear_attention": "linear", **dict.fromkeys(_INDEXED_KINDS, "")})
    names = [kind or indexed for kind, indexed in zip(kinds, _indexed_layers(keys, len(kinds)), strict=True)]
    return _with_mixers(common, names, parts, "sparse") | {"residual_streams": keys["hc_mult"]}


def _dots3_note(keys: Keys, common: Fields) -> Fields:
    """Its windowed layers have sizes of their own."""
    names = _layer_kinds(keys, {"sliding_attention": "windowed", **dict.fromkeys(_INDEXED_KINDS, "sparse")})
    own = {int(layer): sizes for layer, sizes in keys["per_layer_config"].items()}
    parts: dict[str, Fields] = {}
    for layer, name in enumerate(names):
        sizes = {**keys, **own.get(layer, {})}
        mla = {field: common[field] for field in _MLA_SIZES if field in common}
        mla |= {field: sizes[field] for field in ("kv_lora_rank", "q_lora_rank", "v_head_dim") if field in sizes}
        mla |= {"heads": sizes["num_attention_heads"], "rope_dim": sizes["qk_rope_head_dim"]}
        mla["head_dim"] = sizes["qk_nope_head_dim"] + mla["rope_dim"]
        windowed = {"kind": "mla", **mla, "window": sizes["sliding_window"]}
        part = windowed if name == "windowed" else _sparse_mla(sizes, mla)["sparse"]
        part["head_gate"] = True
        if parts.setdefault(name, part) != part:
            raise UnsupportedMechanism("attention of more than two sizes (per_layer_config)")
    return _with_mixers(common, names, parts, names[-1])


def _deepseek_v4(keys: Keys, common: Fields) -> Fields:
    layers, rates = common["layers"], keys.get("compress_rates", {})
    ratios = {
        "csa": keys.get("compress_rate_csa", rates.get("compressed_sparse_attention", 4)),
        "hca": keys.get("compress_rate_hca", rates.get("heavily_compressed_attention", 128)),
    }
    if "layer_types" in keys:
        kinds = {"compressed_sparse_attention": "csa", "heavily_compressed_attention": "hca"}
        names = _layer_kinds(keys, kinds | {"sliding_attention": "window"})
    elif "compress_ratios" in keys:
        names = [{0: "window", 4: "csa"}.get(ratio, "hca") for ratio in keys["compress_ratios"]]
        if not set(keys["compress_ratios"]) <= {0, 4, 128}:
            raise UnsupportedMechanism("compression by another ratio than 4 or 128 (compress_ratios)")
    else:
        names = ["csa" if layer > 2 and layer % 2 else "hca" for layer in range(layers)]
    window = {"kind": "compressed_attention", "window": keys["sliding_window"]}
    window |= {name: common[name] for name in ("heads", "head_dim", "rope_dim", "q_lora_rank") if name in common}
    window |= {"output_groups": keys["o_groups"], "output_rank": keys["o_lora_rank"]}
    indexer = {"index_top_k": keys["index_topk"], "index_heads": keys["index_n_heads"]}
    indexer["index_dim"] = keys["index_head_dim"]
    parts = {"window": window, "csa": window | indexer | {"ratio": ratios["csa"]}}
    parts["hca"] = window | {"ratio": ratios["hca"]}
    hashed = keys["mlp_layer_types"].count("hash_moe") if "mlp_layer_types" in keys else keys["num_hash_layers"]
    note = f"the first {hashed} layers route by a hash of the token, and are given the same routing as the others"
    return _with_mixers(common, names, parts, names[layers] if len(names) > layers else "window") | {
        "residual_streams": keys["hc_mult"],
        "score": "sigmoid",  # the root of a softplus, which like a sigmoid scores each expert by itself
        "assumptions": (note,) if hashed else (),
    }


def _minimax_m3(keys: Keys, common: Fields) -> Fields:
    nested = keys.get("sparse_attention_config", {})
    if "layer_types" in keys:
        kinds = {"full_attention": "full", "minimax_m3_sparse": "sparse", "indexed_attention": "sparse"}
        names = _layer_kinds(keys, kinds)
    else:
        flags = nested.get("sparse_attention_freq") if nested.get("use_sparse_attention", True) else None
        names = ["sparse" if flag else "full" for flag in flags or [0] * common["layers"]]
    full = {"kind": "attention", "qk_norm": True, **{name: common[name] for name in _GQA_SIZES if name in common}}
    sparse = full | {
        "kind": "block_sparse_attention",
        "block": nested.get("sparse_block_size", keys["index_block_size"]),
        "top_blocks": nested.get("sparse_topk_blocks", keys["index_topk_blocks"]),
        "index_dim": nested.get("sparse_index_dim", keys["index_head_dim"]),
    }
    index_heads = nested.get("sparse_num_index_heads", keys["index_n_heads"])
    if "sparse" in names and index_heads != common.get("kv_heads", common["heads"]):
        raise UnsupportedMechanism("an indexer whose heads are not the key-value heads (index_n_heads)")
    mixers = _with_mixers(common, names, {"full": full, "sparse": sparse}, names[-1])
    return mixers | {"dense_width": keys["dense_intermediate_size"]}


def _qwen4(keys: Keys, common: Fields) -> Fields:
    if "layer_types" in keys:
        names = _layer_kinds(keys, {"linear_attention": "gdn", **dict.fromkeys(_INDEXED_KINDS, "indexed")})
    else:
        names = ["gdn" if (at + 1) % keys["full_attention_interval"] else "indexed" for at in range(common["layers"])]
    part = {"kind": "attention", "qk_norm": True, "output_gate": True}
    part |= {name: common[name] for name in _GQA_SIZES if name in common}
    if "indexer_n_heads" in keys:
        block = keys["indexer_compress_ratio"]
        part |= {"kind": "block_sparse_attention", "block": block, "top_blocks": keys["indexer_budget"] // block}
        part |= {"index_heads": keys["indexer_n_heads"], "index_dim": keys["indexer_head_dim"]}
    fields = _with_mixers(common, names, {"gdn": gdn_part(keys), "indexed": part}, "indexed")
    if tables := len(keys.get("ple_layer_ids", ())):
        table = keys["ngram_vocab_size_base"] * keys.get("ple_embed_dim", common["hidden"])
        note = "the n-gram tables count as embeddings, and the layers that read them are left out"
        fields |= {"extra_embedding_parameters": tables * table, "assumptions": (note,)}
    return fields | {"residual_streams": keys["hc_count"], "stream_rank": keys["hc_lowrank"]}


_INDEXED_KINDS = ("indexed_attention", "deepseek_sparse_attention", "full_attention")
_SIGMOID = {"score": "sigmoid"}
_INDEXER = {"index_topk": 2048, "index_head_dim": 128}
_V4 = {"index_topk": 512, "index_n_heads": 64, "hc_mult": 4, "sliding_window": 128, "num_hash_layers": 3}
_M3 = {"index_block_size": 128, "index_topk_blocks": 16, "index_n_heads": 4, "dense_intermediate_size": 12288}
_M3 |= default_keys(kv_heads=4, head_dim=128, shared_width=3072)
_QWEN4 = {"hc_count": 4, "hc_lowrank": 320, "full_attention_interval": 4, "ngram_vocab_size_base": 20_000_000}

FAMILIES = {
    **dict.fromkeys(("qwen4", "qwen4_moe", "qwen4_exp"), Family({}, _QWEN4, _qwen4)),
    "deepseek_v32": Family(_SIGMOID, _INDEXER | {"index_n_heads": 64}, _dsa),
    "glm_moe_dsa": Family(_SIGMOID, _INDEXER | {"index_n_heads": 32}, _dsa),
    "axk2": Family(_SIGMOID, _INDEXER | {"index_n_heads": 16}, _axk2),
    **dict.fromkeys(("hy_v4", "hy_v4_vl"), Family(_SIGMOID, _INDEXER | {"hc_mult": 4}, _hy_v4)),
    "mistral_large4": Family({}, _INDEXER | {"index_n_heads": 32}, _mistral_large4),
    "glm5_next": Family(_SIGMOID, _INDEXER | {"index_n_heads": 32, "index_kpool": 16, "hc_mult": 4}, _glm5_next),
    "dots3_note": Family(_SIGMOID, _INDEXER | {"index_n_heads": 64}, _dots3_note),
    "deepseek_v4": Family({}, _INDEXER | _V4, _deepseek_v4),
    **dict.fromkeys(("minimax_m3", "minimax_m3_vl"), Family(_SIGMOID, _INDEXER | _M3, _minimax_m3)),
}
