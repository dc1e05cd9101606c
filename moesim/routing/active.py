"""The experts that get a token in one serving step, and the rows of each rank, without drawing any tokens."""

from functools import lru_cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
ALMOST_ALWAYS = 1 - 1e-9
NEVER = -40  # the logarithm of a chance; exp is slow where it underflows


class ActiveRows(NamedTuple):
    """Both are [routing samples, ranks], and fractional."""

    experts: Floats
    """That got at least one token."""
    rows: Floats


@lru_cache(maxsize=64)
def _luck(samples: int, ranks: int) -> tuple[Floats, Floats]:
    """The expected order statistics of a normal among the ranks, shuffled in each sample, and their skew terms."""
    scores = np.array([NormalDist().inv_cdf((rank + 0.625) / (ranks + 0.25)) for rank in range(ranks)])
    normal = np.random.default_rng(0).permuted(np.tile(scores, (samples, 1)), axis=1)
    return normal, (normal**2 - np.mean(scores**2)) / 6


def active_rows(slot_rates: Floats, tokens: float, extra_variance: float = 0.0) -> ActiveRows:
    """`slot_rates` is [routing samples, ranks, slots]: the share of the group's tokens that each slot gets.

    Each token picks a slot independently of the other tokens. `extra_variance` is the relative variance of a gamma
    factor on each slot's rate. Ranks get their means, and a fixed share of luck.
    """
    samples, ranks, slots = slot_rates.shape
    (normal, skew), ones = _luck(samples, ranks), np.ones(slots)
    log_idle = np.log(1 - slot_rates * ALMOST_ALWAYS) * tokens
    if extra_variance:
        log_idle = np.log1p(log_idle * -extra_variance) * (-1 / extra_variance)
    idle = np.exp(np.maximum(log_idle, NEVER))
    idle_slots, mean_rows = idle @ ones, slot_rates @ ones * tokens
    squares = np.vecdot(slot_rates, slot_rates)
    rows_variance = np.maximum(mean_rows + (extra_variance * tokens - 1) * tokens * squares, 0)
    experts_variance = np.maximum(idle_slots - np.vecdot(idle, idle), 0)
    # Small counts have a long upper tail, and a count near its limit a long lower one.
    tail = np.sqrt(np.sqrt(np.minimum(experts_variance, 1))) * skew
    rows = np.maximum(mean_rows + np.sqrt(rows_variance) * normal + tail, 0)
    experts = slots - idle_slots + np.sqrt(experts_variance) * normal + tail * (idle_slots * (2 / slots) - 1)
    return ActiveRows(np.minimum(np.maximum(experts, 0), np.minimum(rows, slots)), rows)
