"""Which part each layer holds, as Megatron's flags, and back.

Megatron's GPT model has a mixer and an MLP in every layer, and a list for each thing that varies. Its hybrid model has
one part in each layer, and a string with a symbol for each: `|` ends a pipeline stage and `/` begins an MTP layer.
"""

from collections.abc import Sequence
from itertools import accumulate, islice, pairwise, product
from typing import Any

from moesim.base.errors import InputError
from moesim.interop.launch.flags import Arguments, Flags
from moesim.interop.launch.layer_patterns import calculate, read_pattern, write_pattern
from moesim.interop.launch.mixer_flags import read_compression, read_mixer
from moesim.interop.launch.same_model import every_layer
from moesim.model.architecture import Model
from moesim.model.layers.part import Part
from moesim.model.layout import Layout
from moesim.model.pattern import MAX_LAYERS, compact, shortest_period
from moesim.model.structure import Layer
from moesim.train.plan.support import needs_hybrid_stack

PATTERN_FLAGS = ("hybrid-layer-pattern", "hybrid-override-pattern")
_SPEC = ["megatron.core.models.hybrid.hybrid_layer_specs", "hybrid_stack_spec"]
_SAME_SPECS = ("hybrid_stack_spec", "mamba_stack_spec", "hybrid_dsv4_stack_spec")
_KINDS = {
    "M": "mamba2",
    "G": "gdn",
    "K": "kda",
    "*": "attention",
    "+": "mla",
    "D": "sparse_mla",
    "-": "mlp",
    "E": "moe",
}
_RATIOS = {"W": 0, "C": 4, "H": 128}
_NAMES = _KINDS | {"M": "mamba", "+": "attention", "D": "sparse", "W": "window", "C": "csa", "H": "hca"}
_VARIANTS = {"gdn": "G", "gated_delta_net": "G", "dsa": "D", "dsv4_hybrid": "W"}


def symbol_of(part: Part) -> str | None:
    if part.kind == "compressed_attention":
        return next((symbol for symbol, ratio in _RATIOS.items() if ratio == part.__dict__["ratio"]), None)
    return next((symbol for symbol, kind in _KINDS.items() if kind == part.kind), None)


def _symbols(layers: Sequence[Layer]) -> str:
    return "".join(symbol_of(part) or "" for layer in layers for part in layer)


def layer_flags(model: Model, stages: Layout) -> Flags:
    layers = model.decoder_layers()
    if needs_hybrid_stack(model):
        remaining = iter(layers)
        segments = [_symbols(list(islice(remaining, stage.count("t")))) for stage in stages] or [_symbols(layers)]
        pattern = "|".join(segments) + f"/{_symbols([model.mtp_layer()])}" * model.mtp_layers
        flags: Flags = {PATTERN_FLAGS[0]: pattern, "spec": _SPEC}
        leading = [part for layer in layers for part in layer]
    else:
        flags, leading = _gpt_flags(model), [layer[0] for layer in layers]
    sliding = [part.__dict__.get("window_kind") == "sliding" and part.__dict__["window"] for part in leading]
    if any(sliding):
        flags["window-size"] = f"{max(sliding) - 1},0"  # keys before the query's own
        flags["window-attn-skip-freq"] = write_pattern(list(map(bool, sliding)))
    return flags | _index_sharing_flags(leading)


def _gpt_flags(model: Model) -> Flags:
    mixers = _symbols([layer[:1] for layer in every_layer(model)])
    flags: Flags = {"num-layers": model.layers}
    if "G" in mixers:
        linear = write_pattern([symbol == "G" for symbol in mixers[: model.layers]])
        flags |= {"experimental-attention-variant": "gdn", "linear-attention-freq": linear}
    elif "D" in mixers:
        flags["experimental-attention-variant"] = "dsa"
    elif mixers[0] in _RATIOS:
        ratios = write_pattern([_RATIOS[symbol] for symbol in mixers])
        flags |= {"experimental-attention-variant": "dsv4_hybrid", "csa-compress-ratios": ratios}
    if 0 < len(moe_ids := set(model.moe_layer_ids)) < model.layers:
        flags["moe-layer-freq"] = write_pattern([layer in moe_ids for layer in range(model.layers)])
    return flags


def _shares_index(layer: int, offset: int, every: int) -> bool:
    """The first `offset` layers select their own keys, and from there one in `every`."""
    return max(layer + 1 - max(offset, 1), 0) % max(every, 1) != 0


def _index_sharing_flags(parts: list[Part]) -> Flags:
    shares = {at: not part.__dict__["index_heads"] for at, part in enumerate(parts) if part.kind == "sparse_mla"}
    if not any(shares.values()):
        return {}
    first = min(at for at in shares if shares[at])
    for offset, every in product(range(first, 0, -1), range(2, len(parts) + 1)):
        if all(_shares_index(at, offset, every) == shares[at] for at in shares):
            return {"dsa-indexer-topk-freq": every, "dsa-indexer-skip-topk-offset": offset}
    return {}


def _hybrid_pattern(arguments: Arguments) -> str:
    return next(filter(None, map(arguments.get, PATTERN_FLAGS)), "")


def hybrid_stage_layers(arguments: Arguments, model: Model) -> list[int]:
    """The layers of each stage, where the pattern marks stages."""
    segments = _hybrid_pattern(arguments).partition("/")[0].split("|")
    if len(segments) == 1:
        return []
    ends = [0, *accumulate(map(len, model.decoder_layers()))]
    cuts = [ends.index(end) for end in (0, *accumulate(map(len, segments)))]
    return [end - start for start, end in pairwise(cuts)]


def read_layers(arguments: Arguments, model: dict[str, Any], parts_per_layer: Sequence[int]) -> dict[str, Any]:
    """`layers`, the patterns, the parts and the model's own attention. `parts_per_layer` joins a hybrid's layers."""
    if pattern := _hybrid_pattern(arguments):
        layers, mtp, fields = _read_hybrid(arguments, pattern, model)
    else:
        (layers, mtp), fields = _read_gpt(arguments, model), {}
    symbols, parts = "".join(layers) + mtp, {}
    if "*" in symbols and set(symbols) & {"+", "D", *_RATIOS}:
        raise InputError("Megatron cannot mix * with latent attention. Check the layer pattern.")
    for symbol in sorted(set(symbols) - {"E", "-"}):
        kind = _KINDS.get(symbol, "compressed_attention")
        sizes = read_mixer(arguments, kind, model["hidden"])
        if symbol in "*+":
            fields |= sizes
        else:
            parts[_NAMES[symbol]] = {"kind": kind, **sizes}
        if symbol in _RATIOS:
            parts[_NAMES[symbol]] |= read_compression(arguments, _RATIOS[symbol])
    *names, mtp_names = ("+".join(_NAMES[symbol] for symbol in layer) for layer in (*layers, mtp))
    if "sparse" in parts:
        offset, every = (arguments.get(f"dsa-indexer-{name}", int, 1) for name in ("skip-topk-offset", "topk-freq"))
        for at, name in enumerate(names):
            if "sparse" in name and _shares_index(at, offset, every):
                names[at], parts["shared"] = name.replace("sparse", "shared"), parts["sparse"] | {"index_heads": 0}
    windows = _read_windows(arguments, len(layers)) if "*" in symbols else []
    starts = [0, *accumulate(parts_per_layer)]
    stage_ends = accumulate(map(len, pattern.partition("/")[0].split("|")))
    if not pattern or starts[-1] != len(names) or not set(stage_ends) <= set(starts):
        starts = list(range(len(names) + 1))  # the script was edited, or never had its layers joined
    spans = [slice(start, end) for start, end in pairwise(starts)]
    names = ["+".join(names[span]) for span in spans]
    if any(windows):
        windowed = shortest_period(["w" if any(windows[span]) else "f" for span in spans])
        fields |= {"window": max(windows), "window_pattern": "".join(windowed)}
    if mtp_names and mtp_names != names[-1]:
        fields["mtp_pattern"] = mtp_names
    return fields | {"layers": len(names), "pattern": compact(names), "parts": parts}


def _read_hybrid(arguments: Arguments, pattern: str, model: dict[str, Any]) -> tuple[list[str], str, dict[str, Any]]:
    if (spec := arguments.values("spec")) and spec[-1] not in _SAME_SPECS:
        raise InputError(f"moesim cannot cost the layers of --spec {spec[-1][:60]}. Use {_SAME_SPECS[0]}.")
    arguments.has("is-hybrid-model")
    arguments.get("num-layers")  # the pattern overrules it
    main, *mtp = pattern.split("/")
    if not mtp and (older := arguments.get("mtp-hybrid-override-pattern")):
        mtp = [older] * min(model.get("mtp_layers", 0), MAX_LAYERS)
    layers = list(main.replace("|", ""))
    if set(layers).union(*mtp) - _NAMES.keys() or not 0 < len(layers) <= MAX_LAYERS or len(set(mtp)) > 1:
        raise InputError(
            f"{pattern[:60]} is not a hybrid layer pattern. Write up to {MAX_LAYERS:,} of {' '.join(_NAMES)}, with | "
            "between stages, and / before each MTP layer, all alike."
        )
    if "E" in pattern and not model.get("experts"):
        raise InputError("the hybrid layer pattern has E, but --num-experts is missing. Add it.")
    return layers, mtp[0] if mtp else "", {"mtp_layers": len(mtp) if any(mtp) else 0}


def _read_gpt(arguments: Arguments, model: dict[str, Any]) -> tuple[list[str], str]:
    """`E` in every layer: the model's own fields tell which are dense."""
    count, mtp_count = arguments.get("num-layers", int, 0), model.get("mtp_layers", 0)
    if not 0 < count <= MAX_LAYERS:
        raise InputError("--num-layers is missing or out of range. Check it, and that the script is whole.")
    usual, variant = "+" if arguments.has("multi-latent-attention") else "*", ""
    if arguments.get("experimental-attention-variant"):
        variant = _VARIANTS[arguments.choice("experimental-attention-variant", _VARIANTS, "")]
    mixers, mtp = [variant or usual] * count, ""
    if variant == "G":
        if not (linear := read_pattern(arguments, "linear-attention-freq", count)):
            raise InputError("Gated DeltaNet needs --linear-attention-freq. Add it.")
        mixers = ["G" if each else usual for each in _all_but_every(linear, count)]
    elif variant and usual == "*":
        raise InputError("moesim costs sparse and compressed attention only with --multi-latent-attention. Add it.")
    elif variant == "D":
        mtp = "DE"  # it selects its own keys
    elif variant:
        ratios, symbols = calculate(arguments.get("csa-compress-ratios", str, "")), {r: s for s, r in _RATIOS.items()}
        ratios = ratios[: count + mtp_count] if isinstance(ratios, list) else []
        if len(ratios) < count + mtp_count or set(ratios) - symbols.keys() or len(set(ratios[count:])) > 1:
            raise InputError("--csa-compress-ratios needs 0, 4 or 128 for each layer, then alike for the MTP layers.")
        mixers, mtp = [symbols[ratio] for ratio in ratios[:count]], symbols[ratios[-1]] + "E"
    return [mixer + "E" for mixer in mixers], mtp if mtp_count else ""


def _all_but_every(pattern: int | list[bool], layers: int) -> list[bool]:
    return [(layer + 1) % pattern != 0 for layer in range(layers)] if isinstance(pattern, int) else pattern


def _read_windows(arguments: Arguments, layers: int) -> list[int]:
    if not (window := arguments.get("window-size")):
        return []
    before = calculate(window.strip("()").partition(",")[0])
    if not isinstance(before, int):
        raise InputError(f"--window-size {window[:40]} is not a pair of numbers. Write it as 127,0.")
    pattern = read_pattern(arguments, "window-attn-skip-freq", layers) or [True] * layers
    return [max(before + 1, 0) if each else 0 for each in _all_but_every(pattern, layers)]
