"""KV caches on their way from the prefill pool to the decode pool, over links that the all-to-alls use too."""

from collections import defaultdict
from functools import lru_cache

import numpy as np

from moesim.cost.limits import US
from moesim.hardware.routes import ring_of
from moesim.serve.curve import Curve
from moesim.serve.memory import KvSize
from moesim.serve.prices import Stack
from moesim.serve.replica import Replica
from moesim.serve.step import StepShape
from moesim.sim.links import LinkUse, fair_rates

SHARE_STEPS = 50


@lru_cache(maxsize=SHARE_STEPS + 1)
def _rates(step_share: float) -> list[float]:
    """Of a transfer, and of a step that keeps its link busy for that share of the time."""
    return fair_rates([LinkUse((1.0,)), LinkUse((step_share,), blocking=1)])


class KvTransfers:
    def __init__(self, stack: Stack, size: KvSize) -> None:
        """`size` is what the busiest GPU at either end moves for a request."""
        ring = ring_of(stack.wiring, np.array([[0, stack.wiring.gpus - 1]]))
        link_s = stack.network.collective("sendrecv", ring, 1).link_s
        self._link, self._byte_s, self._size = int(np.argmax(link_s)), max(link_s), size
        self._handshake_s = stack.gpu.constants.kv_handshake_us * US
        self._free_s: dict[tuple[Replica, int], float] = defaultdict(float)
        self._shared_until_s: dict[Replica, float] = defaultdict(float)
        self._link_s: dict[tuple[object, bool], Curve] = {}

    def landing_s(self, now_s: float, tokens: int, sender: tuple[Replica, int], receiver: tuple[Replica, int]) -> float:
        """Each end is a replica and its rank, whose transfers take turns."""
        start_s = max(now_s, self._free_s[sender], self._free_s[receiver])
        seconds = self._size.bytes_of(tokens) * self._byte_s
        sharing, slowest = [], 1.0
        for replica, _ in (sender, receiver):
            if share := self._share(replica):
                sharing.append((replica, rates := _rates(share)))
                slowest = min(slowest, rates[0])
        end_s = self._free_s[sender] = self._free_s[receiver] = start_s + seconds / slowest
        for replica, rates in sharing:  # its ranks wait for the slowest, so transfers at one time delay it once
            new_s = end_s - max(start_s, self._shared_until_s[replica])
            if new_s > 0:
                self._shared_until_s[replica] = end_s
                replica.delay_s += new_s * (1 - rates[1])
                replica.interrupt()
        return end_s + self._handshake_s

    def _share(self, replica: Replica) -> float:
        """Of the time for which its all-to-alls keep the transfers' kind of link busy."""
        if not replica.is_busy or replica.costs.pool.dispatcher == "allreduce":
            return 0
        shape, costs = replica.shape, replica.costs
        decodes = not isinstance(shape, StepShape)
        if (link_s := self._link_s.get((costs, decodes))) is None:
            link_s = Curve(lambda tokens: float(costs.prices.exchange(tokens, decodes)[1][self._link]))
            self._link_s[costs, decodes] = link_s
        tokens = shape[0] * (1 + costs.drafts) if decodes else shape[0]
        return round(min(link_s[tokens] / replica.step_s, 1) * SHARE_STEPS) / SHARE_STEPS if tokens else 0
