"""ZIP files of one document and the uploads that it names, as a work file and a scenario with its traces are."""

import io
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

from moesim.base.errors import InputError
from moesim.dashboard.limits import check_limit
from moesim.dashboard.uploads import check_room, safe_name

MAX_BYTES = 200 * 10**6
"""Unpacked, so that whatever is saved can be uploaded."""
MAX_DOCUMENT_BYTES = 2**23
MAX_FILES = 8192


def check_sizes(document_bytes: int, files_bytes: list[int]) -> None:
    check_limit("bytes of scenarios in the ZIP file", document_bytes, MAX_DOCUMENT_BYTES)
    check_limit("uploads in the ZIP file", len(files_bytes), MAX_FILES)
    check_limit("bytes in the ZIP file", document_bytes + sum(files_bytes), MAX_BYTES)


def unpacked(content: bytes, document: str, refusal: str) -> tuple[str, dict[str, bytes]]:
    """The text of the file named `document`, and the uploads. `refusal` is said of anything but such a ZIP file."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            listed, first = [each for each in archive.infolist() if not each.is_dir()], archive.getinfo(document)
            check_sizes(first.file_size, [each.file_size for each in listed if each is not first])
            if any(each.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for each in listed):
                raise InputError(refusal)  # other methods unpack without regard to the stated size
            files = {each.filename: archive.open(each).read(each.file_size) for each in listed}
        text = files.pop(document).decode()
    except (zipfile.BadZipFile, zlib.error, KeyError, EOFError, RuntimeError, UnicodeDecodeError):
        raise InputError(refusal) from None
    for name in files:
        if len(parts := name.split("/")) != 2 or parts != [safe_name(part) for part in parts]:
            raise InputError(f"{name[-80:]!r} is no name of an upload, so {refusal}")
    return text, files


def add_uploads(folder: Path, files: Mapping[str, bytes]) -> None:
    """Nothing is written over. A file that is there may be a link to one of the server's."""
    new = {folder / name: content for name, content in files.items() if not (folder / name).exists()}
    for name, content in files.items():
        if folder / name not in new and (folder / name).read_bytes() != content:
            raise InputError(f"{name} differs from the file of that name here. Open it in a dashboard of its own.")
    check_room(folder, sum(map(len, new.values())))
    for path, content in new.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            file.write(content)
