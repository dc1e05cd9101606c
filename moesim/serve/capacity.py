"""The most that a service can serve: a closed loop with more users than it has places."""

from collections.abc import Sequence
from math import ceil, gcd

import numpy as np

from moesim.base.errors import divisors
from moesim.serve.fields import MAX_REQUESTS
from moesim.serve.requests import Requests
from moesim.serve.server import Run, Server, cached_lens_of
from moesim.serve.service import Service

OVERBOOKING = 1.25  # users for each place in the batch, so that a queue always stands
SATURATED_ROUNDS = 3
MOST_USERS, MOST_USERS_PER_RANK = 2**15, 512  # beyond both, a larger batch gains little more
LEAST_SATURATED_REQUESTS = 1000


def places(service: Service) -> int:
    """About how many requests the service can work on at once."""
    requests, total = service.requests, 0.0
    for pool in service.pools:
        rules = service.rules(pool)
        if pool.role == "prefill":
            each = 2 * max(pool.max_step_tokens * pool.pp / requests.input_lens.mean(), 1)
        else:
            length = requests.input_lens.mean() + requests.output_lens.mean() / 2
            each = min(pool.max_batch, rules.capacity_tokens / (length + rules.request_tokens + rules.headroom_tokens))
        total += each * pool.dp * pool.replicas
    return ceil(total)


def most_parts(replicas: Sequence[int], least: int) -> int:
    """Into which pools of so many replicas divide, with at least `least` of each in a part."""
    return max(count for count in divisors(gcd(*replicas)) if count == 1 or min(replicas) >= count * least)


def equal_parts(service: Service, least_replicas: int = 1) -> int:
    """They serve alike, so one is simulated for all."""
    return 1 if service.topology.slow else most_parts([pool.replicas for pool in service.pools], least_replicas)


def saturated_run(service: Service, concurrency: int | None = None) -> tuple[Run, int]:
    """A closed loop over the workload's lengths, and its users. By default, one equal part is overbooked."""
    parts, pool = 1 if concurrency else equal_parts(service), service.decode_pool
    most_users = max(MOST_USERS, MOST_USERS_PER_RANK * pool.dp * pool.replicas // parts)
    concurrency = concurrency or min(
        ceil(OVERBOOKING * places(service) / parts), most_users, MAX_REQUESTS // SATURATED_ROUNDS
    )
    number = min(max(SATURATED_ROUNDS * concurrency, LEAST_SATURATED_REQUESTS), MAX_REQUESTS)
    source = service.requests
    if source.blocks:  # in their order, which the prefix cache depends on
        order = np.arange(number) % len(source)
    else:  # from all of a long trace
        order = np.resize(np.random.default_rng(0).permutation(len(source)), number)
    requests = Requests(source.input_lens[order], source.output_lens[order])
    return Server(service, parts=parts).run(requests, concurrency, cached_lens_of(service, source)[order]), concurrency


def steady_rate_per_s(run: Run, concurrency: int) -> float:
    """Requests' worth of tokens a second, from the first answer to the last time that all users are active."""
    start_s, end_s = float(run.sent_s[concurrency]), float(run.sent_s[-1])
    decode_s = run.done_s - run.first_token_s

    def done_by(moment_s: float) -> float:
        shares = np.clip((moment_s - run.first_token_s) / np.maximum(decode_s, 1e-12), 0, 1)
        return float(np.where(decode_s > 0, shares, run.done_s <= moment_s).sum())

    if end_s <= start_s:
        return run.parts * len(run.requests) / float(run.done_s.max())
    return run.parts * (done_by(end_s) - done_by(start_s)) / (end_s - start_s)
