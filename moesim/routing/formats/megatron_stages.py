"""Megatron numbers the layers of each pipeline chunk from 0. This finds the decoder layers behind those numbers."""

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from moesim.base.errors import InputError, divisors
from moesim.model.architecture import Model
from moesim.routing.formats.recording import Hints

STAGE_ADVICE = (
    "Megatron numbers layers within each pipeline stage. Give the run's --model and --pp, and --layout if its stages "
    "are virtual, to `moesim trace convert`, with every rank's file in the folder."
)
ONE_STAGE_NOTE = "Every rank was taken to hold every layer. With pipeline parallelism, give --pp."


class Stages(NamedTuple):
    ranks: list[list[int]]
    """The global ranks of each pipeline rank."""
    layers: list[dict[int, list[int]]]
    """On each pipeline rank, the decoder layers that share a local number, in the order of their chunks."""
    notes: tuple[str, ...] = ()
    assumed: bool = False
    """Nothing told that there is only one stage."""


def stages_of(seen: dict[int, set[int]], hints: Hints) -> Stages:
    """`seen` holds the local layer numbers in each rank's file."""
    model, first = hints.model, next(iter(seen.values()))
    alike = all(layers == first for layers in seen.values())
    if alike and not hints.layout and hints.pp in (None, 1):
        whole = model is not None and len(first) == len(model.moe_layer_ids)
        if whole or hints.pp or not model:
            assumed = len(seen) > 1 and not (whole or hints.pp) and min(first) == 0
            notes = (ONE_STAGE_NOTE,) if assumed else ()
            return Stages([list(seen)], [{layer: [layer] for layer in first}], notes, assumed)
    if sorted(seen) == list(range(len(seen))) and (model or hints.pp):
        options = [hints.pp] if hints.pp else divisors(len(seen))
        fits = [stages for pp in options if len(seen) % pp == 0 and (stages := _fitted(seen, pp, hints))]
        if len(fits) == 1:
            return fits[0]
    against = f" do not make the {len(model.moe_layer_ids)} MoE layers of {model.name}" if model else " are ambiguous"
    silent = [rank for rank, layers in seen.items() if not layers]
    held = f"none on rank {silent[0]}" if silent else f"{len(first)} on the first"
    raise InputError(f"the layers of its {len(seen)} ranks, {held},{against}. {STAGE_ADVICE}")


def _fitted(seen: dict[int, set[int]], pp: int, hints: Hints) -> Stages | None:
    size = len(seen) // pp
    ranks = [list(range(stage * size, (stage + 1) * size)) for stage in range(pp)]
    local = [seen[stage[0]] for stage in ranks]
    if any(seen[rank] != layers for stage, layers in zip(ranks, local, strict=True) for rank in stage):
        return None
    for sizes in _chunk_sizes(local, hints):
        if len(sizes) % pp or (hints.model and sum(sizes) != hints.model.layers):
            continue
        layers = _decoder_layers(sizes, local, hints.model)
        if [set(each) for each in layers] == local:
            notes = [f"Layer numbers were translated from {len(sizes)} stages on {pp} pipeline ranks."]
            if not (all(local) or hints.model or hints.layout):
                notes.append("The layers of a stage that logged nothing were not counted. Give --model or --layout.")
            return Stages(ranks, layers, tuple(notes))
    return None


def _chunk_sizes(local: list[set[int]], hints: Hints) -> Iterator[list[int]]:
    """The decoder layers that the chunks may hold. A log does not show the dense layers in which a stage ends."""
    if hints.layout:
        yield [chunk.count("t") for chunk in hints.layout]
        return
    shown = [max(layers, default=-1) + 1 for layers in local]
    yield shown
    if hints.model:
        yield [hints.model.layers // len(local)] * len(local)
        if not local[0] and sum(shown) < hints.model.layers:
            yield [hints.model.layers - sum(shown), *shown[1:]]


def _decoder_layers(sizes: list[int], local: list[set[int]], model: Model | None) -> list[dict[int, list[int]]]:
    pp = len(local)
    layers: list[dict[int, list[int]]] = [{} for _ in local]
    for chunk, start in enumerate(accumulate(sizes[:-1], initial=0)):
        for at in range(sizes[chunk]):
            if start + at in model.moe_layer_ids if model else at in local[chunk % pp]:
                layers[chunk % pp].setdefault(at, []).append(start + at)
    return layers
