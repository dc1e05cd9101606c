"""A visitor's work. All tabs of one browser share it, and a cookie finds it again after a reload."""

import pickle
import shutil
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from moesim.dashboard.jobs import Job
from moesim.dashboard.tasks.task import Task
from moesim.dashboard.worker import packed
from moesim.results.result import Result

KEPT_S = 24 * 3600
MAX_PINS = 6
PIN_NAMES = ascii_uppercase[:MAX_PINS]


@dataclass
class Store:
    folder: Path
    pins: dict[str, Result] = field(default_factory=dict)
    """By letter, which a pin keeps when others go."""
    jobs: dict[type[Task], Job] = field(default_factory=dict)
    """The last that was started of each kind."""
    documents: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Plain data that a page keeps under a name of its own, and checks when it reads it. A work file holds it."""
    kept: dict[str, Any] = field(default_factory=dict)
    """A work file holds only `own`: the visitor's models, clusters, traces and placements, by field and label."""
    settings: dict[str, Any] = field(default_factory=dict)
    """What controls outside the scenario were set to, by key."""
    histories: dict[type, list[Any]] = field(default_factory=dict)
    """By kind of scenario: that of the tab that was used last, ending in the scenario that it shows."""
    long_links: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Scenarios that are too long for a URL, by what stands for them there."""
    seen_s: float = 0.0
    _replaced: dict[type[Task], Job] = field(default_factory=dict)

    def start(self, task: Task, scenario: Any) -> Job:
        """It replaces a job of its kind that still runs. An earlier result stays until there is a new one."""
        kind, job = type(task), Job(task, scenario, self.folder)
        if last := self.jobs.get(kind):
            last.cancel()
        if finished := self.finished(kind):
            self._replaced[kind] = finished
        self.jobs[kind] = job
        return job

    def finished(self, kind: type[Task]) -> Job | None:
        """The last job of that kind that gave a result."""
        if (job := self.jobs.get(kind)) and job.has_result:
            return job
        return self._replaced.get(kind)

    def active(self) -> list[Job]:
        return [job for job in list(self.jobs.values()) if not job.ended.is_set()]

    def pin(self, result: Result, preferred: str = PIN_NAMES[0]) -> None:
        free = [name for name in (preferred, *PIN_NAMES) if name not in self.pins]
        if free and not self.is_pinned(result):
            self.pins = dict(sorted({**self.pins, free[0]: pickle.loads(packed(result))}.items()))  # without its caches

    def unpin(self, name: str) -> None:
        self.pins = {each: pin for each, pin in self.pins.items() if each != name}

    def is_pinned(self, result: Result) -> bool:
        return any(each.scenario == result.scenario for each in self.pins.values())

    def remember(self, field: str, entries: Mapping[str, Any]) -> None:
        self.kept.setdefault("own", {}).setdefault(field, {}).update(entries)


_STORES: dict[Path, Store] = {}
_LOCK = threading.Lock()


def store_of(folder: Path) -> Store:
    """Asking for it counts as a visit. Work that has had none for a day is dropped."""
    with _LOCK:
        store = _STORES.setdefault(folder, Store(folder))
        store.seen_s = time.time()
        for other in [each for each in _STORES.values() if store.seen_s - each.seen_s > KEPT_S]:
            shutil.rmtree(other.folder, ignore_errors=True)
            del _STORES[other.folder]
        return store
