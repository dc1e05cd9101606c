"""Flows that share links. This is the one rule of contention: inside a chunk, between chunks, on any fabric."""

from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from math import inf, isclose
from typing import NamedTuple


class LinkUse(NamedTuple):
    """What a flow asks of the links while it runs alone."""

    shares: tuple[float, ...] = ()
    """Of each link's time, from 0 to 1."""
    blocking: float = 0
    """For compute with bursts of traffic in it: the share of that traffic for which the compute stands still."""


NO_LINKS = LinkUse()
MAX_ROUNDS = 100


class Flow(NamedTuple):
    stream: Hashable
    """The flows of one stream run in turn."""
    seconds: float
    """Alone."""
    use: LinkUse = NO_LINKS


def fair_rates(uses: Sequence[LinkUse]) -> list[float]:
    """Each flow's speed, as a share of its speed alone, when all run at once.

    Every link is divided equally among its flows, and what one of them cannot use goes to the others: max-min fairness.
    Two flows that would each keep a link 80% busy run at 0.5 / 0.8 of their speed.
    """
    shares = [{link: share for link, share in enumerate(use.shares) if share} for use in uses]
    demand = {link: sum(each.get(link, 0) for each in shares) for link in set().union(*shares)}
    # A burst meets the other flows even on a link that has room on average, and lasts longer while it does.
    most = [
        1 / (1 + use.blocking * max((share * (demand[link] - share) for link, share in own.items()), default=0))
        for use, own in zip(uses, shares, strict=True)
    ]
    limits = dict.fromkeys(demand, inf)  # the most of its time that each link gives to one flow

    def rate(flow: int, without: int | None = None) -> float:
        return min([most[flow], *(limits[link] / share for link, share in shares[flow].items() if link != without)])

    # Each link in turn sets its limit, from what its flows could use under the other links' limits.
    for _ in range(MAX_ROUNDS):
        before = dict(limits)
        for link in limits:
            limits[link] = _fair_share([own[link] * rate(flow, link) for flow, own in enumerate(shares) if link in own])
        if all(isclose(limits[link], before[link], rel_tol=1e-12) for link in limits):
            break
    rates = [rate(flow) for flow in range(len(uses))]
    busiest = max([1, *(sum(own.get(link, 0) * r for own, r in zip(shares, rates, strict=True)) for link in limits)])
    return [each / busiest for each in rates]  # in case the rounds ran out


def _fair_share(demands: list[float]) -> float:
    """Of one link: what the flows get that could use more. inf if it has room for all."""
    spare = 1.0
    for served, wanted in enumerate(sorted(demands)):
        if wanted > (share := spare / (len(demands) - served)):
            return share
        spare -= wanted
    return inf


@dataclass(eq=False, slots=True)
class Progress:
    flow: Flow
    start_s: float
    """At the earliest."""
    left_s: float
    """At its speed alone."""
    end_s: float = inf


KnownRates = dict[tuple[LinkUse, ...], list[float]]


class Links:
    """Flows in progress. Rates change only when a flow starts or ends, so the clock jumps between those moments."""

    def __init__(self, known_rates: KnownRates | None = None) -> None:
        self.now_s = 0.0
        self._queues: dict[Hashable, deque[Progress]] = {}
        self._free_s: dict[Hashable, float] = {}
        self._rates = {} if known_rates is None else known_rates

    def start(self, flow: Flow, at_s: float) -> Progress:
        """If the clock is past `at_s` already, the flow has run alone since then."""
        progress = Progress(flow, max(at_s, self._free_s.get(flow.stream, 0.0)), flow.seconds)
        if flow.stream in self._queues:
            self._queues[flow.stream].append(progress)
        elif (end_s := progress.start_s + flow.seconds) <= self.now_s:
            progress.end_s = self._free_s[flow.stream] = end_s
        else:
            progress.left_s = min(flow.seconds, end_s - self.now_s)
            self._queues[flow.stream] = deque([progress])
        return progress

    def finish(self, progress: Progress) -> float:
        """Run the clock until that flow has ended, and tell when it did."""
        while progress.end_s == inf:
            self._advance()
        return progress.end_s

    def _advance(self) -> None:
        now_s, next_s, running = self.now_s, inf, []
        for queue in self._queues.values():
            if queue[0].start_s <= now_s:
                running.append(queue[0])
            elif queue[0].start_s < next_s:
                next_s = queue[0].start_s
        uses = tuple([each.flow.use for each in running])
        if (rates := self._rates.get(uses)) is None:
            rates = self._rates[uses] = fair_rates(uses)
        ends_s = [now_s + each.left_s / rate for each, rate in zip(running, rates, strict=True)]
        self.now_s = next_s = min([next_s, *ends_s])
        for each, rate, end_s in zip(running, rates, ends_s, strict=True):
            if end_s > next_s:
                each.left_s -= rate * (next_s - now_s)
                continue
            stream = each.flow.stream
            each.end_s = self._free_s[stream] = next_s
            self._queues[stream].popleft()
            if not self._queues[stream]:
                del self._queues[stream]
