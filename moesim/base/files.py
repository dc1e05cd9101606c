"""Reading and writing users' files: where names lead, size limits, and output that never loses a file."""

import os
import shutil
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from moesim.base.errors import InputError

MAX_DOCUMENT_BYTES = 2**20
_CONFINED_TO: ContextVar[Path | None] = ContextVar("confined_to", default=None)
_READS: ContextVar[tuple[list[Path], ...]] = ContextVar("reads", default=())


@dataclass
class _Command:
    inputs: list[Path]
    may_overwrite: dict[Path, bool] = field(default_factory=dict)
    """For each output that it has reserved."""


_COMMAND: ContextVar[_Command | None] = ContextVar("command", default=None)


def shipped(folder: str) -> Path:
    """`topologies`, `validation` or `examples`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / "_data" / folder if (package / "_data").is_dir() else package.parent / folder


@contextmanager
def confined_to(folder: Path) -> Iterator[None]:
    """For input from strangers: in this thread, a name may lead to a preset or into `folder`, and nowhere else."""
    token = _CONFINED_TO.set(folder.absolute())
    try:
        yield
    finally:
        _CONFINED_TO.reset(token)


@contextmanager
def noting_reads() -> Iterator[list[Path]]:
    """Collects the files that the block reads, so that no output replaces one."""
    read: list[Path] = []
    token = _READS.set((*_READS.get(), read))
    try:
        yield read
    finally:
        _READS.reset(token)


@contextmanager
def running_command() -> Iterator[None]:
    """Within it, an output named to `reserve_output` is kept apart from every file that is read, before or after."""
    with noting_reads() as inputs:
        token = _COMMAND.set(_Command(inputs))
        try:
            yield
        finally:
            _COMMAND.reset(token)


def note_reads(paths: Sequence[Path]) -> None:
    """`require_file` and `read_text` call it. A reader that uses neither must call it itself."""
    for read in _READS.get():
        read += map(Path.absolute, paths)
    if command := _COMMAND.get():
        for output in command.may_overwrite:
            _require_distinct(output, paths)


def is_confined() -> bool:
    return _CONFINED_TO.get() is not None


def locate(name: str | Path, folder: Path) -> Path:
    """The path that a name in one of `folder`'s files stands for. The error does not tell whether it exists."""
    if (allowed := _CONFINED_TO.get()) is None:
        return folder / os.path.expanduser(name)
    path = Path(os.path.abspath(folder / name))
    if allowed not in path.parents:
        raise InputError(f"{str(name)[-80:]!r} is neither a preset nor an uploaded file. Pick a preset, or upload it.")
    return path


def require_file(path: Path, limit_bytes: int) -> None:
    if not os.path.isfile(path):
        raise InputError(f"{path}: {'is not a file' if os.path.exists(path) else 'no such file'}. Check the path.")
    if (size := path.stat().st_size) > limit_bytes:
        raise InputError(
            f"{path}: {size / 2**20:,.1f} MiB is over the limit of {limit_bytes / 2**20:,.0f} MiB for this kind of "
            "file. Check that it is the right file."
        )
    note_reads([path])


def read_text(path: Path, limit_bytes: int = MAX_DOCUMENT_BYTES) -> str:
    require_file(path, limit_bytes)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def is_stream(path: Path) -> bool:
    """A pipe or a terminal: it holds nothing to lose, and is written in place."""
    return path.is_fifo() or path.is_char_device()


def _require_distinct(output: Path, inputs: Iterable[Path]) -> None:
    if os.path.exists(output) and any(os.path.exists(each) and output.samefile(each) for each in inputs):
        raise InputError(f"{output} is an input of this command. Choose another name for the output.")


@contextmanager
def _explaining_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror or error}.") from None


def check_output(path: Path, inputs: Iterable[Path] = (), overwrite: bool = True) -> None:
    """Raise unless `path` may be written. Call it before long work. An input or a read-only file never may."""
    if (command := _COMMAND.get()) and path in command.may_overwrite:
        inputs, overwrite = [*inputs, *command.inputs], command.may_overwrite[path]
    _require_distinct(path, inputs)
    with _explaining_failure(path):
        if is_stream(path):
            return
        with suppress(FileNotFoundError):
            mode = path.stat().st_mode
            if not stat.S_ISREG(mode):
                raise InputError(f"{path} is not a plain file. Give a file name.")
            if not mode & 0o222 or not os.access(path, os.W_OK):  # the system would let root write it
                raise InputError(f"{path} is read-only. Choose another name, or make it writable.")
            if not overwrite:
                raise InputError(f"{path} already exists. Choose another name, or replace it with --overwrite.")
        if not (folder := path.resolve().parent).is_dir():
            raise InputError(f"{path} cannot be written: there is no folder {folder}. Create it first.")
        TemporaryDirectory(prefix=".moesim-", dir=folder).cleanup()  # only trying tells of quotas and mounts


def reserve_output(path: Path | None, overwrite: bool, inputs: Iterable[Path] = ()) -> None:
    """What a command calls first, with its output and --overwrite. The same rules hold again when it writes."""
    if path is None:
        if overwrite:
            raise InputError("--overwrite needs an output file. Name one, or leave the option out.")
        return
    if command := _COMMAND.get():
        command.may_overwrite[path] = overwrite
    check_output(path, inputs, overwrite)


@contextmanager
def atomic_output(path: Path, inputs: Iterable[Path] = ()) -> Iterator[Path]:
    """A scratch path whose contents reach `path` only if the block finishes. A symlink stays, and leads to them."""
    check_output(path, inputs)
    target = None if is_stream(path) else path.resolve()
    with _explaining_failure(path), TemporaryDirectory(prefix=".moesim-", dir=target and target.parent) as folder:
        yield (scratch := Path(folder, path.name))
        if target is None:
            with scratch.open("rb") as finished, path.open("wb") as stream:
                shutil.copyfileobj(finished, stream)
            return
        if target.exists():
            with suppress(PermissionError):  # only root may give a file away, but its group can often be kept
                shutil.chown(scratch, group=target.stat().st_gid)
                shutil.chown(scratch, user=target.stat().st_uid)
            shutil.copymode(target, scratch)
        scratch.replace(target)


def write_text(path: Path, text: str, inputs: Iterable[Path] = ()) -> None:
    with atomic_output(path, inputs) as scratch:
        scratch.write_text(text, encoding="utf-8")
