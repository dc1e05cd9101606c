"""Sizes a design for a workload and its limits, by estimate: replicas in each pool, users, and the largest batch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import ceil, gcd, inf, sqrt
from typing import NamedTuple

from moesim.base.errors import divisors
from moesim.search.serving.limits import Limits
from moesim.search.serving.space import Design, Space
from moesim.search.serving.steady import State

PRECISION = 1.015
AIM = 0.985  # of a limit, where the load is free, so that most simulations end within it
MOST_UTILISATION = 0.97
MOST_USERS = 2**17
MOST_USERS_AT_ONCE = 10_000  # beyond them, where no load is stated, a plan is one of several equal parts of the cluster
UNWIELDY = 1.05  # what a larger one must gain, to be simulated first
SPLIT_TOLERANCE = 0.04
SPLITS = (0.06, 0.125, 0.19, 0.25, 0.33, 0.42, 0.5, 0.62, 0.75, 0.87)
"""Shares of the GPUs that prefill."""
TPOT_P99_OVER_MEAN = 1.2
SECOND_ROUND_WAIT = 0.1  # of the time to prefill for all users, of which the first round waits half


class Correction(NamedTuple):
    """Simulated figures over estimated ones."""

    ttft: float = 1
    tpot: float = 1
    rate: float = 1
    caution: float = 1
    """By which the load counts as larger, once a size has failed that the estimate lets pass."""


class Size(NamedTuple):
    replicas: int
    prefill_replicas: int
    users: int | None = None
    """Where the search chooses them, as it does `max_batch`."""
    max_batch: int | None = None


@dataclass(frozen=True, eq=False)
class Guess:
    design: Design
    size: Size
    gpus: int
    state: State
    """Of the whole service, and corrected."""
    correction: Correction
    excess: float
    """The largest ratio of a latency to its limit, or of the load to the capacity."""
    capacity_per_s: float
    """Under an open loop, and without caution."""

    @property
    def cost(self) -> float:
        """GPU-seconds of a request."""
        return self.gpus / self.state.requests_per_s

    @property
    def rank(self) -> tuple[float, float, float]:
        unwieldy = UNWIELDY if (self.size.users or 0) > MOST_USERS_AT_ONCE else 1
        return max(self.excess, 1), self.cost * self.design.doubt * unwieldy, self.state.tpot_s


def largest(most: int, holds: Callable[[int], bool]) -> int:
    """From 1 to `most`, to within `PRECISION`; 1 if none holds."""
    if holds(most):
        return most
    low, high = 1, most
    while high > max(low + 1, low * PRECISION):
        middle = min(max(round(sqrt(low * high)), low + 1), high - 1)
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low


def _nearest_split(legal: list[tuple[int, int]], wanted: float, most: float) -> tuple[int, int]:
    """To the `wanted` prefill replicas. Of those that are near, the one that makes the most equal parts."""
    return min(legal, key=lambda each: (abs(each[1] - wanted) // (SPLIT_TOLERANCE * most), -gcd(*each)))


class Sizer:
    def __init__(self, space: Space, design: Design, limits: Limits, correction: Correction) -> None:
        self.space, self.demand, self.serve, self.design = space, space.demand, space.serve, design
        self.limits, self.correction, self.last, self.prefill = limits, correction, design.last, design.prefill
        self._ttft_s, self._tpot_s = (limits.ttft_ms or inf) / 1e3, (limits.tpot_ms or inf) / 1e3
        is_loop = self.demand.kind in ("users", "open")
        self._cold_start_s = design.service.cold_start_s((self.prefill or self.last).costs) if is_loop else 0

    def best(self) -> Guess | None:
        """The cheapest within the limits, or else the closest. None if its replicas cannot make up the cluster."""
        if self.demand.kind == "rate":
            return self._fewest_gpus()
        guesses = (self._part_of(self._closed(*split)) for split in self._splits())
        return min(guesses, key=lambda guess: guess.rank, default=None)

    def _splits(self) -> Iterator[tuple[int, int]]:
        """Replicas of each pool that use all GPUs."""
        gpus, serve, size = self.space.gpus, self.serve, self.last.gpus
        if not self.prefill:
            if gpus == size * (serve.replicas or gpus // size):
                yield gpus // size, 0
            return
        other = self.prefill.gpus
        legal = [
            (replicas, rest // other)
            for replicas in ([serve.replicas] if serve.replicas else range(1, (gpus - 1) // size + 1))
            if (rest := gpus - replicas * size) > 0
            and rest == (serve.prefill_gpus or rest) == other * (serve.prefill_replicas or rest // other)
        ]
        if len(legal) > len(SPLITS):
            legal = sorted({_nearest_split(legal, share * gpus / other, gpus / other) for share in SPLITS})
        yield from legal

    def _part_of(self, guess: Guess) -> Guess:
        """Equal parts of a cluster serve alike, and one takes less time to simulate."""
        (replicas, prefill_replicas, users, _), serve = guess.size, self.serve
        if not users or self.demand.workload.trace or serve.replicas or serve.prefill_replicas or serve.prefill_gpus:
            return guess
        counts = divisors(gcd(replicas, prefill_replicas))
        parts = next((count for count in counts if users <= count * MOST_USERS_AT_ONCE), counts[-1])
        state = guess.state._replace(requests_per_s=guess.state.requests_per_s / parts)
        return self._guess(Size(replicas // parts, prefill_replicas // parts, users // parts), state)

    def _guess(self, size: Size, state: State, capacity_per_s: float = inf) -> Guess:
        gpus = size.replicas * self.last.gpus + (size.prefill_replicas * self.prefill.gpus if self.prefill else 0)
        load = self.demand.rate_per_s * self.correction.caution / capacity_per_s / MOST_UTILISATION
        return Guess(self.design, size, gpus, state, self.correction, max(self._excess(state), load), capacity_per_s)

    def _excess(self, state: State) -> float:
        return max(state.ttft_s / self._ttft_s, state.tpot_s / self._tpot_s)

    def _corrected(self, rate_per_s: float, ttft_s: float, tpot_s: float) -> State:
        by, tail = self.correction, TPOT_P99_OVER_MEAN if self.limits.p99 else 1
        return State(rate_per_s, ttft_s * by.ttft, tpot_s * by.tpot * tail)

    def _prefills_per_s(self, replicas: int, prefill_replicas: int) -> float:
        if self.prefill:
            return prefill_replicas * self.prefill.prefills_per_s
        return inf if self.last.pool.role == "decode" else replicas * self.last.prefills_per_s

    def _loop(self, replicas: int, prefill_replicas: int, batch: int, users: int | None) -> tuple[State, float]:
        """A closed loop with `batch` requests in each replica, and the users for whom that leaves no queue."""
        rate_per_s, ttft_s, tpot_s = self.last.state(batch)
        rate_per_s, held = rate_per_s * replicas, float(batch * replicas)
        prefills_per_s = self._prefills_per_s(replicas, prefill_replicas)
        if self.prefill:
            life_s, rate_per_s = held / rate_per_s, min(rate_per_s, prefills_per_s)
            bunched_per_s = held / (held / prefills_per_s + self.last.evenness * life_s)
            ttft_s += self.prefill.prefill_s(max(rate_per_s, bunched_per_s) / prefill_replicas)
            held += rate_per_s * ttft_s
        asking = users or held
        rounds = 1 if self.demand.kind == "batch" else max(self.demand.requests_for(asking) / asking, 1)
        # All start at once, and those without a place wait for the first answers.
        start_s, queue_s = (
            min(asking, held) / prefills_per_s * self.last.start_slowdown(batch),
            max(asking - held, 0) / rate_per_s,
        )
        if self.limits.p99:
            ttft_s = self._cold_start_s + max(start_s, ttft_s) + queue_s
        else:
            share = 0.5 + (SECOND_ROUND_WAIT * self.last.evenness if rounds >= 2 else 0)
            ttft_s += (self._cold_start_s + max(share * start_s - ttft_s / 2, 0)) / rounds + queue_s * (
                1 - 0.5 / rounds
            )
        if self.prefill:
            rate_per_s /= 1 + min(start_s * rate_per_s / held, 1) / 2 / rounds
        return self._corrected(rate_per_s * self.correction.rate, ttft_s, tpot_s), held

    def _closed(self, replicas: int, prefill_replicas: int) -> Guess:
        last, demand, dp = self.last, self.demand, self.last.pool.dp
        most_per_s = self._prefills_per_s(replicas, prefill_replicas) if self.prefill else inf

        def at(batch: int, users: int | None = None) -> tuple[State, float]:
            return self._loop(replicas, prefill_replicas, batch, users)

        def is_fed(batch: int) -> bool:
            return last.state(batch).requests_per_s * replicas <= most_per_s

        if demand.kind == "open":
            most_users = min(demand.number // 2 or 1, MOST_USERS) if demand.workload.trace else MOST_USERS
            most = max(min(last.places, most_users // replicas), 1)
            aim = AIM / self.correction.caution
            batch = largest(most, lambda batch: is_fed(batch) and self._excess(at(batch)[0]) <= aim)
            # Every rank waits for the busiest, and a step's time has troughs where a graph or a tile is full.
            batches = {batch, *(batch - batch % (dp * step) for step in (1, 8))} - {0}
            guesses = [
                self._guess(Size(replicas, prefill_replicas, min(round(held), most_users)), state)
                for state, held in map(at, sorted(batches))
            ]
            return min(guesses, key=lambda guess: guess.rank)
        users = min(demand.workload.concurrency or demand.number, demand.number)
        most = min(last.places, ceil(users / replicas))
        batch = largest(most, lambda batch: is_fed(batch) and at(batch)[1] < users + replicas) if self.prefill else most
        size, aim_s = Size(replicas, prefill_replicas), self._tpot_s * AIM / self.correction.caution
        if self.serve.max_batch is None and at(batch, users)[0].tpot_s > self._tpot_s and batch > dp:
            each = largest(batch // dp, lambda each: at(each * dp, users)[0].tpot_s <= aim_s)
            capped = self._guess(size._replace(max_batch=each), at(each * dp, users)[0])
            return min(capped, self._guess(size, at(batch, users)[0]), key=lambda guess: guess.rank)
        return self._guess(size, at(batch, users)[0])

    def _open(self, replicas: int, prefill_replicas: int) -> Guess:
        """With no prefill replicas in a design that has them, the pool that decodes is judged alone."""
        last, demand, caution = self.last, self.demand, self.correction.caution
        felt_per_s = demand.felt_rate_per_s * caution
        batch = largest(last.places, lambda batch: last.state(batch).requests_per_s * replicas < felt_per_s)
        _, ttft_s, tpot_s = last.state(min(batch + 1, last.places))
        capacity_per_s = max(last.state(each).requests_per_s for each in (batch, last.places)) * replicas
        if prefill_replicas or last.pool.role != "decode":
            prefills_per_s = self._prefills_per_s(replicas, prefill_replicas)
            if self.prefill:
                ttft_s += self.prefill.prefill_s(felt_per_s / prefill_replicas)
            capacity_per_s = min(capacity_per_s, prefills_per_s)
            if self.limits.p99:
                ttft_s *= max(demand.p99_over_mean_input, 2)
            ttft_s += demand.backlog_s(prefills_per_s / caution, self.limits.p99)
        state = self._corrected(demand.rate_per_s, ttft_s, tpot_s)
        return self._guess(Size(replicas, prefill_replicas), state, capacity_per_s)

    def _fewest_gpus(self) -> Guess | None:
        gpus, serve, size = self.space.gpus, self.serve, self.last.gpus

        def fewest(given: int | None, most: int, guess_of: Callable[[int], Guess]) -> int:
            if given or guess_of(most).excess > 1:
                return given or most
            low, high = 0, most
            while high > low + 1:
                middle = (low + high) // 2
                low, high = (low, middle) if guess_of(middle).excess <= 1 else (middle, high)
            return high

        other = self.prefill.gpus if self.prefill else 0
        given = other and (serve.prefill_replicas or (serve.prefill_gpus or 0) // other)
        most = (gpus - other * (given or 1)) // size
        if most < (serve.replicas or 1) or serve.prefill_gpus not in (None, given * other):
            return None
        replicas = fewest(serve.replicas, most, lambda replicas: self._open(replicas, 0))
        if not other:
            return self._open(replicas, 0)
        guess = self._open(
            replicas, fewest(given, (gpus - replicas * size) // other, lambda n: self._open(replicas, n))
        )
        if guess.excess <= 1:
            return guess
        return min([guess, *(self._open(*split) for split in self._splits())], key=lambda guess: guess.rank)
