"""ECMP hashes each flow onto one uplink for the whole run, so some uplinks carry more than their share."""

from functools import lru_cache

import numpy as np

LAUNCHES = 200
BAD_QUANTILE = 0.95
MAX_DRAWN_LINKS = 4096  # the largest of more links grows only with the root of their logarithm


@lru_cache(maxsize=1024)
def collision_factor(flows: int, uplinks: int, leaves: int, bad: bool) -> float:
    """The busiest uplink's load over the average's, where each leaf has `flows` equal flows in each direction.

    It is the mean over seeded launches, or if `bad` what one launch in twenty reaches. Two flows on two uplinks
    collide in half of all launches, so with one direction of one leaf the mean would be 1.5.
    """
    drawn_uplinks = min(uplinks, MAX_DRAWN_LINKS)
    drawn_flows = max(round(flows * drawn_uplinks / uplinks), 1)
    directions = min(2 * leaves, max(MAX_DRAWN_LINKS // drawn_uplinks, 1))
    chances = np.full(drawn_uplinks, 1 / drawn_uplinks)
    busiest = np.random.default_rng(0).multinomial(drawn_flows, chances, (LAUNCHES, directions)).max((1, 2))
    mean = float(busiest.mean())
    return (max(float(np.quantile(busiest, BAD_QUANTILE)), mean) if bad else mean) * uplinks / flows
