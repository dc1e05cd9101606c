"""Reading and writing users' files: where names lead, size limits, atomic output."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from moesim.base.errors import InputError

MAX_DOCUMENT_BYTES = 2**20
_CONFINED_TO: ContextVar[Path | None] = ContextVar("confined_to", default=None)
_READ: ContextVar[list[Path] | None] = ContextVar("read", default=None)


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
    """Collects the text files that the block reads, so that no output replaces one."""
    read: list[Path] = []
    token = _READ.set(read)
    try:
        yield read
    finally:
        _READ.reset(token)


def is_confined() -> bool:
    return _CONFINED_TO.get() is not None


def locate(name: str | Path, folder: Path) -> Path:
    """The path that a name in one of `folder`'s files stands for. A refusal does not tell whether it exists."""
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


def read_text(path: Path, limit_bytes: int = MAX_DOCUMENT_BYTES) -> str:
    require_file(path, limit_bytes)
    if (read := _READ.get()) is not None:
        read.append(path.absolute())
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def check_output(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Refuse an output that is one of `inputs` or cannot be created. Call it before long work."""
    if path.exists() and any(source.exists() and path.samefile(source) for source in inputs):
        raise InputError(f"{path} is an input of this command. Choose another name for the output.")
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a plain file. Give a file name.")
    if not path.parent.is_dir():
        raise InputError(f"{path} cannot be written: there is no folder {path.parent}. Create it first.")


@contextmanager
def atomic_output(path: Path, inputs: Iterable[Path] = ()) -> Iterator[Path]:
    """A scratch path that becomes `path` only if the block finishes."""
    check_output(path, inputs)
    scratch = path.with_name(f".{os.getpid()}.{path.name}")
    try:
        yield scratch
        scratch.replace(path)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.") from None
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str, inputs: Iterable[Path] = ()) -> None:
    with atomic_output(path, inputs) as scratch:
        scratch.write_text(text, encoding="utf-8")
