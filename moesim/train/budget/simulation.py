"""Whole runs on SimPy, with random failures. Only failures are events; the checkpoints between them are counted."""

from collections import deque
from collections.abc import Generator, Sequence
from math import inf
from random import Random
from typing import NamedTuple

import numpy as np
import simpy
from numpy.typing import NDArray

from moesim.train.budget.leg import Leg


class Runs(NamedTuple):
    """Each array is [runs, legs]."""

    calendar_s: NDArray[np.float64]
    failures: NDArray[np.float64]


def simulate_runs(legs: Sequence[Leg], runs: int, seed: int) -> Runs:
    """It takes time in proportion to the failures, so the caller bounds their expected number."""
    env, random, found = simpy.Environment(), Random(seed), Runs(*np.zeros((2, runs, len(legs))))

    def one_after_another() -> Generator[simpy.Event, None, None]:
        for run in range(runs):
            repaired_at_s: deque[float] = deque()
            for at, leg in enumerate(legs):
                start_s = env.now
                found.failures[run, at] = yield from _train(env, leg, random, repaired_at_s)
                found.calendar_s[run, at] = env.now - start_s

    env.run(env.process(one_after_another()))
    return found


def _train(
    env: simpy.Environment, leg: Leg, random: Random, repaired_at_s: deque[float]
) -> Generator[simpy.Event, None, int]:
    """Returns the number of failures."""
    first_s, next_s = leg.first_stored_s(leg.interval_s), leg.next_stored_s(leg.interval_s)
    only_s, last_s = leg.first_stored_s(leg.last_work_s), leg.next_stored_s(leg.last_work_s)
    to_store, starting_s, failures = leg.checkpoints, leg.launch_s, 0
    while True:
        uptime_s = random.expovariate(leg.failures_per_s) if leg.failures_per_s else inf
        left_s = starting_s + (only_s if to_store == 1 else first_s + (to_store - 2) * next_s + last_s)
        yield env.timeout(min(uptime_s, left_s))
        if left_s <= uptime_s:
            return failures
        stored = int((uptime_s - starting_s - first_s) // next_s) + 1
        to_store = max(to_store - max(stored, 0), 1)
        starting_s, failures = leg.recovery_s, failures + 1
        if leg.spare_nodes is not None:
            repaired_at_s.append(env.now + leg.repair_s)
            while len(repaired_at_s) > leg.spare_nodes:
                if (wait_s := repaired_at_s.popleft() - env.now) > 0:
                    yield env.timeout(wait_s)
