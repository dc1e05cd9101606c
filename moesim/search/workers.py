"""Runs one function over many jobs: here, in local processes, or on a Dask cluster. Results come as they finish."""

import os
import signal
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack
from typing import Any

from moesim.base.errors import InputError

MAX_WORKERS = 256
WORTH_PROCESSES_S = 4.0  # starting one takes about a second
IDLE_WORKER_S = 10  # so that workers do not outlast a caller that was killed
DASK_TIMEOUT_S = 10
# With PYTHONSAFEPATH, a random.py in the user's folder cannot stand in for Python's own.
WORKER_ENV = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "PYTHONSAFEPATH"), "1")

Results = Generator[Any, None, None]


def run_locally(function: Callable[[Any], Any], jobs: Iterable[Any], workers: int | None = None) -> Results:
    """Without `workers`, processes start only once the work that is left has proved long enough to repay them."""
    if workers is not None and not 1 <= workers <= MAX_WORKERS:
        raise InputError(f"workers = {workers}. Give a number from 1 to {MAX_WORKERS}, or leave it out.")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    waiting, count = deque(jobs), workers or min(cores, MAX_WORKERS)
    done, spent_s = 0, 0.0
    while waiting:
        repays = spent_s > WORTH_PROCESSES_S / 4 and spent_s / done * len(waiting) > WORTH_PROCESSES_S
        if min(count, len(waiting)) > 1 and (workers or repays):
            yield from _run_in_processes(function, waiting, min(count, len(waiting)))
            return
        start_s = time.perf_counter()
        result = function(waiting.popleft())
        done, spent_s = done + 1, spent_s + time.perf_counter() - start_s
        yield result


def _run_in_processes(function: Callable[[Any], Any], jobs: Iterable[Any], count: int) -> Results:
    """Fresh interpreters. `multiprocessing` would fork a server's threads, or run the caller's script again."""
    import loky

    pool = loky.ProcessPoolExecutor(
        count,
        timeout=IDLE_WORKER_S,
        initializer=signal.signal,
        initargs=(signal.SIGINT, signal.SIG_IGN),  # Ctrl-C is for the caller, which ends its workers
        env=WORKER_ENV,
    )
    try:
        for future in loky.as_completed([pool.submit(function, job) for job in jobs]):
            yield future.result()
    except loky.BrokenProcessPool:
        raise InputError("a worker process ended early, perhaps for lack of memory. Use fewer workers.") from None
    finally:
        pool.shutdown(kill_workers=True)


def run_on_dask(function: Callable[[Any], Any], jobs: Iterable[Any], cluster: Any, probe: Callable[[], Any]) -> Results:
    """`cluster` is a scheduler's address or a Client. Its workers must agree with this machine on `probe()`."""
    try:
        from distributed import Client, as_completed
        from distributed.comm import get_address_host_port
    except ImportError:
        raise InputError("Dask is not installed. Run: pip install distributed") from None
    with ExitStack() as stack:
        try:
            if not isinstance(cluster, Client):
                get_address_host_port(cluster)  # a Client that is given a malformed address never closes
                cluster = stack.enter_context(Client(cluster, timeout=DASK_TIMEOUT_S, set_as_default=False))
            cluster.wait_for_workers(1, timeout=6 * DASK_TIMEOUT_S)
        except (OSError, ValueError) as error:
            raise InputError(f"Dask cannot be used: {error}. Check the address, and that workers run.") from None
        here = probe()
        if any(answer != here for answer in cluster.run(probe, on_error="return").values()):
            raise InputError(
                "the Dask workers differ from this machine. Install the same moesim on them, and put the scenario's "
                "files at the same paths."
            )
        futures = cluster.map(function, list(jobs), pure=False)
        stack.callback(cluster.cancel, futures)
        for _, result in as_completed(futures, loop=cluster.loop, with_results=True):
            yield result
