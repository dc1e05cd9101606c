"""Turns a `Workload` into requests."""

from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from moesim.base.errors import InputError
from moesim.serve.fields import MAX_REQUESTS, Workload
from moesim.serve.requests import Requests

USUAL_LEN = 1024
ROUNDS = 10  # requests of each user in a closed loop, as the usual benchmarks send
USUAL_REQUESTS = 2000
Arrivals = Literal["closed loop", "poisson", "trace", "offline"]


def arrivals_of(workload: Workload, requests: Requests) -> Arrivals:
    if workload.concurrency:
        return "closed loop"
    if requests.arrivals_s is None:
        return "offline"
    return "trace" if workload.trace and trace_of(workload.trace).arrivals_s is not None else "poisson"


def is_endless(workload: Workload) -> bool:
    """A rate, and no number of requests: the figures are those of the steady state."""
    return bool(workload.rate_per_s and not workload.requests)


def trace_of(path: Path) -> Requests:
    """The last file is kept until it changes."""
    stat = path.stat()
    return _read(path, stat.st_mtime_ns, stat.st_size)


@lru_cache(maxsize=1)
def _read(path: Path, *_stamp: int) -> Requests:
    from moesim.serve.request_files import read_requests

    return read_requests(path)


def requests_of(workload: Workload, number: int | None = None) -> Requests:
    """`number` replaces the workload's own."""
    number = number or workload.requests
    lengths, gaps = np.random.default_rng(workload.seed).spawn(2)
    if workload.trace:
        requests = first_requests(trace_of(workload.trace), number or MAX_REQUESTS)
    else:
        number = number or min(ROUNDS * (workload.concurrency or 0), MAX_REQUESTS) or USUAL_REQUESTS
        means = np.array([workload.input_len or USUAL_LEN, workload.output_len or USUAL_LEN])
        drawn = means * (1 + workload.length_spread * _even_draws(lengths, number))
        input_lens, output_lens = np.maximum(np.rint(drawn), 1).astype(np.int64).T
        requests = Requests(input_lens, output_lens)
    if workload.concurrency:
        return replace(requests, arrivals_s=None)
    if not workload.rate_per_s:
        return requests
    arrivals_s = requests.arrivals_s
    if arrivals_s is None:
        arrivals_s = np.append(0, np.cumsum(gaps.exponential(size=len(requests) - 1)))
    if len(requests) > 1 and not arrivals_s[-1]:
        raise InputError("workload: all of the trace's requests arrive at once, at no rate. Leave rate_per_s out.")
    return replace(
        requests, arrivals_s=arrivals_s * ((len(requests) - 1) / workload.rate_per_s / (arrivals_s[-1] or 1))
    )


def _even_draws(random: np.random.Generator, number: int) -> NDArray[np.float64]:
    """[number, 2], from -1 to 1 at equal distances, so that their mean is exact."""
    return random.permuted(np.tile((2 * np.arange(number) + 1) / number - 1, (2, 1)), axis=1).T


def repeated(requests: Requests, number: int) -> Requests:
    """Timed requests over and over at their mean rate, without their hashes, since a copy shares no prefix."""
    assert requests.arrivals_s is not None
    copies, at = np.divmod(np.arange(number), len(requests))
    period_s = requests.arrivals_s[-1] * len(requests) / (len(requests) - 1)
    return Requests(requests.input_lens[at], requests.output_lens[at], requests.arrivals_s[at] + copies * period_s)


def first_requests(requests: Requests, number: int) -> Requests:
    if number >= len(requests):
        return requests
    return replace(
        requests,
        input_lens=requests.input_lens[:number],
        output_lens=requests.output_lens[:number],
        arrivals_s=None if requests.arrivals_s is None else requests.arrivals_s[:number],
        blocks=requests.blocks and requests.blocks[:number],
    )
