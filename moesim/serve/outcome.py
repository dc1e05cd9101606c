"""Runs a workload for as long as its figures need, and tells whether the service keeps up with it."""

from dataclasses import dataclass
from math import ceil, inf

import numpy as np

from moesim.serve.fields import MAX_REQUESTS
from moesim.serve.requests import Requests
from moesim.serve.server import Run, Server, cached_lens_of
from moesim.serve.service import Service
from moesim.serve.workload import Arrivals, arrivals_of, requests_of

LIFETIMES = 10  # of a request, for which Poisson arrivals go on
WARM_UP = 0.2  # of the requests, left out at either end of a steady state
STEADY_GROWTH = 1.05  # from the third quarter of a run to the last; a growing queue gives up to 1.4
OVERBOOKING = 1.25  # users for each place in the batch, so that a queue always stands
SATURATED_ROUNDS = 3
MOST_USERS = 2**15  # a larger batch gains little more
LEAST_SATURATED_REQUESTS = 1000
MOST_OWN_REQUESTS = 400_000  # where the workload does not say how many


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
    arrivals, is_sized = arrivals_of(workload, requests), bool(workload.requests or workload.trace)
    if service.serve.phase != "both" and requests.arrivals_s is None and not is_sized:
        run, concurrency = saturated_run(service, workload.concurrency)
        return Outcome(run, arrivals, concurrency, _middle(run), steady_rate_per_s(run, concurrency))
    run = Server(service).run(requests, workload.concurrency)
    if requests.arrivals_s is None or not requests.arrivals_s[-1]:
        return Outcome(run, arrivals, workload.concurrency, slice(None), len(requests) / run.done_s.max())
    offered_per_s = (len(requests) - 1) / float(requests.arrivals_s[-1])
    while not is_sized and _is_short(run) and _drains(run) and len(run.requests) < MOST_OWN_REQUESTS:
        wanted = ceil(1.5 * LIFETIMES * offered_per_s * _lifetime_s(run))
        run = Server(service).run(requests_of(workload, min(wanted, MOST_OWN_REQUESTS)), None)
    capacity_per_s = None
    if not _drains(run) or (_is_short(run) and _may_still_grow(run)):
        full, concurrency = saturated_run(service)
        capacity_per_s = steady_rate_per_s(full, concurrency)
        if offered_per_s >= capacity_per_s:
            return Outcome(full, arrivals, concurrency, _middle(full), capacity_per_s, offered_per_s, capacity_per_s)
    if is_sized:  # as a benchmark reports it, with its start and its tail
        return Outcome(
            run, arrivals, None, slice(None), len(requests) / run.done_s.max(), offered_per_s, capacity_per_s
        )
    if not _drains(run):  # close to its capacity, a queue takes long to settle
        longer = min(LIFETIMES * len(run.requests), MOST_OWN_REQUESTS)
        run = Server(service).run(requests_of(workload, longer), None)
    return Outcome(run, arrivals, None, _middle(run), offered_per_s, offered_per_s, capacity_per_s)


def _middle(run: Run) -> slice:
    skipped = int(WARM_UP * len(run.requests))
    return slice(skipped, len(run.requests) - skipped)


def _lifetime_s(run: Run) -> float:
    """Without queueing, so that it has a bound."""
    return float((run.done_s - run.first_token_s).mean() + (run.first_token_s - run.sent_s).min())


def _is_short(run: Run) -> bool:
    return run.sent_s[-1] < LIFETIMES * _lifetime_s(run)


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


def places(service: Service) -> int:
    """About how many requests the service can work on at once."""
    requests, total = service.requests, 0.0
    for pool in service.pools:
        rules = service.rules(pool)
        if pool.role == "prefill":
            each = 2 * max(pool.max_step_tokens * pool.pp / requests.input_lens.mean(), 1)
        else:
            length = requests.input_lens.mean() + requests.output_lens.mean() / 2
            each = min(pool.max_batch, rules.capacity_tokens / (length + rules.request_tokens))
        total += each * pool.dp * pool.replicas
    return ceil(total)


def saturated_run(service: Service, concurrency: int | None = None) -> tuple[Run, int]:
    """A closed loop over the workload's lengths, by default with more users than places."""
    concurrency = concurrency or min(ceil(OVERBOOKING * places(service)), MOST_USERS)
    number = min(max(SATURATED_ROUNDS * concurrency, LEAST_SATURATED_REQUESTS), MAX_REQUESTS)
    source = service.requests
    if source.blocks:  # in their order, which the prefix cache depends on
        order = np.arange(number) % len(source)
    else:  # from all of a long trace
        order = np.resize(np.random.default_rng(0).permutation(len(source)), number)
    requests = Requests(source.input_lens[order], source.output_lens[order])
    return Server(service).run(requests, concurrency, cached_lens_of(service, source)[order]), concurrency


def steady_rate_per_s(run: Run, concurrency: int) -> float:
    """Requests' worth of tokens a second, from the first answer to the last time that all users are active."""
    start_s, end_s = float(run.sent_s[concurrency]), float(run.sent_s[-1])
    decode_s = run.done_s - run.first_token_s

    def done_by(moment_s: float) -> float:
        shares = np.clip((moment_s - run.first_token_s) / np.maximum(decode_s, 1e-12), 0, 1)
        return float(np.where(decode_s > 0, shares, run.done_s <= moment_s).sum())

    if end_s <= start_s:
        return len(run.requests) / float(run.done_s.max())
    return (done_by(end_s) - done_by(start_s)) / (end_s - start_s)
