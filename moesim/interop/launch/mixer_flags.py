"""The sizes of each kind of token mixer as Megatron's flags, and back. Megatron has one set of sizes for each kind."""

from typing import Any

from moesim.base.errors import InputError
from moesim.interop.launch.flags import MLA_FLAGS, Arguments, Flag, Flags
from moesim.interop.launch.same_model import sizes_of
from moesim.model.layers.part import Part

LATENT_KINDS = ("mla", "sparse_mla", "compressed_attention")
INDEXED_RATIO = 4
"""Megatron's compressed attention has an indexer at this ratio alone."""

_HEADS = Flag("num-attention-heads", "heads")
_INDEXER = (
    Flag("dsa-indexer-n-heads", "index_heads"),
    Flag("dsa-indexer-head-dim", "index_dim"),
    Flag("dsa-indexer-topk", "index_top_k"),
)
_DELTA_RULE = (
    Flag("linear-num-value-heads", "heads", int, 32),
    Flag("linear-key-head-dim", "head_dim", int, 128),
    Flag("linear-value-head-dim", "v_head_dim", int, 128),
    Flag("linear-conv-kernel-dim", "conv_size", int, 4),
)
_TABLES = {
    "attention": (_HEADS, Flag("kv-channels", "head_dim", int, 0)),
    "mla": (_HEADS, *MLA_FLAGS),
    "sparse_mla": (_HEADS, *MLA_FLAGS, *_INDEXER, Flag("dsa-indexer-kpool", "index_pool", int, 1)),
    "compressed_attention": (
        _HEADS,
        Flag("q-lora-rank", "q_lora_rank"),
        Flag("v-head-dim", "head_dim", int, 128),
        Flag("qk-pos-emb-head-dim", "rope_dim", int, 64),
        Flag("output-projection-groups", "output_groups", int, 8),
        Flag("output-projection-lora-rank", "output_rank", int, 1024),
        Flag("csa-window-size", "window", int, 128),
    ),
    "gdn": (*_DELTA_RULE, Flag("linear-num-key-heads", "key_heads", int, 16)),
    "kda": _DELTA_RULE,
    "mamba2": (
        Flag("mamba-num-heads", "heads", int, 0),
        Flag("mamba-head-dim", "head_dim", int, 64),
        Flag("mamba-state-dim", "state_dim", int, 128),
        Flag("mamba-num-groups", "groups", int, 8),
    ),
}


def mixer_flags(part: Part) -> Flags:
    sizes = sizes_of(part)
    table = _TABLES[part.kind]
    if part.kind == "compressed_attention" and sizes["index_top_k"]:
        table += _INDEXER
    flags = {flag.name: sizes[flag.field] for flag in table if sizes.get(flag.field)}
    if part.kind in LATENT_KINDS:  # there the norm is of the latents, which moesim always normalises
        flags |= {"multi-latent-attention": True, "qk-layernorm": True}
        if part.hidden % sizes["heads"]:  # Megatron would derive this unused width, and fail
            flags["kv-channels"] = sizes["v_head_dim" if "kv_lora_rank" in sizes else "head_dim"]
    if "kv_lora_rank" in sizes:
        flags |= {"qk-head-dim": sizes["head_dim"] - sizes["rope_dim"], "qk-pos-emb-head-dim": sizes["rope_dim"]}
    if part.kind == "kda":
        flags["linear-num-key-heads"] = sizes["heads"]
    if part.kind == "attention":
        if sizes["kv_heads"] != sizes["heads"]:
            flags |= {"group-query-attention": True, "num-query-groups": sizes["kv_heads"]}
        if sizes["qk_norm"]:
            flags["qk-layernorm"] = True
        if sizes["output_gate"]:
            flags["attention-output-gate"] = True
        if sizes["sinks"]:
            flags["softmax-type"] = "learnable"
    return flags


def read_mixer(arguments: Arguments, kind: str, hidden: int) -> dict[str, Any]:
    """Its sizes, with Megatron's defaults."""
    sizes = _read_table(arguments, _TABLES[kind])
    if kind in LATENT_KINDS:
        arguments.has("multi-latent-attention", "qk-layernorm", "qk-l2-norm")
    if kind in ("mla", "sparse_mla"):
        sizes["head_dim"] = arguments.get("qk-head-dim", int, 128) + sizes["rope_dim"]
    if kind == "sparse_mla":
        arguments.choice("dsa-indexer-mode", ("standard",), "standard")
    if kind == "kda" and arguments.get("linear-num-key-heads", int, 16) != sizes["heads"]:
        raise InputError("KDA has as many key heads as value heads. Make --linear-num-key-heads equal to them.")
    if kind == "mamba2" and not sizes["heads"]:
        sizes["heads"] = 2 * hidden // max(sizes["head_dim"], 1)
    if kind == "attention":
        sizes["qk_norm"] = arguments.has("qk-layernorm", "qk-l2-norm")
        sizes["output_gate"] = arguments.has("attention-output-gate")
        sizes["sinks"] = arguments.get("softmax-type") == "learnable"
        if arguments.has("group-query-attention"):
            sizes["kv_heads"] = arguments.get("num-query-groups", int, 1)
    return sizes


def read_compression(arguments: Arguments, ratio: int) -> dict[str, Any]:
    """What one layer of compressed attention has beside the sizes that all share."""
    indexed = ratio == INDEXED_RATIO and not arguments.has("csa-dense-mode")
    return {"ratio": ratio} | (_read_table(arguments, _INDEXER) if indexed else {})


def _read_table(arguments: Arguments, table: tuple[Flag, ...]) -> dict[str, Any]:
    sizes = {flag.field: arguments.get(flag.name, int, flag.default) for flag in table}
    if missing := [f"--{flag.name}" for flag in table if sizes[flag.field] is None]:
        raise InputError(f"the model's layers need {', '.join(missing)}. Add that, or check that the script is whole.")
    return sizes
