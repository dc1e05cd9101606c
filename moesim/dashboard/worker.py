"""A worker process: it runs the tasks that the server sends, one at a time, and ends when the server does."""

import os
import pickle
import sys
import threading
import time
import traceback
from io import BytesIO
from pathlib import Path
from queue import SimpleQueue
from typing import IO, Any

import cloudpickle

from moesim.base.errors import InputError
from moesim.dashboard.limits import check_size, guarded
from moesim.dashboard.tasks.task import Context, Task
from moesim.train.job import Job
from moesim.train.step import Step

REPORT_EVERY_S = 0.2


class _WithoutCaches(cloudpickle.Pickler):
    """What a step has worked out takes up to 100 MB, and is worked out again if it is asked for."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Step):
            return Step, (value.job,)
        if isinstance(value, Job):
            return Job, (value.setup, value.plan, None, value.fold, value._bad_hashes, value._demand)
        return super().reducer_override(value)


def packed(value: Any) -> bytes:
    """Only for the pipe between the server and its own workers."""
    _WithoutCaches(buffer := BytesIO()).dump(value)
    return buffer.getvalue()


def send(pipe: IO[bytes], *message: Any) -> None:
    pipe.write(packed(message))
    pipe.flush()


def _run(task: Task, scenario: Any, folder: Path, answers: IO[bytes]) -> None:
    reported_s = 0.0

    def progress(done: int, total: int) -> None:
        nonlocal reported_s
        if time.monotonic() > reported_s + REPORT_EVERY_S:
            reported_s = time.monotonic()
            send(answers, "share", min(done / max(total, 1), 1.0))

    try:
        with guarded(folder):
            if scenario:
                check_size(scenario)
            value = task.run(scenario, Context(folder, progress, lambda line: send(answers, "line", line)))
        send(answers, "value", value)
    except InputError as error:
        send(answers, "error", str(error))
    except Exception:
        traceback.print_exc()
        send(answers, "error", "this is a fault in moesim. The server's output has the details.")


def _listen(requests: SimpleQueue[Any]) -> None:
    """The pipe closes however the server ends, even if it is killed."""
    try:
        while True:
            requests.put(pickle.load(sys.stdin.buffer))
    except EOFError:
        pass
    except Exception:
        traceback.print_exc()
    os._exit(0)


def main() -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # so that a stray print cannot garble an answer
    requests: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_listen, args=(requests,), daemon=True).start()
    while True:
        task, scenario, folder = requests.get()
        _run(task, scenario, folder, answers)


if __name__ == "__main__":
    main()
