"""The whole service on one SimPy loop: clients, a front end, a router, and the pools' replicas."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from itertools import islice
from math import inf
from operator import attrgetter

import numpy as np
import simpy
from numpy.typing import NDArray

from moesim.cost.limits import US
from moesim.serve.memory import KvSize
from moesim.serve.pools import Pool
from moesim.serve.rank import Request
from moesim.serve.replica import Replica
from moesim.serve.requests import Requests
from moesim.serve.service import Service
from moesim.serve.transfers import KvTransfers

Floats = NDArray[np.float64]
FRONT_END_GPUS = 8


@dataclass(frozen=True, eq=False)
class Run:
    requests: Requests
    cached_lens: NDArray[np.int64]
    sent_s: Floats
    first_token_s: Floats
    done_s: Floats
    """All as each request's client sees them."""
    replicas: dict[Pool, list[Replica]]
    parts: int
    """Equal parts of the service, of which this is one."""

    def latencies_ms(self) -> dict[str, Floats]:
        """An answer of one token has no TPOT."""
        later_tokens = np.where(self.requests.output_lens > 1, self.requests.output_lens - 1, np.nan)
        return {
            "ttft_ms": (self.first_token_s - self.sent_s) * 1e3,
            "tpot_ms": (self.done_s - self.first_token_s) / later_tokens * 1e3,
            "e2e_ms": (self.done_s - self.sent_s) * 1e3,
        }


class Router:
    """Gives a request to the replica of a pool that has the fewest."""

    def __init__(self, replicas: list[Replica]) -> None:
        self.replicas, self._loads = replicas, [0] * len(replicas)
        self._index = {replica: at for at, replica in enumerate(replicas)}

    def choose(self) -> tuple[Replica, int]:
        at = self._loads.index(min(self._loads))
        self._loads[at] += 1
        return self.replicas[at], self.replicas[at].choose_rank()

    def forget(self, replica: Replica) -> None:
        self._loads[self._index[replica]] -= 1


class Server:
    def __init__(self, service: Service, most_skipped: float = inf, records: bool = False, parts: int = 1) -> None:
        """`most_skipped` decode steps pass as one event. With `records`, replicas keep their timelines.

        It runs one of so many equal `parts` of each pool.
        """
        self.service, self.env, self.parts, c = service, simpy.Environment(), parts, service.constants

        def router(pool: Pool, leaves: Callable[[Request, Replica, int], None]) -> Router:
            rules = service.rules(pool)
            return Router(
                [
                    Replica(self.env, service.costs(pool, at), rules, leaves, most_skipped, [] if records else None)
                    for at in range(pool.replicas // parts)
                ]
            )

        self._last = self._first = router(service.decode_pool, self._answer)
        if service.prefill_pool:
            self._first = router(service.prefill_pool, self._hand_over)
            self._transfers = KvTransfers(service.stack, _transferred(service, service.prefill_pool))
        self._latency_s = c.request_latency_us * US
        # Front ends are added with the nodes that prefill. A pool that is timed alone waits for none.
        front_ends = max(service.pools[0].gpus / FRONT_END_GPUS, service.pools[0].replicas) / parts
        self._token_s = c.tokenize_us * US / front_ends if service.serve.phase == "both" else 0
        self._front_free_s = 0.0
        self._next_in_loop: Iterator[Request] = iter(())

    def run(self, requests: Requests, concurrency: int | None, cached_lens: NDArray[np.int64] | None = None) -> Run:
        """With neither arrival times nor a concurrency, all are queued at once, with no front end."""
        service = self.service
        if cached_lens is None:
            cached_lens = cached_lens_of(service, requests)
        lengths = (requests.input_lens, requests.input_lens - cached_lens, requests.output_lens)
        if service.serve.phase == "decode":
            lengths = (requests.input_lens + 1, np.zeros_like(cached_lens), requests.output_lens - 1)
        made = list(map(Request, range(len(requests)), *(each.tolist() for each in lengths)))
        if concurrency:
            if service.setup.workload.concurrency:  # not a run that only finds the capacity
                self._front_free_s = service.cold_start_s()
            self._next_in_loop = iter(made)
            for request in islice(self._next_in_loop, concurrency):
                self._send(request, 0.0)
        elif requests.arrivals_s is not None:
            self.env.process(self._open_loop(made, requests.arrivals_s.tolist()))
        else:
            for request in made:
                replica, rank = self._first.choose()
                replica.submit(request, rank, now=False)
            for replica in self._first.replicas:
                replica.interrupt()
        self.env.run()
        sent_s, first_token_s, done_s = (
            np.fromiter(map(attrgetter(name), made), float) for name in ("sent_s", "first_token_s", "done_s")
        )
        replicas = dict(zip(service.pools, (self._first.replicas, self._last.replicas), strict=False))
        return Run(requests, cached_lens, sent_s, first_token_s, done_s, replicas, self.parts)

    def _accepted_s(self, request: Request, sent_s: float) -> float:
        """The front end takes one prompt at a time."""
        request.sent_s = sent_s
        self._front_free_s = max(self._front_free_s, sent_s) + self._token_s * request.length
        return self._front_free_s + self._latency_s

    def _open_loop(self, requests: list[Request], arrivals_s: list[float]) -> Generator[simpy.Event, None, None]:
        env = self.env
        for request, arrival_s in zip(requests, arrivals_s, strict=True):
            yield simpy.Timeout(env, max(self._accepted_s(request, arrival_s) - env.now, 0))
            self._route(request)

    def _send(self, request: Request, sent_s: float) -> None:
        delay_s = self._accepted_s(request, sent_s) - self.env.now
        simpy.Timeout(self.env, delay_s, request).callbacks.append(self._accept)

    def _accept(self, event: simpy.Event) -> None:
        self._route(event.value)  # type: ignore[arg-type]

    def _route(self, request: Request) -> None:
        replica, rank = self._first.choose()
        replica.submit(request, rank)

    def _hand_over(self, request: Request, replica: Replica, rank: int) -> None:
        """The first token is streamed once the decode pool has taken the request."""
        self._first.forget(replica)
        now_s, receiver, request.first_token_s = self.env.now, self._last.choose(), inf
        landing_s = self._transfers.landing_s(now_s, request.length, (replica, rank), receiver)
        simpy.Timeout(self.env, landing_s - now_s, (request, *receiver)).callbacks.append(self._land)

    def _land(self, event: simpy.Event) -> None:
        request, replica, rank = event.value  # type: ignore[misc]
        replica.submit(request, rank)

    def _answer(self, request: Request, replica: Replica, rank: int) -> None:
        self._last.forget(replica)
        request.done_s = self.env.now + request.lag_s
        if following := next(self._next_in_loop, None):
            self._send(following, request.done_s)


def _transferred(service: Service, prefill_pool: Pool) -> KvSize:
    """Every GPU of the receiving rank gets its part, and the sending rank's GPUs share that work."""
    decode_pool = service.decode_pool
    size, senders = service.memory(decode_pool).kv, prefill_pool.tp
    return KvSize(*(each * max(decode_pool.tp * decode_pool.pp / senders, 1) for each in size))


def cached_lens_of(service: Service, requests: Requests) -> NDArray[np.int64]:
    """A trace's prefixes stay in half of the cache of the pool that prefills, as if its router knew where they are."""
    share, pool = service.setup.workload.prefix_hit_share, service.pools[0]
    if share is not None or not requests.blocks:
        return (requests.input_lens * (share or 0)).astype(np.int64)
    from moesim.serve.prefix_cache import cached_lens

    return cached_lens(requests, int(service.rules(pool).capacity_tokens * pool.dp * pool.replicas / 2))
