"""Prices that the candidates of one search share: each part depends on only a few of a pool's fields."""

from collections.abc import Callable, Hashable
from copy import copy
from dataclasses import replace
from typing import Any, TypeVar

from moesim.cost.price import LinkSeconds
from moesim.hardware.fabric import wire
from moesim.model.tasks import Sequences
from moesim.routing.placement import Placement
from moesim.serve.pools import ALL_TO_ALLS, Pool
from moesim.serve.prices import Parts, ReplicaPrices, Stack
from moesim.serve.service import Service
from moesim.serve.step import StepCosts

T = TypeVar("T")


class SharedPrices(ReplicaPrices):
    def __init__(self, stack: Stack, pool: Pool, placement: Placement | str, known: dict[Hashable, Any]) -> None:
        super().__init__(stack, pool, placement, range(1))
        self._known = known
        self._spread = (pool.ep, pool.etp, pool.redundant_experts, placement if isinstance(placement, str) else None)

    def _once(self, key: Hashable, price: Callable[..., T], *sizes: Any) -> T:
        if (key := (price.__name__, key, sizes)) not in self._known:
            self._known[key] = price(*sizes)
        return self._known[key]

    def dense(self, tokens: int, decodes: bool) -> Parts:
        pool = self.pool
        return self._once((pool.tp, pool.pp, pool.dispatcher == "allgather"), super().dense, tokens, decodes)

    def attention(self, sequences: Sequences, decodes: bool) -> Parts:
        return self._once(self.pool.tp, super().attention, sequences, decodes)

    def head(self, sequences: int) -> Parts:
        return self._once(self.pool.tp, super().head, sequences)

    def experts(self, group_tokens: int, decodes: bool) -> Parts:
        return self._once((self._spread, self.pool.dispatcher in ALL_TO_ALLS), super().experts, group_tokens, decodes)

    def exchange(self, rank_tokens: int, decodes: bool) -> tuple[float, LinkSeconds]:
        key = (self._spread, self.pool.tp, self.dispatcher(decodes))
        return self._once(key, super().exchange, rank_tokens, decodes)


class PriceBook:
    """Every replica is priced as the first of a cluster of `gpus`."""

    def __init__(self, gpus: int) -> None:
        self.gpus = gpus
        self._known: dict[Hashable, Any] = {}
        self._placed: dict[Hashable, SharedPrices] = {}
        self._stack: Stack | None = None

    def costs(self, service: Service, pool: Pool) -> StepCosts:
        placement = service.placement_of(pool)
        key = (pool.degrees, pool.dispatcher, pool.redundant_experts, placement if isinstance(placement, str) else None)
        if key not in self._placed:
            self._stack = self._stack or service.stack
            stack = self._stack._replace(wiring=wire(service.topology, self.gpus, pool.stage_gpus))
            self._placed[key] = SharedPrices(stack, replace(pool, first_gpu=0), placement, self._known)
        prices = copy(self._placed[key])
        prices.pool = pool
        return StepCosts(prices, service.engine, service.drafts if pool.role != "prefill" else 0)
