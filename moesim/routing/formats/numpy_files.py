""".npy and .npz, which is also moesim's own container. Ids are streamed, so that their size does not matter."""

import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from math import prod
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from moesim.base.errors import InputError
from moesim.routing.formats.arrays import VERSION, VERSION_KEY, from_bare, from_named
from moesim.routing.formats.recording import MAX_STREAMED_BYTES, Hints, Recording, Stream, check_size
from moesim.routing.trace import BLOCK_IDS, Ids, Trace, block_tokens

NPY_MAGIC = b"\x93NUMPY"
# Real routing packs up to about 30 times, as int64. Far beyond that an archive holds nothing but a way to waste time.
MAX_EXPANSION = 200
SMALL_BYTES = 2**28

Opener = Callable[[], AbstractContextManager[IO[bytes]]]


def open_array(opener: Opener, size_bytes: int) -> Any:
    """A `Stream` of a three-dimensional array, and any other array whole. Objects, which are pickled, are an error."""
    with opener() as file:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, fortran, dtype = read_header(file)
        start, needed = file.tell(), prod(shape) * dtype.itemsize
        if dtype.hasobject:
            raise InputError("it holds pickled Python objects, which could run code. Save plain arrays of numbers.")
        check_size("its array", needed, MAX_STREAMED_BYTES)
        if start + needed > size_bytes:
            raise InputError(f"it is cut short: {size_bytes - start:,} of {needed:,} bytes. Copy or record it again.")
        if len(shape) != 3 or fortran or not needed or dtype.kind not in "iuf" or prod(shape[1:]) > BLOCK_IDS:
            check_size("an array that cannot be read in parts", needed)
            return np.frombuffer(file.read(needed), dtype).reshape(shape, order="F" if fortran else "C")[()]

    def blocks() -> Iterator[Ids]:
        step = block_tokens(shape)
        with opener() as file:
            file.read(start)
            for first in range(0, shape[0], step):
                tokens = min(step, shape[0] - first)
                yield np.frombuffer(file.read(tokens * needed // shape[0]), dtype).reshape(tokens, *shape[1:])

    return Stream(shape, blocks)


def read_npy(path: Path, hints: Hints) -> Recording:
    return from_bare(open_array(lambda: path.open("rb"), path.stat().st_size), hints)


def checked_members(path: Path, limit_bytes: int) -> list[zipfile.ZipInfo]:
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    unpacked = sum(member.file_size for member in members)
    check_size("unpacked, it", unpacked, limit_bytes)
    if unpacked > max(MAX_EXPANSION * path.stat().st_size, SMALL_BYTES):
        raise InputError(
            f"it unpacks to {unpacked / 2**20:,.0f} MiB, over the limit of {MAX_EXPANSION} times its size. Check that "
            "it holds real routing."
        )
    return members


@contextmanager
def _open_member(path: Path, member: zipfile.ZipInfo) -> Iterator[IO[bytes]]:
    with zipfile.ZipFile(path) as archive, archive.open(member) as file:
        yield file


class _Archive(Mapping[str, Any]):
    def __init__(self, path: Path) -> None:
        members = checked_members(path, MAX_STREAMED_BYTES)
        self.path, self.members = path, {m.filename[:-4]: m for m in members if m.filename.endswith(".npy")}

    def __getitem__(self, key: str) -> Any:
        member = self.members[key]
        return open_array(partial(_open_member, self.path, member), member.file_size)

    def __iter__(self) -> Iterator[str]:
        return iter(self.members)

    def __len__(self) -> int:
        return len(self.members)


def read_npz(path: Path, hints: Hints) -> Recording:
    return from_named(_Archive(path), hints)


def description(trace: Trace) -> dict[str, Any]:
    """The keys that stand beside the ids or counts in what moesim writes."""
    fields = {
        VERSION_KEY: VERSION,
        "num_experts": trace.experts if trace.experts_stated else None,
        "top_k": trace.top_k,
        "layer_ids": trace.layer_ids,
        "decoder_layers": trace.decoder_layers,
        "dense_layers": trace.dense_layers or None,
    }
    return {key: value for key, value in fields.items() if value is not None}


def _write_ids(trace: Trace, file: IO[bytes]) -> None:
    assert trace.ids is not None
    complete = trace.counts.sum() == (trace.tokens or 0) * prod(trace.ids.shape[1:])
    dtype = np.dtype(np.uint8 if trace.experts <= 256 and complete else "<i2")
    shape = (trace.tokens, *trace.ids.shape[1:])
    npy.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": shape})
    for block in trace.blocks():
        ids = block if complete else np.where(block < trace.experts, block.astype(dtype), -1)
        file.write(ids.astype(dtype, copy=False).tobytes())


def write_npz(trace: Trace, path: Path) -> None:
    arrays = description(trace) | ({"logical_count": trace.counts} if trace.ids is None else {})
    if trace.seq_lens is not None:
        arrays["seq_lens"] = trace.seq_lens
    # Deflating gigabytes would take minutes, and slow every later read.
    with zipfile.ZipFile(path, "w", zipfile.ZIP_STORED if trace.whole else zipfile.ZIP_DEFLATED, True, 3) as archive:
        for key, value in arrays.items():
            with archive.open(f"{key}.npy", "w") as file:
                npy.write_array(file, np.asarray(value), allow_pickle=False)
        if trace.ids is not None:
            with archive.open("topk_ids.npy", "w", force_zip64=True) as file:
                _write_ids(trace, file)


def write_npy(trace: Trace, path: Path) -> None:
    with path.open("wb") as file:
        if trace.ids is None:
            np.save(file, trace.counts[0] if len(trace.counts) == 1 else trace.counts)
        else:
            _write_ids(trace, file)
