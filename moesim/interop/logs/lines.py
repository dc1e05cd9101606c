"""Streams a log, and decodes only the lines that hold a marker."""

import gzip
import re
import sys
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np

from moesim.base.errors import InputError
from moesim.base.files import require_file

BLOCK_BYTES = 2**18  # stays in the cache while each marker is searched
MAX_LINE_BYTES = 2**15
_GZIP = b"\x1f\x8b"
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_RAY_REPEATS = re.compile(r" \[repeated \d+x across cluster\].*")


def blocks(path: Path) -> Iterator[bytes]:
    """Whole lines, and last whatever a running job has written of the next. A carriage return ends a line too."""
    require_file(path, sys.maxsize)
    held = bytearray()
    try:
        with path.open("rb") as file, suppress(EOFError):  # a gzip stream that is still being written has no end
            stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
            while piece := stream.read1(BLOCK_BYTES):
                held += piece.replace(b"\r", b"\n")
                if len(held) >= BLOCK_BYTES:
                    end = held.rfind(b"\n") + 1 or len(held)
                    yield bytes(held[:end])
                    del held[:end]
    except (OSError, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}. Check it.") from None
    yield bytes(held)


def marked_lines(
    block: bytes, markers: Iterable[bytes], wants_every_line: Callable[[], bool]
) -> Iterator[tuple[str, list[bytes]]]:
    """Lines with the markers that they hold. Each keeps its newline, so that one cut short can be told."""
    found = defaultdict(list)
    for marker in _possible(block, markers):
        at = block.find(marker)
        while at >= 0:
            found[block.rfind(b"\n", 0, at) + 1].append(marker)
            at = block.find(marker, _line_end(block, at))
    at = 0
    for marked in (*sorted(found), len(block)):
        while at <= marked and at < len(block):
            start = at if wants_every_line() else marked
            at = _line_end(block, start)
            if at > start:
                yield _plain(block[start : min(at, start + MAX_LINE_BYTES)]), found.get(start, [])


def _possible(block: bytes, markers: Iterable[bytes]) -> list[bytes]:
    """One pass notes which pairs of bytes the block has. That spares the search for most markers."""
    seen = np.zeros(2**16, np.uint8)
    seen[_pairs(block).astype(np.intp)] = 1
    is_seen = seen.tobytes().__getitem__
    return [marker for marker in markers if any(all(map(is_seen, pairs)) for pairs in _alignments(marker))]


@cache
def _alignments(marker: bytes) -> list[list[int]]:
    """Its pairs if it starts at an even place, and if at an odd one."""
    return [_pairs(marker).tolist(), _pairs(marker[1:]).tolist()]


def _pairs(text: bytes) -> np.ndarray:
    return np.frombuffer(text, np.uint16, len(text) // 2)


def _line_end(block: bytes, at: int) -> int:
    return block.find(b"\n", at) + 1 or len(block)


def _plain(line: bytes) -> str:
    return _RAY_REPEATS.sub("", _COLOUR.sub("", line.decode(errors="replace")))
