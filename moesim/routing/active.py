"""The experts that get a token in one serving step, and the rows of each rank, without drawing any tokens."""

from functools import lru_cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
ALMOST_ALWAYS = 1 - 1e-9
TINY = 1e-30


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
    normal, skew = _luck(*slot_rates.shape[:2])
    ones = np.ones(slot_rates.shape[2])
    log_idle = np.log(1 - slot_rates * ALMOST_ALWAYS) * tokens
    if extra_variance:
        log_idle = np.log(1 - extra_variance * log_idle) * (-1 / extra_variance)
    idle = np.exp(np.maximum(log_idle, -30))
    idle_slots = idle @ ones
    rate, squares = slot_rates @ ones, np.vecdot(slot_rates, slot_rates)
    rows_variance = np.maximum(tokens * rate + (extra_variance * tokens - 1) * tokens * squares, TINY)
    experts_variance = np.maximum(idle_slots - np.vecdot(idle, idle), TINY)
    rows = tokens * rate
    rows = np.maximum(rows + np.sqrt(rows_variance) * normal + np.minimum(rows_variance, 1) ** 0.25 * skew, 0)
    experts = len(ones) - idle_slots + np.sqrt(experts_variance) * normal
    return ActiveRows(np.minimum(np.maximum(experts, 0), np.minimum(rows, len(ones))), rows)
