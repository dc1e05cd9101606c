"""Tasks at work in worker processes. A job belongs to no page, so it goes on while its visitor is elsewhere."""

import os
import pickle
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import moesim
from moesim.base.errors import InputError
from moesim.dashboard import limits
from moesim.dashboard.tasks.task import Task
from moesim.dashboard.worker import send
from moesim.search.workers import WORKER_ENV

CANCELLED = "it was cancelled."
Worker = subprocess.Popen[bytes]
_CHANGE = threading.Condition()
"""Held to change the lists below, or a job's state."""
_waiting: list["Job"] = []
_running: list["Job"] = []
_idle: list[Worker] = []
"""Kept, because starting one takes over a second."""


def _worker() -> Worker:
    while _idle:
        if (worker := _idle.pop()).poll() is None:
            return worker
    path = os.pathsep.join(filter(None, (str(Path(moesim.__file__).parents[1]), os.environ.get("PYTHONPATH"))))
    return subprocess.Popen(
        [sys.executable, "-m", "moesim.dashboard.worker"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | WORKER_ENV | {"PYTHONPATH": path},
        start_new_session=True,  # Ctrl-C is for the server
    )


class Job:
    """It starts at once, or when its turn comes. Then it ends with a `value` or an `error`."""

    def __init__(self, task: Task, scenario: Any, folder: Path) -> None:
        self.task, self.scenario, self.folder = task, scenario, folder
        self.share, self.line = 0.0, ""
        self.value: Any = None
        self.error = ""
        self.led_to: list[dict[str, Any]] = []
        """The scenarios that came of using its result, for which it still holds."""
        self.ended = threading.Event()
        self._worker: Worker | None = None
        with _CHANGE:
            if len(_waiting) >= limits.MAX_WAITING_JOBS:
                raise InputError("the server is busy with other long jobs. Try again in a minute.")
            _waiting.append(self)
        threading.Thread(target=self._work, daemon=True).start()

    @property
    def is_waiting(self) -> bool:
        return self in _waiting

    @property
    def has_result(self) -> bool:
        return self.ended.is_set() and not self.error

    def cancel(self, why: str = CANCELLED) -> None:
        with _CHANGE:
            if not self.ended.is_set():
                self.error = why
                if self._worker:
                    self._worker.kill()
                if self.is_waiting:
                    _waiting.remove(self)
                self.ended.set()
                _CHANGE.notify_all()

    def _has_its_turn(self) -> bool:
        waiting, running = (
            [job for job in jobs if job.task.is_quick == self.task.is_quick] for jobs in (_waiting, _running)
        )
        return waiting[0] is self and len(running) < limits.MAX_RUNNING_JOBS

    def _work(self) -> None:
        with _CHANGE:
            _CHANGE.wait_for(lambda: self.error or self._has_its_turn())
            if self.error:
                return
            _waiting.remove(self)
            _running.append(self)
            _CHANGE.notify_all()
        overtime = f"it was stopped at the dashboard's limit of {limits.LONG_S:g} s. Ask for less."
        alarm = threading.Timer(limits.LONG_S, self.cancel, [overtime])
        alarm.daemon = True
        alarm.start()
        try:
            with suppress(EOFError, OSError, pickle.UnpicklingError):
                self._converse()
        finally:
            alarm.cancel()
            self.cancel("its process ended early, perhaps for lack of memory. Ask for less.")
            if self._worker:
                self._worker.communicate()  # closes its pipes, and leaves no zombie
            with _CHANGE:
                _running.remove(self)
                _CHANGE.notify_all()

    def _converse(self) -> None:
        with _CHANGE:
            if self.error:
                return None
            worker = self._worker = _worker()
        assert worker.stdin and worker.stdout
        send(worker.stdin, self.task, self.scenario, self.folder)
        while True:
            match pickle.load(worker.stdout):
                case "share", share:
                    self.share = share
                case "line", line:
                    self.line = line
                case "value", value:
                    return self._end(worker, value, "")
                case "error", error:
                    return self._end(worker, None, error)

    def _end(self, worker: Worker, value: Any, error: str) -> None:
        with _CHANGE:
            if not self.ended.is_set():
                self.value, self.error, self._worker = value, error, None
                _idle.append(worker)
                self.ended.set()
