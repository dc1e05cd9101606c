"""One chunk on one rank group: a host thread feeds a compute stream and communication streams.

Every time is a float where ranks are alike, and otherwise an array over [samples, ranks]. A collective starts when the
slowest rank has reached it, so waiting appears by itself.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from moesim.sim.links import NO_LINKS, Flow, Links, LinkUse, Progress

Seconds = Any
COMPUTE = "compute"


def mean_s(seconds: Seconds) -> float:
    return float(seconds.sum()) / seconds.size if isinstance(seconds, np.ndarray) else seconds


def slowest(seconds: Seconds) -> Seconds:
    return seconds.max(-1, keepdims=True) if isinstance(seconds, np.ndarray) and seconds.shape[-1] > 1 else seconds


class Launch(NamedTuple):
    """Priced work that the host puts on a stream."""

    name: str
    stream: str
    chain: int
    """A transfer sends what the compute issued before it in its own chain produced."""
    seconds: Seconds
    host_s: float
    awaits: tuple[Hashable, ...] = ()
    """Transfers that must have landed."""
    key: Hashable = None
    """By which a transfer is awaited."""
    traffic: str = ""
    """The part of the breakdown that takes the time for which its traffic holds compute up."""
    use: LinkUse = NO_LINKS
    sync_s: float | None = None
    """If set, the host waits for the transfer's inputs and then this long, because it must read their sizes."""
    detail: Any = None


class TimedLaunch(NamedTuple):
    launch: Launch
    ready_s: Seconds
    start_s: Seconds
    end_s: Seconds


class Flight(NamedTuple):
    """A transfer as it would run with the links to itself, and as it does run on them."""

    span: TimedLaunch
    stream_free_s: Seconds
    progress: Progress | None


class Streams:
    def __init__(
        self,
        arrays: bool,
        host_lead_s: float,
        serial_share: float,
        links: Links | None = None,
        explain: bool = False,
    ) -> None:
        """`serial_share` of a launch's host time passes before its first large kernel starts.

        On `links`, launches run once more at their mean times; what sharing adds there is added to every sample.
        """
        self.serial_share, self.links, self.explain = serial_share, links, explain
        self.latest: Callable[[Any, Any], Any] = np.maximum if arrays else max
        self.compute_s: Seconds = 0.0
        self.host_s: Seconds = -host_lead_s
        self.idle_s: dict[str, Seconds] = defaultdict(float)
        """With `explain`: why the compute stream stood still."""
        self.spans: list[TimedLaunch] = []
        """With `explain`; the launches of one stream are in order."""
        self._produced_s: dict[int, Seconds] = defaultdict(float)
        self._free_s: dict[str, Seconds] = defaultdict(float)
        self._flights: dict[Hashable, Flight] = {}

    def run(self, launch: Launch) -> None:
        if launch.stream != COMPUTE:
            self._transfer(launch)
            return
        for key in launch.awaits:
            if key in self._flights:
                self._await(key)
        start_s = self.latest(self.compute_s, self.host_s + self.serial_share * launch.host_s)
        self.host_s = self.host_s + launch.host_s
        seconds, delay_s = launch.seconds, 0.0
        if self.links and launch.use.shares and self._flights:
            delay_s = self._delay_s(self._share(launch, start_s), start_s + seconds)
            seconds = seconds + delay_s
        end_s = self.latest(start_s + seconds, self.host_s)  # the last kernel cannot run before it is launched
        if self.explain:
            self.idle_s["host"] = self.idle_s["host"] + (end_s - self.compute_s - seconds)
            if delay_s:
                self.idle_s[launch.traffic] = self.idle_s[launch.traffic] + delay_s
            self.spans.append(TimedLaunch(launch, start_s, start_s, end_s))
        self.compute_s = self._produced_s[launch.chain] = end_s

    def _transfer(self, launch: Launch) -> None:
        free_s, inputs_s = self._free_s[launch.stream], self._produced_s[launch.chain]
        if launch.sync_s is not None:
            self.host_s = self.latest(self.host_s, slowest(inputs_s)) + launch.sync_s
        self.host_s = self.host_s + launch.host_s
        ready_s = self.latest(inputs_s, free_s)
        start_s = self.latest(slowest(ready_s), slowest(self.host_s))
        self._free_s[launch.stream] = end_s = start_s + launch.seconds
        progress = self._share(launch, start_s) if self.links else None
        self._flights[launch.key] = Flight(TimedLaunch(launch, ready_s, start_s, end_s), free_s, progress)

    def _share(self, launch: Launch, start_s: Seconds) -> Progress:
        assert self.links
        return self.links.start(Flow(launch.stream, mean_s(launch.seconds), launch.use), mean_s(start_s))

    def _delay_s(self, progress: Progress, end_alone_s: Seconds) -> float:
        assert self.links
        return max(self.links.finish(progress) - mean_s(end_alone_s), 0.0)

    def _await(self, key: Hashable) -> None:
        span, stream_free_s, progress = self._flights.pop(key)
        if progress:
            span = span._replace(end_s=span.end_s + self._delay_s(progress, span.end_s))
        if self.explain:  # the stall is split in order: earlier transfers, the slowest rank, the host, this transfer
            queued_s = self.latest(self.compute_s, stream_free_s)
            ready_s = self.latest(queued_s, slowest(span.ready_s))
            start_s = self.latest(ready_s, span.start_s)
            exposed_s = (queued_s - self.compute_s) + (self.latest(start_s, span.end_s) - start_s)
            idle_s, traffic = self.idle_s, span.launch.traffic
            idle_s[traffic] = idle_s[traffic] + exposed_s
            idle_s["waiting"] = idle_s["waiting"] + (ready_s - queued_s)
            idle_s["host"] = idle_s["host"] + (start_s - ready_s)
            self.spans.append(span)
        self.compute_s = self.latest(self.compute_s, span.end_s)

    def produced_s(self, chain: int) -> Seconds:
        return slowest(self._produced_s[chain])

    def finish(self, **least_s: float) -> Seconds:
        """Wait for everything. Returns the chunk's length, which each of `least_s` stretches under its own name."""
        for key in list(self._flights):
            self._await(key)
        end_s = slowest(self.compute_s)
        self.idle_s["waiting"] = self.idle_s["waiting"] + (end_s - self.compute_s)
        for part, seconds in least_s.items():
            self.idle_s[part] = self.idle_s[part] + self.latest(seconds - end_s, 0.0)
            end_s = self.latest(end_s, seconds)
        return end_s
