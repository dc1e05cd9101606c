"""Turns a recording into a trace in one pass over it: logical ids, MoE layers only, no padding, bounded memory."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from math import ceil

import numpy as np
from numpy.typing import NDArray

from moesim.base.errors import InputError
from moesim.model.architecture import MAX_EXPERTS, Model
from moesim.routing.formats.recording import Recording, numbers, whole_numbers, zero_counts
from moesim.routing.trace import Ids, Trace, block_tokens

Progress = Callable[[int, int], None]
"""Called with the tokens done and their total."""

# Ids kept in memory. It holds 262,144 tokens of every preset; a longer trace is sampled in runs.
KEPT_IDS = 2**28
RUN_TOKENS = 4096
MAX_STEPS = 32
LEAST_STEP_TOKENS = 256
MAX_IDS_PER_TOKEN = 2**16
MAX_TOKENS = 2**27
WARM_UP_TOKENS = 32
CHANCE_RUNS = 0.01
KEEP_ADVICE = "If they are real, set routing.drop_repeats=false, or give --keep-repeats to `moesim trace`."

Mask = NDArray[np.bool_]


def clean(
    name: str, recording: Recording, model: Model | None, drop_repeats: bool, progress: Progress | None = None
) -> Trace:
    rows = recording.rows
    stated, slots = recording.layer_ids, recording.slots
    if stated is not None and (len(stated) != rows or len(set(stated)) < rows or min(stated, default=0) < 0):
        raise InputError(f"layer_ids must name each of its {rows} layers once, from 0. Correct them or leave them out.")
    if slots is not None:
        if slots.ndim != 2 or len(slots) != rows or slots.min() < 0:
            raise InputError(f"the slot map has shape {slots.shape}, for {rows} layers. Give the map of this run.")
        recording = recording.noting(f"{slots.shape[1]} physical slots were translated to logical experts.")
    ids_below = recording.experts or (model.experts if model else None)
    recording = replace(recording, pads_with_255=slots is None and (ids_below or 256) < 256)
    if not recording.ids:
        return _moe_rows(_from_counts(name, recording), model)
    trace, repeated = _from_ids(name, recording, progress)
    if not repeated.any():
        return _moe_rows(trace, model)
    finding = (
        f"{repeated.sum():,} of the {trace.tokens:,} tokens of {name} repeat one selection in long runs, as warm-up "
        "passes do."
    )
    if recording.is_own or not drop_repeats:
        return _moe_rows(replace(trace, suspect=(finding,)), model)
    if repeated.sum() == trace.tokens:
        raise InputError(f"{finding} Record real requests or steps. {KEEP_ADVICE}")
    del trace
    trace, _ = _from_ids(name, recording.noting(f"{finding} They were left out. {KEEP_ADVICE}"), progress, repeated)
    return _moe_rows(trace, model)


def _from_counts(name: str, recording: Recording) -> Trace:
    raw, notes = numbers(recording.counts, "the counts"), recording.notes
    if raw.min(initial=0) < 0 or raw.max(initial=0) > 2**62:
        raise InputError("it holds a negative or absurdly large count. Check how it was written.")
    used = raw.any((1, 2))
    if not used.all():
        notes += (f"{(~used).sum():,} unused steps of {len(raw):,} were left out.",)
    raw, slots = raw[used], recording.slots
    counts = zero_counts(len(raw), raw.shape[1], raw.shape[2] if slots is None else int(slots.max()) + 1)
    if slots is None:
        counts += raw
    elif slots.shape[1] != raw.shape[2]:
        raise InputError(f"it counts {raw.shape[2]} slots, but the slot map has {slots.shape[1]}. Give this run's map.")
    else:
        for row, held in enumerate(slots):
            np.add.at(counts[:, row].T, held, raw[:, row].T)
    if slots is None and recording.experts not in (None, counts.shape[2]):
        raise InputError(f"it counts {counts.shape[2]} experts, not the {recording.experts} stated. Correct that.")
    if not 1 <= (recording.top_k or 1) <= max(counts.shape[2], 1):
        raise InputError(f"top_k = {recording.top_k} of {counts.shape[2]} experts. Correct it.")
    return Trace(
        name,
        counts,
        recording.layer_ids,
        recording.top_k,
        notes=notes,
        decoder_layers=recording.decoder_layers,
        dense_layers=recording.dense_layers,
    )


def _real_tokens(recording: Recording, skip: Mask | None) -> Iterator[tuple[Ids, Mask]]:
    """Blocks of logical ids without padding, each with the mask of the tokens that stayed."""
    assert recording.ids
    slots, read = recording.slots, 0
    for raw in recording.ids.blocks():
        block = whole_numbers(raw, "the expert ids")
        if block.dtype.kind == "u" and block.itemsize > 1:  # -1 saved in an unsigned type
            block = block.view(block.dtype.str.replace("u", "i"))
        limit = slots.shape[1] if slots is not None else recording.experts or MAX_EXPERTS
        if block.dtype == np.uint8 and recording.pads_with_255 and block.max() == 255:
            block = np.where(block == 255, -1, block.astype(np.int16))
        highest = block.reshape(len(block), -1).max(1)
        if highest.max() >= limit:
            raise InputError(f"it holds expert id {highest.max()}, but ids must be below {limit}. Check the file.")
        # A token with k > 1 cannot choose expert 0 alone, so such a row is an unused part of a buffer.
        real = highest >= (1 if block.shape[2] > 1 else 0)
        if skip is not None:
            real &= ~skip[read : read + len(real)]
        read += len(real)
        block = block if real.all() else block[real]
        if block.dtype.kind == "i":
            block = np.maximum(block, -1).astype(np.int16)
        if slots is not None:
            block = np.where(block < 0, -1, slots.astype(np.int16)[np.arange(len(slots))[:, None], block])
        yield block, real


def _tally(block: Ids, width: int) -> NDArray[np.int64]:
    """[rows, 1 + width]: the first column counts what stands for no expert."""
    _, rows, k = block.shape
    cell = np.repeat(np.arange(rows) * (width + 1) + 1, k).astype(np.min_scalar_type(-rows * (width + 1) - 1))
    flat, step = block.reshape(len(block), -1), max(2**17 // (rows * k), 4 * width // k)  # stays in the cache
    tally = np.zeros(rows * (width + 1), np.int64)
    for start in range(0, len(flat), step):
        tally += np.bincount((flat[start : start + step] + cell).ravel(), minlength=len(tally))
    return tally.reshape(rows, -1)


def _from_ids(
    name: str, recording: Recording, progress: Progress | None, skip: Mask | None = None
) -> tuple[Trace, Mask]:
    """Also marks the rows of the recording that lie in long runs of identical tokens."""
    assert recording.ids
    total, rows, k = recording.ids.shape
    if not 0 < rows * k <= MAX_IDS_PER_TOKEN or not total:
        raise InputError(f"its ids have shape {recording.ids.shape}. They must be [tokens, layers, k], and not empty.")
    if total > MAX_TOKENS:
        raise InputError(f"{total:,} tokens is over the limit of {MAX_TOKENS:,}. Keep a part of the trace.")
    experts = recording.experts if recording.slots is None else int(recording.slots.max()) + 1
    steps = int(np.clip(total // LEAST_STEP_TOKENS, 1, MAX_STEPS))
    step_tokens, counts = ceil(total / steps), zero_counts(steps, rows, experts or 1)
    runs, kept_runs = ceil(total / RUN_TOKENS), max(KEPT_IDS // (rows * k * RUN_TOKENS), 1)
    keeps_run = np.zeros(runs, bool)
    keeps_run[np.linspace(0, runs - 1, min(runs, kept_runs)).round().astype(np.int64)] = True
    ids: Ids = np.empty((min(total, kept_runs * RUN_TOKENS), rows, k), np.uint8)
    columns, masks, read, tokens, kept = np.zeros(k, bool), [], 0, 0, 0
    echoes, previous = np.zeros(total + 1, bool), b""
    for block, real in _real_tokens(recording, skip):
        masks.append(real)
        read += len(real)
        if progress:
            progress(read, total)
        if not len(block):
            continue
        if (width := int(block.max()) + 1) > counts.shape[2]:
            counts, narrow = zero_counts(steps, rows, width), counts
            counts[..., : narrow.shape[2]] = narrow
        for step in range(tokens // step_tokens, (tokens + len(block) - 1) // step_tokens + 1):
            part = block[max(step * step_tokens - tokens, 0) : (step + 1) * step_tokens - tokens]
            counts[step] += _tally(part, counts.shape[2])[:, 1:]
        echoes[tokens] = block[0].tobytes() == previous
        echoes[tokens + 1 : tokens + len(block)] = (block[1:] == block[:-1]).reshape(-1, rows * k).all(1)
        previous = block[-1].tobytes()
        gaps = block.dtype.kind == "i" and block.min() < 0
        columns |= (block.max(0) >= 0).any(0) if gaps else True
        if (gaps or width > 256) and ids.dtype == np.uint8:
            ids, narrow_ids = np.empty(ids.shape, np.int16), ids[:kept]
            ids[:kept] = narrow_ids
            del narrow_ids
        keep = keeps_run[(tokens + np.arange(len(block))) // RUN_TOKENS]
        ids[kept : kept + keep.sum()] = block if keep.all() else block[keep]
        tokens, kept = tokens + len(block), kept + int(keep.sum())

    notes = recording.notes
    if padding := total - tokens - (0 if skip is None else int(skip.sum())):
        notes += (f"{padding:,} padding or unused rows were left out.",)
    if kept < tokens:
        notes += (
            f"Loads count all {tokens:,} tokens of {name}. What needs single tokens uses {kept:,} of them, in runs of "
            f"{RUN_TOKENS:,} spread evenly over it.",
        )
    used = slice(0, max(int(np.flatnonzero(columns).max(initial=0)) + 1, min(recording.top_k or 1, k)))
    ragged = counts.sum() < tokens * rows * used.stop  # under expert choice, some tokens have more than top-k
    real = np.concatenate(masks)
    repeated = np.zeros(total, bool)
    repeated[real] = _in_long_runs(echoes[: tokens + 1])
    trace = Trace(
        name,
        counts[counts.any((1, 2))],
        recording.layer_ids,
        (ragged and recording.top_k) or used.stop,
        ids[:kept, :, used],
        _sequence_lengths(recording.seq_lens, real),
        notes,
        experts_stated=experts is not None,
        decoder_layers=recording.decoder_layers,
        dense_layers=recording.dense_layers,
        whole=(tokens, lambda: (block[..., used] for block, _ in _real_tokens(recording, skip)))
        if kept < tokens
        else None,
    )
    return trace, repeated


def _in_long_runs(echoes: Mask) -> Mask:
    """`echoes` marks the tokens that equal the one before, and has a spare False at its end."""
    starts, stops = np.flatnonzero(np.diff(echoes)).reshape(-1, 2).T
    lengths, marked = stops - starts + 1, np.zeros(len(echoes) - 1, bool)
    # A nearly collapsed router makes long runs by chance. Outside the longest run, neighbours are equal at least as
    # often as the commonest selection's share, squared.
    longest = lengths.max(initial=1)
    commonest = np.sqrt((echoes.sum() - longest + 1) / max(len(marked) - longest, 1))
    long = (lengths >= WARM_UP_TOKENS) & (len(marked) * commonest ** (lengths - 1) < CHANCE_RUNS)
    for start, stop in zip(starts[long], stops[long], strict=True):
        marked[start : stop + 1] = True
    return marked


def _sequence_lengths(stated: NDArray[np.int64] | None, real: Mask) -> NDArray[np.int64] | None:
    if stated is None:
        return None
    if stated.min(initial=0) < 0 or stated.sum() not in (len(real), real.sum()):
        raise InputError(
            f"seq_lens sums to {stated.sum():,}, but it holds {len(real):,} tokens. Check that it is whole."
        )
    lengths = stated[stated > 0]
    if stated.sum() > real.sum():
        lengths = np.add.reduceat(real, np.cumsum(lengths) - lengths, dtype=np.int64)
    return lengths[lengths > 0]


def _moe_rows(trace: Trace, model: Model | None) -> Trace:
    """Dense layers are stored as nothing, or as expert 0 alone."""
    totals, layer_ids = trace.counts.sum(0), np.array(trace.layer_ids or range(trace.layers))
    if not totals.any():
        raise InputError("it holds no routed token. Check that recording was on while requests or steps ran.")
    dense = ~totals[:, 1:].any(1)
    if dense.all():
        dense = ~totals.any(1)
    elif model and model.top_k == 1:  # where a collapsed layer looks the same
        moe = np.isin(layer_ids, model.moe_layer_ids) | (trace.layers == len(model.moe_layer_ids))
        dense &= ~(moe & totals.any(1))
    mtp = np.zeros_like(dense)
    if model and trace.layers - dense.sum() > len(model.moe_layer_ids):
        mtp = ~dense & (layer_ids >= model.layers) & (layer_ids < model.layers + model.mtp_layers)
    rows = np.flatnonzero(~dense & ~mtp)
    rows = rows[np.argsort(layer_ids[rows])]
    if np.array_equal(rows, np.arange(trace.layers)):
        return trace
    notes = trace.notes
    for left_out, why in ((dense, "dense layers, which hold no routing"), (mtp, "MTP layers")):
        if left_out.any():
            notes += (f"Left out as {why}: {', '.join(map(str, layer_ids[left_out]))}.",)
    whole = trace.whole
    return replace(
        trace,
        counts=trace.counts[:, rows],
        layer_ids=tuple(layer_ids[rows].tolist()),
        ids=None if trace.ids is None else _with_rows(trace.ids, rows),
        decoder_layers=trace.decoder_layers or (trace.layers if trace.layer_ids is None else None),
        dense_layers=tuple(sorted({*trace.dense_layers, *layer_ids[dense].tolist()})),
        whole=whole and (whole[0], lambda: (block[:, rows] for block in whole[1]())),
        notes=notes,
    )


def _with_rows(ids: Ids, rows: NDArray[np.int64]) -> Ids:
    """In place, since the ids may fill much of the memory allowed."""
    step = block_tokens(ids.shape)
    for start in range(0, len(ids), step):
        ids[start : start + step, : len(rows)] = ids[start : start + step].take(rows, axis=1)
    return ids[:, : len(rows)]
