import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from moesim.base.errors import InputError
from moesim.search.workers import run_locally

SCRIPT = """
import os, signal, time
from moesim.search.workers import run_locally

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored

def job(seconds):
    time.sleep(seconds)
    return os.getpid()

try:
    seen = set()
    for pid in run_locally(job, [0.05] * 2000, 2):
        if pid not in seen:
            seen.add(pid)
            print(pid, flush=True)
except KeyboardInterrupt:
    print("interrupted")
"""


def test_a_small_job_stays_in_this_process():
    assert set(run_locally(lambda _: os.getpid(), range(5))) == {os.getpid()}


def test_workers_are_fresh_have_one_thread_and_end_when_the_results_are_closed(monkeypatch):
    def job(seconds):
        time.sleep(seconds)
        return os.getpid(), os.environ["OPENBLAS_NUM_THREADS"], "_pytest" in sys.modules

    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "7")
    results = run_locally(job, [0, 600, 600, 600], 2)
    pid, threads, forked = next(results)
    assert (threads, forked, psutil.pid_exists(pid)) == ("1", False, True)
    results.close()
    assert not psutil.pid_exists(pid)


def test_a_dead_worker_and_a_failed_job_are_reported():
    with pytest.raises(InputError, match="worker process ended early"):
        list(run_locally(os._exit, [1, 1], 2))
    with pytest.raises(ValueError, match="invalid literal"):
        list(run_locally(int, ["1", "x"], 2))


def test_ctrl_c_ends_the_workers_quietly(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "random.py").write_text("raise SystemExit('a file of the user was imported')")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-P", "script.py"], cwd=tmp_path, start_new_session=True, **pipes) as run:
        pids = [int(run.stdout.readline()) for _ in range(2)]
        os.killpg(run.pid, signal.SIGINT)  # as a terminal does
        assert run.communicate(timeout=60) == ("interrupted\n", "")
    assert not any(map(psutil.pid_exists, pids))
