"""Each visitor's private folder of uploads, which a cookie finds again after a reload."""

import hashlib
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path

from moesim.base.errors import InputError

MAX_VISITOR_BYTES = 2**30
MAX_TOTAL_BYTES = 2**33
MAX_FILES = 1024
_ROOT = tempfile.TemporaryDirectory(prefix="moesim-")  # private to this user, and removed at exit
_SERVER_PATH = re.compile(re.escape(_ROOT.name) + r"[/\\]\w+[/\\](\w+-[0-9a-f]{8}[/\\](?=\w))?")


def folder_of(secret: str) -> Path:
    """It is made only when something is saved."""
    return Path(_ROOT.name) / hashlib.sha256(secret.encode()).hexdigest()


def without_server_paths(text: str) -> str:
    return _SERVER_PATH.sub("", text)


def _used_bytes(folder: Path) -> int:
    return sum(path.lstat().st_size for path in folder.rglob("*"))


def check_room(folder: Path, size: int) -> None:
    if _used_bytes(folder) + size > MAX_VISITOR_BYTES or _used_bytes(Path(_ROOT.name)) + size > MAX_TOTAL_BYTES:
        raise InputError("there is no room left for uploads. Restart the dashboard, or use the command line.")


def safe_name(name: str) -> str:
    return re.sub(r"[^\w.+-]", "_", re.split(r"[/\\]", name)[-1])[-60:].lstrip(".") or "file"


def save(folder: Path, kind: str, files: Mapping[str, bytes]) -> str:
    """Returns what a scenario calls them: the file, or the folder of several. Other contents get another name."""
    named = {safe_name(name): content for name, content in sorted(files.items())}
    if len(named) < len(files) or len(named) > MAX_FILES:
        raise InputError(f"upload at most {MAX_FILES:,} files at once, each with a name of its own.")
    check_room(folder, sum(map(len, named.values())))
    digest = hashlib.sha256()
    for content in named.values():
        digest.update(content)
    batch = f"{kind}-{digest.hexdigest()[:8]}"
    (folder / batch).mkdir(parents=True, exist_ok=True)
    for name, content in named.items():
        (folder / batch / name).write_bytes(content)
    return f"{batch}/{next(iter(named))}" if len(named) == 1 else batch
