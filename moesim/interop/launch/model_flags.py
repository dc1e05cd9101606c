"""A model as Megatron's flags, and back."""

from collections.abc import Iterator, Sequence
from typing import Any

from moesim.base.errors import InputError
from moesim.base.schema import parse
from moesim.interop.launch.flags import EXPERT_FLAGS, GROUP_FLAGS, MODEL_FLAGS, Arguments, Flags, as_words, write_flags
from moesim.interop.launch.layer_flags import PATTERN_FLAGS, layer_flags, read_layers, symbol_of
from moesim.interop.launch.layer_patterns import read_pattern
from moesim.interop.launch.mixer_flags import LATENT_KINDS, mixer_flags
from moesim.interop.launch.same_model import differences
from moesim.model.architecture import Model
from moesim.model.layout import Layout
from moesim.model.load import load_model, model_presets
from moesim.train.plan.support import needs_hybrid_stack

_OTHER_ARCHITECTURES = ("heterogeneous-layers-config-path", "yaml-cfg", "wide-residual")
_VOCAB_OF_TOKENIZER = {"GPT2BPETokenizer": 50257, "Llama2Tokenizer": 32000}


def model_flags(model: Model, stages: Layout = ()) -> Flags:
    """All that flags can say of it; `beyond_flags` tells the rest. A hybrid's pattern also marks its `stages`."""
    fields = model.__dict__ | {"tied_mtp": model.tied_mtp and model.mtp_layers > 0}
    mixers: Flags = {}
    for part in model.used_parts:
        if part.kind == "mlp":
            fields |= {"dense_width": part.__dict__["width"]} | (
                {} if model.experts else {"gated": part.__dict__["gated"]}
            )
        elif part.kind != "moe":
            mixers = mixer_flags(part) | mixers
    flags = layer_flags(model, stages) | write_flags(MODEL_FLAGS, fields) | mixers
    if "num-attention-heads" not in flags:  # Megatron asks for them even where no layer has any
        flags |= {
            "num-attention-heads": max((each.number for each in model.head_counts), default=1),
            "kv-channels": 128,
        }
    flags |= {"activation-func-clamp-value": 7.0} if model.expert_bias else {"disable-bias-linear": True}
    if not model.tied_embeddings:
        flags["untie-embeddings-and-output-weights"] = True
    if model.residual_streams > 1:
        flags |= {"enable-mhc-connections": True, "mhc-num-residual-streams": model.residual_streams}
    if model.experts:
        flags |= write_flags(EXPERT_FLAGS + (GROUP_FLAGS if model.groups > 1 else ()), fields)
        if model.shared_experts:
            flags["moe-shared-expert-intermediate-size"] = model.shared_total_width
    return flags


def parts_per_layer(model: Model) -> list[int]:
    """Where Megatron counts each part as a layer and the model does not."""
    counts = [len(layer) for layer in model.decoder_layers()]
    return counts if needs_hybrid_stack(model) and max(counts) > 1 else []


def beyond_flags(model: Model, seq_len: int) -> Iterator[str]:
    """What the model would lose as flags, found by reading them back."""
    if unknown := {part.label: part for part in model.used_parts if not symbol_of(part)}:
        for label, part in unknown.items():
            yield label + (f" with ratio: {part.__dict__['ratio']}" if "ratio" in part.__dict__ else "")
        return
    kinds = {part.kind for part in model.used_parts}
    latent = sorted(kinds.intersection(LATENT_KINDS))
    if latent and ("attention" in kinds or ("compressed_attention" in kinds and len(latent) > 1)):
        yield f"{' and '.join(sorted(kinds & {'attention', *latent}))} in one model"
        return
    if model.window_kind == "chunked" and model.window >= seq_len:  # one chunk is the whole sequence
        model = model.replace(window=0, window_kind="sliding", window_pattern="w")
    words = [word for name, value in model_flags(model).items() for word in as_words(name, value)]
    written = parse(Model, read_model(Arguments(words), parts_per_layer(model)), "model")
    yield from dict.fromkeys(differences(model, written))


def read_model(arguments: Arguments, parts_per_layer: Sequence[int] = ()) -> dict[str, Any]:
    """Model fields, with Megatron's defaults. `vocab` is missing if only the tokenizer's files tell it."""
    if other := [name for name in _OTHER_ARCHITECTURES if arguments.values(name) is not None]:
        raise InputError(f"moesim cannot cost a model with --{other[0]}. Remove it to approximate the model knowingly.")
    model = arguments.fields(MODEL_FLAGS)
    for name in ("hidden-size", "num-attention-heads"):
        if not 0 < arguments.get(name, int, 0) <= 2**31:
            raise InputError(f"--{name} is missing or out of range. Check it, and that the script is whole.")
    tokenizer_vocab = _VOCAB_OF_TOKENIZER.get(arguments.get("tokenizer-type"))
    if vocab := arguments.get("padded-vocab-size", int) or model.get("vocab") or tokenizer_vocab:
        model["vocab"] = vocab
    model.setdefault("dense_width", model["hidden"] * 8 // 3 // 64 * 64 if model["gated"] else 4 * model["hidden"])
    if not arguments.has("disable-bias-linear") and model.get("experts"):
        model["expert_bias"] = bool(arguments.get("activation-func-clamp-value"))
    model["gated"] |= arguments.has("quick-geglu")
    model["tied_embeddings"] = not arguments.has("untie-embeddings-and-output-weights")
    if arguments.has("enable-mhc-connections"):
        model["residual_streams"] = arguments.get("mhc-num-residual-streams", int, 4)
    arguments.get("kv-channels")  # MLA has its own widths
    model |= read_layers(arguments, model, parts_per_layer)
    return model | (_read_experts(arguments, model) if model.get("experts") else {})


def _read_experts(arguments: Arguments, model: dict[str, Any]) -> dict[str, Any]:
    fields = {"top_k": 2, "expert_width": model["dense_width"]} | arguments.fields(EXPERT_FLAGS)
    if "top_groups" in (groups := arguments.fields(GROUP_FLAGS)):
        fields |= groups
    elif devices := arguments.get("moe-router-topk-limited-devices", int):
        ranks = arguments.get("expert-model-parallel-size", int, 1)  # Megatron makes each rank's experts a group
        fields |= {"groups": ranks, "top_groups": min(devices, ranks)}
    if shared := arguments.get("moe-shared-expert-intermediate-size", int):
        fields |= {"shared_experts": 1, "shared_width": shared}
    if any(map(arguments.names, PATTERN_FLAGS)):
        return fields
    pattern = read_pattern(arguments, "moe-layer-freq", model["layers"]) or 1
    if isinstance(pattern, int):
        return fields | {"moe_every": pattern}
    first = pattern.index(True) if True in pattern else len(pattern)
    later = [layer for layer in range(first, len(pattern)) if not pattern[layer]]
    return fields | {"dense_layers": first, "dense_layer_ids": later}


def matching_preset(model: Model, any_vocab: bool) -> str | None:
    """The preset that is the same network."""
    for preset in map(load_model, model_presets()):
        if preset.hidden == model.hidden:
            wanted = model.replace(vocab=preset.vocab) if any_vocab else model
            if not any(differences(wanted, preset)):
                return preset.name
    return None
