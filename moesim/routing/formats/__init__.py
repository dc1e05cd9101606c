"""Reads and writes routing traces.

A format is a function that returns a `Recording`, and a line in `READERS`. Dense layers, padding, physical ids and the
check against the model are handled once, after it.
"""

import zipfile
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from tokenize import TokenError
from typing import Any, NamedTuple

from moesim.base.errors import InputError
from moesim.base.files import atomic_output, check_output, note_reads
from moesim.model.architecture import MAX_EXPERTS
from moesim.model.layout import check_layout, parse_layout
from moesim.model.load import ModelSource, load_model
from moesim.routing.fit import fit_to_model
from moesim.routing.formats.cleaning import Progress, clean
from moesim.routing.formats.file_sets import files_of, rank_of
from moesim.routing.formats.numpy_files import NPY_MAGIC
from moesim.routing.formats.recording import Hints, Recording, merge
from moesim.routing.formats.slot_maps import with_slot_map
from moesim.routing.trace import Trace


class Reader(NamedTuple):
    function: str
    """`module.name` in this package, imported on first use."""
    suffixes: tuple[str, ...]
    marks: tuple[bytes, ...] = ()
    """Tell it from other formats of that suffix: one of them is in the file's first bytes."""
    takes_set: bool = False
    """It is given the files of all ranks at once, and not one by one."""


MEGATRON = Reader("megatron.read_megatron", (".jsonl",), (b'"pre_dispatch"', b'"tpe"'), takes_set=True)
READERS = (
    Reader("numpy_files.read_npz", (".npz",)),
    Reader("numpy_files.read_npy", (".npy",)),
    Reader("json_files.read_json", (".json",)),
    MEGATRON,
    Reader("json_files.read_json_lines", (".jsonl", ".ndjson")),
    Reader("torch_files.read_torch", (".pt", ".pth"), takes_set=True),
    Reader("tensorrt.read_safetensors", (".safetensors",), takes_set=True),
    Reader("csv_files.read_csv", (".csv", ".tsv")),
    Reader("tables.read_parquet", (".parquet",)),
)
OWN_WRITER = "numpy_files.write_npz"
WRITERS = {
    ".npz": OWN_WRITER,
    ".npy": "numpy_files.write_npy",
    ".json": "json_files.write_json",
    ".csv": "csv_files.write_csv",
    ".parquet": "tables.write_parquet",
}
SUFFIXES = tuple(dict.fromkeys(suffix for reader in READERS for suffix in reader.suffixes))
_SUFFIX_BY_MAGIC = {b"PK": ".npz", NPY_MAGIC: ".npy", b"PAR1": ".parquet", b"{": ".json", b"[": ".json"}
# What the libraries raise on a damaged file, or on one with other contents than its name promises.
_MALFORMED = (
    *(zipfile.BadZipFile, zlib.error, EOFError, ValueError, TypeError, LookupError, AttributeError, RuntimeError),
    *(OverflowError, SyntaxError, TokenError),
)


def _function(name: str) -> Callable[..., Any]:
    module, function = name.split(".")
    return getattr(import_module(f"{__name__}.{module}"), function)


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(4096)


def _reader_of(path: Path) -> Reader:
    head, suffix = _head(path), path.suffix.lower()
    if suffix not in SUFFIXES:
        suffix = next((known for magic, known in _SUFFIX_BY_MAGIC.items() if head.startswith(magic)), suffix)
    for reader in READERS:
        if suffix in reader.suffixes and (not reader.marks or any(mark in head for mark in reader.marks)):
            return reader
    if suffix in (".pkl", ".pickle") or head.startswith(b"\x80"):
        raise InputError("it is a pickle, which could run code when loaded. Save the arrays as .npz or .safetensors.")
    raise InputError(f"it is not in a known trace format. Traces end in {', '.join(SUFFIXES)}.")


def trace_files(path: str | Path) -> list[Path]:
    """The files that `read_trace` reads for this path."""
    files = files_of(Path(path).expanduser(), SUFFIXES)
    note_reads(files)
    return files


def _recording(files: Sequence[Path], hints: Hints) -> Recording:
    empty = [file for file in files if not _head(file).strip()]
    reader = next((_reader_of(file) for file in files if file not in empty), None)
    # A Megatron rank whose stage has no MoE layer logs nothing.
    if reader is None or (empty and reader is not MEGATRON):
        raise InputError(f"{empty[0].name if len(files) > 1 else 'it'} is empty. Record or copy it again.")
    read = _function(reader.function)
    if (hints.pp or hints.layout) and reader is not MEGATRON:
        raise InputError("pp and layout apply only to Megatron's logs. Leave them out.")
    if reader.takes_set:
        recording = read(files, hints)
    else:
        recording = read(files[0], hints) if len(files) == 1 else merge([read(file, hints) for file in files])
    ranks = {rank for rank in map(rank_of, files) if rank is not None}
    if len(files) > 1:
        recording = recording.noting(f"{len(files):,} files were read together, from {files[0].name}.")
    if ranks and len(ranks) <= max(ranks):
        recording = recording.noting(f"Files of only {len(ranks):,} of ranks 0 to {max(ranks):,} are there.")
    return replace(recording, experts=hints.experts) if hints.experts else recording


def read_trace(
    path: str | Path,
    model: ModelSource | None = None,
    *,
    experts: int | None = None,
    pp: int | None = None,
    layout: str | Sequence[str] | None = None,
    slot_map: str | Path | None = None,
    drop_repeats: bool = True,
    progress: Progress | None = None,
) -> Trace:
    """Read a file, a folder of per-rank files, or the set that one such file belongs to.

    With a `model`, another model's trace is an error. `experts` is their number, for files that hold only ids. `pp` and
    `layout` describe the run that wrote a Megatron log. `slot_map` is the placement under which slots were counted.
    Long runs of identical tokens, which warm-up passes leave, are left out unless `drop_repeats` is False.
    """
    path, known = Path(path).expanduser(), None if model is None else load_model(model)
    if experts is not None and not 1 <= experts <= MAX_EXPERTS:
        raise InputError(f"experts = {experts}. Choose 1 to {MAX_EXPERTS:,}.")
    if pp is not None and pp < 1:
        raise InputError(f"pp = {pp}. Give the number of pipeline ranks, 1 or more.")
    stages = parse_layout(layout) if isinstance(layout, str) else tuple(layout) if layout else None
    if stages and known:
        check_layout(stages, known)
    try:
        recording = _recording(trace_files(path), Hints(known, experts, pp, stages))
        if slot_map:
            recording = with_slot_map(recording, Path(slot_map), known)
        trace = clean(path.resolve().name, recording, known, drop_repeats, progress)
    except InputError as error:
        raise InputError(str(error) if str(error).startswith(str(path)) else f"{path}: {error}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}.") from None
    except _MALFORMED as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error).partition("\n")[0][:150]
        raise InputError(f"{path} is damaged or not a trace ({cause}). Check that it is whole.") from error
    return fit_to_model(trace, known) if known else trace


def check_trace_output(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Call it before long work."""
    check_output(path, inputs)
    if path.suffix.lower() in SUFFIXES and path.suffix.lower() not in WRITERS:
        raise InputError(f"{path}: {path.suffix} is read but not written. Choose from: {', '.join(WRITERS)}.")


def write_trace(trace: Trace, path: str | Path, inputs: Iterable[Path] = ()) -> None:
    """The suffix chooses the format; any other name gets moesim's own. `inputs` are never replaced."""
    path = Path(path).expanduser()
    check_trace_output(path, inputs)
    with atomic_output(path) as scratch:
        _function(WRITERS.get(path.suffix.lower(), OWN_WRITER))(trace, scratch)
