"""A visitor's work as one ZIP file: `work.json` and the uploads. Opening it computes its figures again."""

import io
import json
import re
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from moesim.base.documents import parse_json
from moesim.base.errors import InputError
from moesim.base.schema import Record, parse
from moesim.dashboard.limits import check_limit
from moesim.dashboard.serving_visit import ServingVisit
from moesim.dashboard.store import MAX_PINS, PIN_NAMES
from moesim.dashboard.tasks.task import task_named
from moesim.dashboard.uploads import check_room, safe_name
from moesim.dashboard.visit import Visit
from moesim.results.simulate import simulate
from moesim.scenario.scenario import from_document
from moesim.scenario.serving import serving_from_document
from moesim.scenario.written import is_serving

NAME = "moesim-work.zip"
INDEX = "work.json"
MAX_BYTES = 200 * 10**6
"""Unpacked, so that whatever is saved can be uploaded."""
MAX_INDEX_BYTES = 2**23
MAX_FILES = 8192
MAX_JOBS = 16
_NOT_ONE = f"this is not a whole work file. Choose a {NAME} that Save work wrote."
Document = dict[str, Any]


class Work(NamedTuple):
    training: Visit
    serving: ServingVisit


class SavedJob(Record):
    task: str
    options: Document
    scenario: Document | None = None
    led_to: list[Document] = Field([])


class Index(Record):
    version: Literal[1]
    scenario: Document
    serving: Document
    pins: dict[Annotated[str, Field(pattern=f"^[{PIN_NAMES}]$")], Document] = Field({}, max_length=MAX_PINS)
    jobs: list[SavedJob] = Field([], max_length=MAX_JOBS)
    documents: dict[str, Document] = Field({})
    own: dict[str, dict[str, str | Document]] = Field({})


def _index(work: Work) -> Index:
    store = work.training.store
    jobs = [store.finished(kind) if job.error else job for kind, job in list(store.jobs.items())]
    return Index(
        version=1,
        scenario=work.training.scenario.document,
        serving=work.serving.scenario.document,
        pins={name: pin.scenario.document for name, pin in store.pins.items()},
        jobs=[
            SavedJob(
                task=type(job.task).__name__,
                options=job.task.given(),
                scenario=job.scenario and job.scenario.document,
                led_to=job.led_to,
            )
            for job in filter(None, jobs)
        ],
        documents=store.documents,
        own=store.kept.get("own", {}),
    )


def _contents(work: Work) -> tuple[str, list[Path]]:
    """The index, and the uploads that it names."""
    index = json.dumps(_index(work).model_dump(mode="json"), indent=1)
    named = set(re.findall(r'"([\w-]+)["/]', index))
    return index, sorted(path for path in work.training.folder.glob("*/*") if path.parent.name in named)


def _check_sizes(index_bytes: int, files_bytes: list[int]) -> None:
    check_limit("bytes of scenarios in the work file", index_bytes, MAX_INDEX_BYTES)
    check_limit("uploads in the work file", len(files_bytes), MAX_FILES)
    check_limit("bytes in the work file", index_bytes + sum(files_bytes), MAX_BYTES)


def check_saving(work: Work) -> None:
    index, files = _contents(work)
    _check_sizes(len(index), [path.stat().st_size for path in files])


def saved(work: Work) -> bytes:
    index, files = _contents(work)
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr(INDEX, index)
        for path in files:
            archive.write(path, path.relative_to(work.training.folder))
    return packed.getvalue()


def _unpacked(content: bytes) -> tuple[Index, dict[str, bytes]]:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            listed = [each for each in archive.infolist() if not each.is_dir()]
            _check_sizes(
                archive.getinfo(INDEX).file_size,
                [each.file_size for each in listed if each is not archive.getinfo(INDEX)],
            )
            if any(each.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for each in listed):
                raise InputError(_NOT_ONE)  # other methods unpack without regard to the stated size
            files = {each.filename: archive.open(each).read(each.file_size) for each in listed}
        index = files.pop(INDEX).decode()
    except (zipfile.BadZipFile, zlib.error, KeyError, EOFError, RuntimeError, UnicodeDecodeError):
        raise InputError(_NOT_ONE) from None
    for name in files:
        if len(parts := name.split("/")) != 2 or parts != [safe_name(part) for part in parts]:
            raise InputError(f"{name[-80:]!r} is no name of an upload, so {_NOT_ONE}")
    return parse(Index, parse_json(index, INDEX), INDEX), files


def _add_uploads(folder: Path, files: Mapping[str, bytes]) -> None:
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


def _scenario(document: Document | None, folder: Path) -> Any:
    return document and (serving_from_document if is_serving(document) else from_document)(document, folder)


def restore(work: Work, content: bytes) -> None:
    """Call it inside `attempt`. It adds to the work in hand, and all is checked before any of that changes."""
    (visit, serving), (index, files) = work, _unpacked(content)
    _add_uploads(visit.folder, files)
    store = visit.store
    visit.checked(index.scenario)
    serving.checked(index.serving)
    tasks = [parse(task_named(job.task), job.options, job.task) for job in index.jobs]
    scenarios = [_scenario(job.scenario, visit.folder) for job in index.jobs]
    pins = {name: simulate(visit.checked(document)) for name, document in index.pins.items()}
    pins = {name: pin for name, pin in pins.items() if not store.is_pinned(pin)}
    if (extra := len(pins) + len(store.pins) - MAX_PINS) > 0:
        raise InputError(f"there is no room for its {len(pins)} pinned plans. Unpin {extra}, and open it again.")

    visit.adopt(index.scenario)
    serving.adopt(index.serving)
    for name, pin in sorted(pins.items(), key=lambda each: each[0] in store.pins):
        store.pin(pin, name)
    store.documents |= index.documents
    for field, entries in index.own.items():
        store.remember(field, entries)
    store.settings.clear()  # so that the controls show the options of the file's jobs
    for job, task, scenario in zip(index.jobs, tasks, scenarios, strict=True):
        store.start(task, scenario).led_to = job.led_to
