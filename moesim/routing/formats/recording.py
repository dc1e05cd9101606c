"""What a reader hands over: a file's numbers as they stand, before any cleaning."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moesim.base.errors import InputError
from moesim.model.architecture import MAX_EXPERTS, MAX_LAYERS, Model
from moesim.routing.trace import Blocks, Ids, in_blocks

MAX_STREAMED_BYTES = 2**36
MAX_LOADED_BYTES = 2**30
MAX_COUNT_CELLS = 2**26


@dataclass(frozen=True)
class Hints:
    """What some files leave unsaid."""

    model: Model | None = None
    experts: int | None = None
    pp: int | None = None
    layout: tuple[str, ...] | None = None

    @property
    def known_experts(self) -> int | None:
        return self.experts or (self.model.experts if self.model else None)


@dataclass(frozen=True, eq=False)
class Stream:
    """An array that is read block by block along its first axis."""

    shape: tuple[int, ...]
    blocks: Blocks

    @classmethod
    def of(cls, *parts: Ids) -> "Stream":
        if len(shapes := {part.shape[1:] for part in parts}) > 1:
            raise InputError(
                f"its records differ in shape, {' and '.join(map(str, sorted(shapes)[:2]))}. Keep one model's."
            )
        shape = (sum(map(len, parts)), *parts[0].shape[1:])
        return cls(shape, lambda: chain.from_iterable(map(in_blocks, parts)))

    def load(self) -> Ids:
        return np.concatenate(list(self.blocks()))


@dataclass(frozen=True, eq=False)
class Recording:
    """Holds `counts` or `ids`. Rows may be dense layers, and tokens may be padding."""

    counts: NDArray[Any] | None = None
    """[steps, rows, experts]."""
    ids: Stream | None = None
    """[tokens, rows, k]; a negative id stands for no expert."""
    layer_ids: tuple[int, ...] | None = None
    experts: int | None = None
    top_k: int | None = None
    seq_lens: NDArray[np.int64] | None = None
    decoder_layers: int | None = None
    dense_layers: tuple[int, ...] = ()
    slots: Ids | None = None
    """[rows, slots]: the logical expert in each, where ids and counts are of physical slots."""
    pads_with_255: bool = False
    """In uint8 ids, 255 is -1 and not an expert."""
    is_own: bool = False
    """moesim wrote it, so its tokens are real ones or were kept on purpose."""
    notes: tuple[str, ...] = ()

    @property
    def rows(self) -> int:
        return (self.ids or numbers(self.counts, "the counts")).shape[1]

    def noting(self, *notes: str) -> "Recording":
        return replace(self, notes=self.notes + notes)


def check_size(what: str, size_bytes: int, limit_bytes: int = MAX_LOADED_BYTES) -> None:
    if size_bytes > limit_bytes:
        raise InputError(
            f"{what} takes {size_bytes / 2**30:,.1f} GiB, over the limit of {limit_bytes / 2**30:g} GiB. Record fewer "
            "steps, or save long traces as one [tokens, layers, k] array of ids in .npy or .npz."
        )


def check_files(paths: Sequence[Path], limit_bytes: int = MAX_LOADED_BYTES) -> None:
    check_size("it", sum(path.stat().st_size for path in paths), limit_bytes)


def zero_counts(steps: int, rows: int, experts: int) -> NDArray[np.float64]:
    if rows > MAX_LAYERS or experts > MAX_EXPERTS or steps * rows * experts > MAX_COUNT_CELLS:
        raise InputError(
            f"{steps:,} steps of {rows:,} layers of {experts:,} experts is over the limit of {MAX_LAYERS:,} layers, "
            f"{MAX_EXPERTS:,} experts or {MAX_COUNT_CELLS:,} counts. Check the order of its axes."
        )
    return np.zeros((steps, rows, experts))


def numbers(values: Any, what: str) -> NDArray[Any]:
    try:
        array = np.asarray(values)
    except ValueError:
        raise InputError(f"the rows of {what} differ in length. Check that the file is whole.") from None
    if array.dtype.kind not in "iuf" or (array.dtype.kind == "f" and not np.isfinite(array).all()):
        raise InputError(f"{what} holds something that is not a finite number. Check how it was written.")
    return array


def whole_numbers(values: Any, what: str) -> Ids:
    array = numbers(values, what)
    if array.dtype.kind != "f":
        return array
    if (array != array.round()).any() or np.abs(array).max(initial=0) > 2**53:
        raise InputError(f"{what} must be whole numbers. Save the chosen experts, and not their logits or weights.")
    return array.astype(np.int64)


def merge(parts: Sequence[Recording]) -> Recording:
    """Files of the same layers follow one another; those of different pipeline stages sit side by side."""
    if len({(part.ids is None, part.experts, part.top_k) for part in parts}) > 1:
        raise InputError("its files are of different kinds or models. Keep one trace in a folder.")
    stages: dict[tuple[int, ...] | None, list[Recording]] = {}
    for part in parts:
        stages.setdefault(part.layer_ids, []).append(part)
    joined = [_in_sequence(stage) for stage in stages.values()]
    merged = joined[0] if len(joined) == 1 else _side_by_side(joined)
    return replace(merged, notes=tuple(dict.fromkeys(note for part in parts for note in part.notes)))


def _in_sequence(parts: list[Recording]) -> Recording:
    first = parts[0]
    streams = [part.ids for part in parts if part.ids]
    counts = [part.counts for part in parts if part.counts is not None]
    if len({each.shape[1:] for each in streams} | {each.shape for each in counts}) > 1:
        raise InputError("its files differ in shape. Keep one trace in a folder.")
    if counts:
        return replace(first, counts=sum(counts[1:], counts[0].astype(float)))

    def blocks() -> Iterator[Ids]:
        return chain.from_iterable(stream.blocks() for stream in streams)

    lengths = [[part.ids.shape[0]] if part.seq_lens is None else part.seq_lens for part in parts if part.ids]
    shape = (sum(stream.shape[0] for stream in streams), *streams[0].shape[1:])
    return replace(first, ids=Stream(shape, blocks), seq_lens=np.concatenate(lengths))


def _side_by_side(stages: list[Recording]) -> Recording:
    streams = [stage.ids for stage in stages if stage.ids]
    if len(streams) < len(stages) or len({s.shape[0] for s in streams}) > 1 or not all(s.layer_ids for s in stages):
        raise InputError("its files hold different layers of different tokens. Check that every rank's file is there.")
    check_size("it", sum(int(np.prod(stream.shape)) for stream in streams))
    return replace(
        stages[0],
        ids=Stream.of(np.concatenate([stream.load() for stream in streams], axis=1)),
        layer_ids=tuple(layer for stage in stages for layer in stage.layer_ids or ()),
    )
