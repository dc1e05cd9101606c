"""A model's layers and its cache, in words."""

from collections import Counter
from collections.abc import Sequence
from itertools import cycle, islice

from moesim.base import units
from moesim.model.pattern import expand
from moesim.model.sizes import ModelSizes

LONGEST_GROUP = 16


def describe_layers(sizes: ModelSizes) -> dict[str, str]:
    """By label. `Pattern` is left out where the counts already tell the order."""
    layers = ["+".join(names) for names in islice(cycle(expand(sizes.layer_pattern)), sizes.architecture["layers"])]
    counts = ", ".join(f"{count} x {name}" for name, count in Counter(layers).items())
    facts = {"Layers": f"{counts} ({len(layers)} in all)" if len(set(layers)) > 1 else counts}
    if (order := _grouped(layers)) != counts:
        facts["Pattern"] = order
    per_token, fixed = sizes.cache_bytes_per_token, sizes.state_bytes_per_sequence
    facts["KV cache"] = f"{units.size(per_token)} per token, in BF16" if per_token else "none that grows with length"
    if fixed:
        facts["Fixed state"] = f"{units.size(fixed)} per sequence, of recurrent and windowed layers"
    return facts


def _grouped(layers: Sequence[str]) -> str:
    """With its repeats folded, as in `12 x (3 x gdn+moe, attention+moe)`."""
    words = []
    while layers:
        repeats = [(size, _repeats(layers, size)) for size in range(1, min(LONGEST_GROUP, len(layers)) + 1)]
        size, times = max(repeats, key=lambda each: each[0] * (each[1] - 1))
        group = layers[0] if size == 1 else f"({_grouped(layers[:size])})"
        words.append(f"{times} x {group}" if times > 1 else group)
        layers = layers[size * times :]
    return ", ".join(words)


def _repeats(layers: Sequence[str], size: int) -> int:
    times = 1
    while layers[times * size : (times + 1) * size] == layers[:size]:
        times += 1
    return times
