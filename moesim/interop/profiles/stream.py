"""A Chrome trace, plain or gzipped, decoded a chunk at a time so that its size does not matter."""

import codecs
import gzip
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import msgspec
from msgspec import Struct, field

from moesim.base.errors import InputError
from moesim.base.files import require_file

CHUNK_BYTES = 2**20
MAX_FILE_BYTES = 64 * 2**30
MAX_HEAD_BYTES = 16 * 2**20
MAX_UNDECODED_BYTES = 64 * 2**20  # one event, or all that stands after the events
CUTS_TRIED = 8
_OPENING = re.compile(rb'"traceEvents"\s*:\s*\[|\A\[(?=\s*\{\s*")')
_BETWEEN_OBJECTS = re.compile(rb"\}\s*,\s*(?=\{)")


class Arguments(Struct, gc=False):
    operator: int = field(default=0, name="External id")
    """Of the operator that launched a kernel."""
    collective: str = field(default="", name="Collective name")
    group: str | int = field(default="", name="Process Group Name")
    group_role: str = field(default="", name="Process Group Description")
    group_ranks: str | list[int] = field(default="", name="Process Group Ranks")
    group_size: int = field(default=0, name="Group size")


class Event(Struct, gc=False):
    """Times are in microseconds."""

    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str = 0
    ts: float = 0.0
    dur: float = 0.0
    args: Arguments | None = None


class Device(Struct):
    name: str = ""


class Distributed(Struct):
    rank: int | None = None
    world_size: int | None = None


class Chunk(Struct, rename="camel"):
    """Some of the events. The last chunk also holds what the file says besides."""

    trace_events: list[Event]
    device_properties: list[Device] = []
    distributed_info: Distributed | None = None


_EVENTS = msgspec.json.Decoder(list[Event], strict=False)
_WHOLE = msgspec.json.Decoder(Chunk, strict=False)


@contextmanager
def _blocks(path: Path) -> Iterator[Iterator[bytes]]:
    require_file(path, MAX_FILE_BYTES)
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield iter(lambda: file.read(CHUNK_BYTES), b"")
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {error}. Check that the file is whole, and its suffix.") from None


def _split_at_events(blocks: Iterator[bytes]) -> tuple[bytes, bytes] | None:
    """What stands before the first event, and the rest of that block. A large job's process groups fill several."""
    text = next(blocks, b"").removeprefix(codecs.BOM_UTF8).lstrip()
    while text[:1] in (b"{", b"[") and len(text) <= MAX_HEAD_BYTES:
        if opening := _OPENING.search(text):
            return text[: opening.end()], text[opening.end() :]
        if not (block := next(blocks, b"")):
            break
        text += block
    return None


def is_profile(path: Path) -> bool:
    with _blocks(path) as blocks:
        return bool(_split_at_events(blocks))


def read_chunks(path: Path) -> Iterator[Chunk]:
    with _blocks(path) as blocks:
        if not (split := _split_at_events(blocks)):
            raise InputError(f"{path} is not a PyTorch profile. Write one with the profiler's export_chrome_trace.")
        before, text = split
        try:
            for block in blocks:
                events, text = _leading_events(text)
                if len(text := text + block) > MAX_UNDECODED_BYTES:
                    break
                yield Chunk(events)
            is_bare = before == b"["
            yield Chunk(_EVENTS.decode(before + text)) if is_bare else _WHOLE.decode(before + text)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            cause = re.sub(r" \(byte \d+\)|\$[^`]*\[\d+\]", "", str(error))  # places count from the chunk's start
            raise InputError(
                f"{path} is damaged or cut short ({cause}). Wait until the profiler has written it, or copy it again."
            ) from None


def _leading_events(text: bytes) -> tuple[list[Event], bytes]:
    """And the rest. A cut inside a string or an event leaves invalid JSON, so a cut that decodes is between events."""
    for cut in islice(_cuts_from_the_end(text), CUTS_TRIED):
        try:
            return _EVENTS.decode(b"[" + text[: cut.start()] + b"}]"), text[cut.end() :]
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            continue
    return [], text


def _cuts_from_the_end(text: bytes) -> Iterator[re.Match[bytes]]:
    at = len(text)
    while (at := text.rfind(b"}", 0, at)) >= 0:
        if cut := _BETWEEN_OBJECTS.match(text, at):
            yield cut
