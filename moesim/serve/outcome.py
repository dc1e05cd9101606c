"""Runs a workload for as long as its figures need, and tells whether the service keeps up with it."""

from dataclasses import dataclass
from math import ceil, inf, sqrt

import numpy as np

from moesim.base.errors import InputError
from moesim.serve.capacity import equal_parts, saturated_run, steady_rate_per_s
from moesim.serve.server import Run, Server, cached_lens_of
from moesim.serve.service import Service
from moesim.serve.workload import Arrivals, arrivals_of, is_endless, repeated, requests_of

LIFETIMES = 10  # of a request, for which arrivals without end go on at least
WARM_UP = 0.2  # of the requests, left out at either end of a steady state
STEADY_GROWTH = 1.05  # from the third quarter of a run to the last; a growing queue gives up to 1.4
NEARLY_FULL = 0.8  # of the capacity, above which a queue takes long to settle
NEARLY_FULL_REQUESTS = 20_000
MOST_OWN_REQUESTS = 400_000  # where the workload does not say how many
MOST_CHUNKS = 20_000_000  # of prefill, each of which is an event
POOLED_REPLICAS = 8  # a router evens out Poisson arrivals over more of them little better


@dataclass(frozen=True, eq=False)
class Outcome:
    run: Run
    arrivals: Arrivals
    concurrency: int | None
    """Of `run`."""
    counted: slice
    """The requests whose latencies count."""
    requests_per_s: float
    offered_per_s: float | None = None
    capacity_per_s: float | None = None
    """Where it was in question."""

    @property
    def overloaded(self) -> bool:
        return (self.offered_per_s or 0) >= (self.capacity_per_s or inf)


def outcome_of(service: Service) -> Outcome:
    workload, requests = service.setup.workload, service.requests
    _check_chunks(service)
    arrivals = arrivals_of(workload, requests)
    if service.serve.phase != "both" and requests.arrivals_s is None and not (workload.requests or workload.trace):
        run, concurrency = saturated_run(service, workload.concurrency)
        return Outcome(run, arrivals, concurrency, _middle(run), steady_rate_per_s(run, concurrency))
    if requests.arrivals_s is None or not requests.arrivals_s[-1]:
        run = Server(service).run(requests, workload.concurrency)
        return Outcome(run, arrivals, workload.concurrency, slice(None), len(requests) / run.done_s.max())
    return _open_loop(service, arrivals, (len(requests) - 1) / float(requests.arrivals_s[-1]))


def _check_chunks(service: Service) -> None:
    pool = service.pools[0]
    chunks = int(service.requests.input_lens.sum()) // (pool.max_step_tokens * pool.pp)
    if chunks > MOST_CHUNKS and pool.role != "decode":
        field = "prefill_max_step_tokens" if service.prefill_pool else "max_step_tokens"
        raise InputError(
            f"the prompts make {chunks:,} chunks of {pool.max_step_tokens:,} tokens, over the limit of "
            f"{MOST_CHUNKS:,}. Lower workload.requests, or raise serve.{field}."
        )


def _open_loop(service: Service, arrivals: Arrivals, offered_per_s: float) -> Outcome:
    """Arrivals without end are run again for longer, until they have settled."""
    endless, trace, first = is_endless(service.setup.workload), service.setup.workload.trace, len(service.requests)
    run, capacity_per_s = _arriving(service, first), inf
    while True:
        if capacity_per_s == inf and (not _drains(run) or (is_short(run) and _may_still_grow(run))):
            full, concurrency = saturated_run(service)
            capacity_per_s = steady_rate_per_s(full, concurrency)
        is_nearly_full = offered_per_s > NEARLY_FULL * capacity_per_s
        if is_nearly_full and endless and len(run.requests) >= NEARLY_FULL_REQUESTS and not is_short(run):
            capacity_per_s = min(capacity_per_s, _rate_behind_a_queue(run, offered_per_s))
        if offered_per_s >= capacity_per_s:
            return Outcome(full, arrivals, concurrency, _middle(full), capacity_per_s, offered_per_s, capacity_per_s)
        wanted = ceil(1.5 * LIFETIMES * offered_per_s / run.parts * _lifetime_s(run)) if is_short(run) else 0
        wanted = min(max(wanted, NEARLY_FULL_REQUESTS if is_nearly_full else 0), MOST_OWN_REQUESTS)
        if not endless or wanted <= len(run.requests):
            break
        run = _arriving(service, max(wanted, ceil(first / (1 - 2 * WARM_UP))) if trace else wanted)
    known_per_s = capacity_per_s if capacity_per_s < inf else None
    if not endless:  # as a benchmark reports it, with its start and its tail
        return Outcome(run, arrivals, None, slice(None), first / run.done_s.max(), offered_per_s, known_per_s)
    counted = _middle(run)
    if trace:  # so that each of its requests counts equally often
        copies = (counted.stop - counted.start) // first
        counted = slice(counted.start, counted.start + copies * first) if copies else slice(None)
    return Outcome(run, arrivals, None, counted, offered_per_s, offered_per_s, known_per_s)


def _arriving(service: Service, number: int) -> Run:
    """A run of so many requests. Of many replicas under Poisson arrivals, an equal part takes its share of them."""
    workload, requests = service.setup.workload, service.requests
    if not is_endless(workload):
        return Server(service).run(requests, None)
    if workload.trace:
        cached_lens = np.resize(cached_lens_of(service, requests), number)
        return Server(service).run(repeated(requests, number), None, cached_lens)
    parts = equal_parts(service, POOLED_REPLICAS)
    share = workload.model_copy(update={"rate_per_s": (workload.rate_per_s or 0) / parts})
    return Server(service, parts=parts).run(requests_of(share, number), None)


def _middle(run: Run) -> slice:
    skipped = int(WARM_UP * len(run.requests))
    return slice(skipped, len(run.requests) - skipped)


def _lifetime_s(run: Run) -> float:
    """Without queueing, so that it has a bound."""
    return float((run.done_s - run.first_token_s).mean() + (run.first_token_s - run.sent_s).min())


def is_short(run: Run) -> bool:
    """Its arrivals end too soon for a steady state."""
    return bool(run.sent_s[-1] < LIFETIMES * _lifetime_s(run))


def _may_still_grow(run: Run) -> bool:
    """Before any queue forms, too much load shows as a batch that keeps growing."""
    moments_s = run.sent_s[-1] * np.linspace(0.5, 1, 20)
    held = np.searchsorted(run.sent_s, moments_s) - np.searchsorted(np.sort(run.done_s), moments_s)
    return bool(held[10:].mean() > STEADY_GROWTH * held[:10].mean())


def _drains(run: Run) -> bool:
    """A good part of the last requests wait no longer than the first did, so no queue has built up."""
    waits_s, some = run.first_token_s - run.sent_s, max(len(run.requests) // 20, 1)
    step_s = np.median((run.done_s - run.first_token_s) / run.requests.output_lens)
    return bool(np.quantile(waits_s[-some:], 0.1) <= 2 * (np.quantile(waits_s[: min(some, 20)], 0.1) + step_s))


def _rate_behind_a_queue(run: Run, offered_per_s: float) -> float:
    """What was served, if the queue grew all along and by more than chance; otherwise infinite.

    The users of a saturated run come in waves, which are prefilled together, so it can overstate the capacity.
    """
    quarters = np.array_split(run.first_token_s - run.sent_s, 4)
    _, second_s, third_s, last_s = (float(np.quantile(each, 0.1)) for each in quarters)
    growth = (last_s - second_s) / float(run.sent_s[-1] / 2)
    if second_s < third_s < last_s > 1.5 * second_s and growth > 1 / sqrt(len(run.requests) / 2):
        return offered_per_s / (1 + growth)
    return inf
