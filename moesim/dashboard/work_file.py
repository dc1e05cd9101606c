"""A visitor's work as one ZIP file: `work.json` and the uploads. Opening it computes its figures again."""

import io
import json
import re
import zipfile
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from moesim.base.documents import parse_json
from moesim.base.errors import InputError
from moesim.base.schema import Record, parse
from moesim.dashboard.archives import add_uploads, check_sizes, unpacked
from moesim.dashboard.serving_visit import ServingVisit
from moesim.dashboard.store import MAX_PINS, PIN_NAMES
from moesim.dashboard.tasks.task import task_named
from moesim.dashboard.visit import Visit
from moesim.results.simulate import simulate
from moesim.scenario.scenario import from_document
from moesim.scenario.serving import serving_from_document
from moesim.scenario.written import is_serving

NAME = "moesim-work.zip"
INDEX = "work.json"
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
    jobs = [store.finished(kind) if job.error else job for kind, job in list(store.jobs.items()) if kind.is_saved]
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


def check_saving(work: Work) -> None:
    index, files = _contents(work)
    check_sizes(len(index), [path.stat().st_size for path in files])


def saved(work: Work) -> bytes:
    index, files = _contents(work)
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr(INDEX, index)
        for path in files:
            archive.write(path, path.relative_to(work.training.folder))
    return packed.getvalue()


def _scenario(document: Document | None, folder: Path) -> Any:
    return document and (serving_from_document if is_serving(document) else from_document)(document, folder)


def restore(work: Work, content: bytes) -> None:
    """Call it inside `attempt`. It adds to the work in hand, and all is checked before any of that changes."""
    (visit, serving), (text, files) = work, unpacked(content, INDEX, _NOT_ONE)
    index = parse(Index, parse_json(text, INDEX), INDEX)
    add_uploads(visit.folder, files)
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
