"""Megatron-Core's router traces and tokens-per-expert logs, one JSON Lines file for each rank."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moesim.base.errors import InputError
from moesim.routing.formats.file_sets import rank_of
from moesim.routing.formats.json_files import MAX_LINES_BYTES, json_lines
from moesim.routing.formats.megatron_stages import STAGE_ADVICE, Stages, stages_of
from moesim.routing.formats.recording import Hints, Recording, Stream, check_files, whole_numbers, zero_counts

Calls = dict[tuple[int, int], list[NDArray[Any]]]
"""One rank's router calls, in order, by step and layer."""


def read_megatron(paths: Sequence[Path], hints: Hints) -> Recording:
    check_files(paths, MAX_LINES_BYTES)
    ranks = {rank_of(path) or 0: _calls(path) for path in paths}
    if not any(ranks.values()):
        raise InputError("it holds no decoder layer. Record with CUDA graphs off.")
    if len({frozenset(step for step, _ in calls) for calls in ranks.values() if calls}) > 1:
        raise InputError(
            "its ranks logged different steps, so a file is cut short. Delete the unfinished step's lines."
        )
    stages = stages_of({rank: {layer for _, layer in calls} for rank, calls in ranks.items()}, hints)
    by_stage = [[ranks[rank] for rank in stage if ranks[rank]] for stage in stages.ranks]
    notes = stages.notes
    if sum(_drop_recomputation(stage) for stage in by_stage):
        notes += ("Router calls that recomputation repeated were counted once.",)
    per_token = next(iter(next(filter(None, ranks.values())).values()))[0].ndim == 2
    if per_token and stages.assumed:
        _check_one_stage(by_stage[0])
    by_stage = [[_renumbered(calls, at, stages) for calls in stage] for at, stage in enumerate(by_stage) if stage]
    return (_tokens(by_stage) if per_token else _counts(by_stage, hints)).noting(*notes)


def _calls(path: Path) -> Calls:
    calls: Calls = {}
    for record in json_lines(path):
        if record.get("block", "decoder") != "decoder":
            continue
        if "tpe" in record:  # the file is appended to, so a rerun iteration replaces the earlier one
            calls[record["iter"], record["layer"]] = list(whole_numbers(record["tpe"], "tpe"))
        else:
            ids = whole_numbers(record["top_indices"], "top_indices").reshape(record["num_tokens"], record["topk"])
            calls.setdefault((record["step"], record["layer"]), []).append(ids.clip(-1, 2**15 - 1).astype(np.int16))
    return calls


def _drop_recomputation(stage: list[Calls]) -> bool:
    """A layer was recomputed if, on every rank, each of its calls comes twice."""
    dropped = False
    for layer in {layer for calls in stage for _, layer in calls}:
        lists = [each for calls in stage for key, each in calls.items() if key[1] == layer]
        if all(set(Counter(call.tobytes() for call in each).values()) == {2} for each in lists):
            for each in lists:
                each[:] = {call.tobytes(): call for call in each}.values()
            dropped = True
    return dropped


def _check_one_stage(stage: list[Calls]) -> None:
    """The same layer favours the same experts on every rank; a layer of another stage does not."""
    keys = sorted(stage[0].keys() & stage[-1].keys())
    first, last = ([np.concatenate(calls[key]) for key in keys] for calls in (stage[0], stage[-1]))
    width = 1 + max(int(ids.max()) for ids in first + last)

    def skew(layers: list[NDArray[Any]]) -> NDArray[np.float64]:
        loads = np.array([np.bincount(ids[ids >= 0], minlength=width) for ids in layers], float)
        loads -= loads.mean(1, keepdims=True)
        return loads.ravel() / max(float(np.linalg.norm(loads)), 1e-9)

    within = skew([ids[: len(ids) // 2] for ids in first]) @ skew([ids[len(ids) // 2 :] for ids in first])
    if within > 0.6 and skew(first) @ skew(last) < within / 2:
        raise InputError(f"its first and last ranks favour other experts, as different layers would. {STAGE_ADVICE}")


def _renumbered(calls: Calls, stage: int, stages: Stages) -> Calls:
    """The interleaved schedule runs `pp` micro-batches through one chunk, then the same ones through the next."""
    renumbered: Calls = {}
    pp = len(stages.ranks)
    for (step, local), each in calls.items():
        layers = stages.layers[stage][local]
        if len(layers) > 1 and len(each) % (pp * len(layers)):
            raise InputError(
                f"step {step} has {len(each)} calls of local layer {local}, which {len(layers)} chunks cannot share in "
                f"groups of pp = {pp}. Check --pp and --layout, and that the file is whole."
            )
        for turn, call in enumerate(each):
            renumbered.setdefault((step, layers[turn // pp % len(layers)]), []).append(call)
    return renumbered


def _check_even(sizes: set[Any], step: int) -> None:
    if len(sizes) > 1:
        raise InputError(
            f"in step {step}, layers or ranks logged different numbers of calls. A file may be cut short, calls that "
            "dropped tokens are not logged, and virtual stages need --pp and --layout."
        )


def _tokens(by_stage: list[list[Calls]]) -> Recording:
    """Tokens stand by step, then micro-batch, then rank, as an expert-parallel group met them."""
    steps = sorted({step for step, _ in by_stage[0][0]})
    layers = sorted((layer, at) for at, stage in enumerate(by_stage) for layer in {key[1] for key in stage[0]})
    parts = []
    for step in steps:
        by_layer = [[calls.pop((step, layer), []) for calls in by_stage[at]] for layer, at in layers]
        _check_even({len(each) for ranks in by_layer for each in ranks}, step)
        columns = [np.concatenate([call for batch in zip(*ranks, strict=True) for call in batch]) for ranks in by_layer]
        _check_even({column.shape for column in columns}, step)
        parts.append(np.stack(columns, axis=1))
    return Recording(ids=Stream.of(*parts), layer_ids=tuple(layer for layer, _ in layers))


def _counts(by_stage: list[list[Calls]], hints: Hints) -> Recording:
    """Each rank counts its own experts. Within a stage, ranks run through expert-TP, then EP, then DP."""
    first = by_stage[0]
    local = len(next(iter(first[0].values()))[0])
    most = len(first) * local // (hints.known_experts or 2 * local)
    logged = [[np.array(calls[key]).tobytes() for key in sorted(calls)] for calls in first]
    # The ranks of an expert-TP group see the same tokens.
    etp = max(
        size
        for size in range(1, max(most, 1) + 1)
        if len(first) % size == 0 and all(each == logged[at - at % size] for at, each in enumerate(logged))
    )
    experts = hints.known_experts or len(first) // etp * local
    ep, rest = divmod(experts, local)
    if rest or any(len(stage) % (ep * etp) for stage in by_stage):
        raise InputError(
            f"{len(first)} ranks of {local} experts each do not make whole groups of {experts} experts. Check the "
            "model, and that every rank's file is there."
        )
    steps = sorted({step for step, _ in first[0]})
    layer_ids = sorted({layer for stage in by_stage for _, layer in stage[0]})
    parts = []
    for step in steps:
        held = [
            (layer_ids.index(layer), at // etp % ep, calls.get((step, layer), []))
            for stage in by_stage
            for layer in {key[1] for key in stage[0]}
            for at, calls in list(enumerate(stage))[::etp]
        ]
        _check_even({len(each) for *_, each in held}, step)
        parts.append(zero_counts(len(held[0][2]), len(layer_ids), experts))
        for row, position, each in held:
            parts[-1][:, row, position * local : (position + 1) * local] += each
    guess = f"Its ranks were taken as one group of {experts} experts. With data parallelism, give --experts or --model."
    notes = ("Megatron counts rows after dispatch, with any padding.", *([] if hints.known_experts else [guess]))
    return Recording(np.concatenate(parts), layer_ids=tuple(layer_ids), notes=notes)
