"""Candidates for a small batch, where a rank's time follows the experts whose weights it reads as well as its rows."""

from collections.abc import Iterator

import numpy as np

from moesim.routing.balancer import Loads, Slots, balance, pack, relative, slot_loads, take

READ_WEIGHTS = (0.5, 0.9)
"""Of the weights read against the rows. Each makes a candidate, and the prices choose."""
ALWAYS_READ = 0.99


def by_weights_read(loads: Loads, slots: int, ranks: int, step_rows: float) -> Iterator[Slots]:
    """`loads` holds shares of the `step_rows` token-expert assignments that the group makes in a step.

    A replica of a hot expert is one more set of weights to read, so spare slots may be best spent on the coldest.
    """
    experts = loads.shape[1]
    replications = [balance(loads, slots, ranks)]
    if slots > experts:
        replications.append(np.argsort(loads, axis=1)[:, np.arange(slots) % experts])
    for held in replications:
        shares = slot_loads(loads, held)
        read = -np.expm1(-shares * step_rows)
        if read.mean() > ALWAYS_READ:
            return
        for weight in READ_WEIGHTS:
            yield take(held, pack(weight * relative(read) + (1 - weight) * shares, ranks))
