"""A model as Megatron's flags, and back."""

from itertools import groupby
from typing import Any

from moesim.base.errors import InputError
from moesim.interop.launch.flags import (
    EXPERT_FLAGS,
    GROUP_FLAGS,
    MLA_FLAGS,
    MODEL_FLAGS,
    Arguments,
    Flags,
    write_flags,
)
from moesim.interop.launch.layer_patterns import calculate
from moesim.model.architecture import MAX_LAYERS, Model
from moesim.model.load import load_model, model_presets

_OTHER_ARCHITECTURES = (
    *("hybrid-layer-pattern", "hybrid-override-pattern", "experimental-attention-variant", "linear-attention-freq"),
    *("moe-latent-size", "heterogeneous-layers-config-path", "yaml-cfg"),
)
_VOCAB_OF_TOKENIZER = {"GPT2BPETokenizer": 50257, "Llama2Tokenizer": 32000}


def model_flags(model: Model) -> Flags:
    fields = model.__dict__ | {"v_head_dim": model.v_dim}
    flags = write_flags(MODEL_FLAGS, fields)
    flags |= {"activation-func-clamp-value": 7.0} if model.expert_bias else {"disable-bias-linear": True}
    if not model.tied_embeddings:
        flags["untie-embeddings-and-output-weights"] = True
    if model.kv_lora_rank:
        flags |= {"multi-latent-attention": True, "qk-head-dim": model.qk_dim - model.rope_dim}
        flags |= write_flags(MLA_FLAGS, fields)
    else:
        flags["kv-channels"] = model.qk_dim
    if model.key_heads != model.heads:
        flags |= {"group-query-attention": True, "num-query-groups": model.key_heads}
    if model.qk_norm or model.kv_lora_rank:  # under MLA it normalises the latents, as moesim's MLA always does
        flags["qk-layernorm"] = True
    if model.window and model.window_kind == "sliding":
        flags["window-size"] = f"{model.window - 1},0"  # keys before the query's own
        flags["window-attn-skip-freq"] = _write_pattern(list(map(bool, model.layer_windows)))
    if model.experts:
        flags |= write_flags(EXPERT_FLAGS + (GROUP_FLAGS if model.groups > 1 else ()), fields)
        if model.shared_experts:
            flags["moe-shared-expert-intermediate-size"] = model.shared_total_width
        if len(moe_ids := set(model.moe_layer_ids)) < model.layers:
            flags["moe-layer-freq"] = _write_pattern([layer in moe_ids for layer in range(model.layers)])
    return flags


def _period(pattern: list[bool]) -> list[bool]:
    sizes = (size for size in range(1, len(pattern) + 1) if len(pattern) % size == 0)
    return next(pattern[:size] for size in sizes if pattern[:size] * (len(pattern) // size) == pattern)


def _write_pattern(pattern: list[bool]) -> str:
    period = _period(pattern)
    runs = [f"[{int(value)}]*{len(list(run))}" for value, run in groupby(period)]
    if len(runs) > 16:
        return f"[{','.join(str(int(value)) for value in pattern)}]"
    return "+".join(runs) if period == pattern else f"({'+'.join(runs)})*{len(pattern) // len(period)}"


def _read_pattern(arguments: Arguments, name: str, layers: int) -> int | list[bool] | None:
    if (text := arguments.get(name)) is None:
        return None
    value = calculate(text)
    if isinstance(value, int) and value > 0:
        return value
    if isinstance(value, list) and len(value) == layers:
        return [bool(each) for each in value]
    raise InputError(f"--{name} {text[:60]} is not a count or a list of {layers} zeros and ones, as [0]*3+[1]*58 is.")


def read_model(arguments: Arguments) -> dict[str, Any]:
    """Model fields, with Megatron's defaults. `vocab` is missing if only the tokenizer's files tell it."""
    if other := [name for name in _OTHER_ARCHITECTURES if arguments.values(name) is not None]:
        raise InputError(f"moesim cannot cost a model with --{other[0]}. Remove it to approximate the model knowingly.")
    model = arguments.fields(MODEL_FLAGS)
    for flag in MODEL_FLAGS[:3]:
        if not 0 < model.get(flag.field, 0) <= (MAX_LAYERS if flag.field == "layers" else 2**31):
            raise InputError(f"--{flag.name} is missing or out of range. Check it, and that the script is whole.")
    tokenizer_vocab = _VOCAB_OF_TOKENIZER.get(arguments.get("tokenizer-type"))
    if vocab := arguments.get("padded-vocab-size", int) or model.get("vocab") or tokenizer_vocab:
        model["vocab"] = vocab
    model.setdefault("dense_width", model["hidden"] * 8 // 3 // 64 * 64 if model["gated"] else 4 * model["hidden"])
    if not arguments.has("disable-bias-linear") and model.get("experts"):
        model["expert_bias"] = bool(arguments.get("activation-func-clamp-value"))
    model["gated"] |= arguments.has("quick-geglu")
    model["tied_embeddings"] = not arguments.has("untie-embeddings-and-output-weights")
    model |= _read_attention(arguments, model["layers"])
    return model | (_read_experts(arguments, model) if model.get("experts") else {})


def _read_attention(arguments: Arguments, layers: int) -> dict[str, Any]:
    normalised, channels = arguments.has("qk-layernorm", "qk-l2-norm"), arguments.get("kv-channels", int, 0)
    if arguments.has("multi-latent-attention"):
        fields = {"kv_lora_rank": 32, "rope_dim": 64, "v_head_dim": 128} | arguments.fields(MLA_FLAGS)
        return fields | {"head_dim": arguments.get("qk-head-dim", int, 128) + fields["rope_dim"]}
    fields = {"head_dim": channels, "qk_norm": normalised}
    if arguments.has("group-query-attention"):
        fields["kv_heads"] = arguments.get("num-query-groups", int, 1)
    if window := arguments.get("window-size"):
        before = calculate(window.strip("()").partition(",")[0])
        if not isinstance(before, int):
            raise InputError(f"--window-size {window[:40]} is not a pair of numbers. Write it as 127,0.")
        pattern = _read_pattern(arguments, "window-attn-skip-freq", layers) or [True] * layers
        if isinstance(pattern, int):
            pattern = [(layer + 1) % pattern != 0 for layer in range(layers)]
        if before >= 0:
            fields |= {"window": before + 1, "window_pattern": "".join("fw"[each] for each in _period(pattern))}
    return fields


def _read_experts(arguments: Arguments, model: dict[str, Any]) -> dict[str, Any]:
    fields = {"top_k": 2, "expert_width": model["dense_width"]} | arguments.fields(EXPERT_FLAGS)
    if "top_groups" in (groups := arguments.fields(GROUP_FLAGS)):
        fields |= groups
    elif devices := arguments.get("moe-router-topk-limited-devices", int):
        ranks = arguments.get("expert-model-parallel-size", int, 1)  # Megatron makes each rank's experts a group
        fields |= {"groups": ranks, "top_groups": min(devices, ranks)}
    if shared := arguments.get("moe-shared-expert-intermediate-size", int):
        fields |= {"shared_experts": 1, "shared_width": shared}
    pattern = _read_pattern(arguments, "moe-layer-freq", model["layers"]) or 1
    if isinstance(pattern, int):
        return fields | {"moe_every": pattern}
    first = pattern.index(True) if True in pattern else len(pattern)
    later = [layer for layer in range(first, len(pattern)) if not pattern[layer]]
    return fields | {"dense_layers": first, "dense_layer_ids": later}


def matching_preset(model: Model, any_vocab: bool) -> str | None:
    """The preset that has the same flags."""

    def shape(each: Model) -> tuple[Flags, bool]:
        flags = model_flags(each)
        if any_vocab:
            del flags["vocab-size"]
        if len(each.moe_layer_ids) == each.layers:
            flags.pop("ffn-hidden-size", None)
        return flags, each.window_kind == "chunked"

    wanted = shape(model)
    presets = (load_model(name) for name in model_presets())
    return next((each.name for each in presets if each.hidden == model.hidden and shape(each) == wanted), None)
