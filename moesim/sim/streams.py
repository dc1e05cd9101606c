"""One chunk on one site: a host thread feeds a compute stream and communication streams.

Every time is a float where ranks are alike, and otherwise an array over [samples, ranks]. A collective starts when the
slowest rank has reached it, so waiting appears by itself.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from moesim.cost.kernels import Seconds

COMPUTE = "compute"


class Task(NamedTuple):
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
    part: str = ""
    """Of the breakdown, where a transfer is exposed."""
    sync_s: float | None = None
    """If set, the host waits for the transfer's inputs and then this long, because it must read their sizes."""
    detail: Any = None


class Flight(NamedTuple):
    stream_free_s: Seconds
    ready_s: Seconds
    start_s: Seconds
    end_s: Seconds
    part: str


class Streams:
    def __init__(self, arrays: bool, host_lead_s: float, serial_share: float, record: bool = False) -> None:
        """`serial_share` of a task's host time passes before its first large kernel is launched."""
        self.serial_share = serial_share
        self.latest: Callable[[Any, Any], Any] = np.maximum if arrays else max
        self.compute_s: Seconds = 0.0
        self.host_s: Seconds = -host_lead_s
        self.idle_s: dict[str, Seconds] = defaultdict(float)
        """Why the compute stream stood still."""
        self.spans: list[tuple[Task, Seconds, Seconds, Seconds]] | None = [] if record else None
        """Each task with the times at which it was ready, started and ended."""
        self._produced_s: dict[int, Seconds] = defaultdict(float)
        self._free_s: dict[str, Seconds] = defaultdict(float)
        self._flights: dict[Hashable, Flight] = {}

    @staticmethod
    def slowest(seconds: Seconds) -> Seconds:
        return seconds.max(-1, keepdims=True) if isinstance(seconds, np.ndarray) else seconds

    def run(self, task: Task) -> None:
        if task.stream != COMPUTE:
            self._transfer(task)
            return
        for key in task.awaits:
            self._await(key)
        start_s = self.latest(self.compute_s, self.host_s + self.serial_share * task.host_s)
        self.host_s = self.host_s + task.host_s
        end_s = self.latest(start_s + task.seconds, self.host_s)  # the last kernel cannot run before it is launched
        self.idle_s["host"] = self.idle_s["host"] + (end_s - self.compute_s - task.seconds)
        self.compute_s = self._produced_s[task.chain] = end_s
        if self.spans is not None:
            self.spans.append((task, start_s, start_s, end_s))

    def _transfer(self, task: Task) -> None:
        free_s, inputs_s = self._free_s[task.stream], self._produced_s[task.chain]
        if task.sync_s is not None:
            self.host_s = self.latest(self.host_s, self.slowest(inputs_s)) + task.sync_s
        self.host_s = self.host_s + task.host_s
        ready_s = self.latest(inputs_s, free_s)
        start_s = self.latest(self.slowest(ready_s), self.slowest(self.host_s))
        self._free_s[task.stream] = end_s = start_s + task.seconds
        self._flights[task.key] = Flight(free_s, self.slowest(ready_s), start_s, end_s, task.part)
        if self.spans is not None:
            self.spans.append((task, ready_s, start_s, end_s))

    def _await(self, key: Hashable) -> None:
        """The stall is split in order: earlier transfers, the slowest rank, the host, and this transfer."""
        if (flight := self._flights.pop(key, None)) is None:
            return
        queued_s = self.latest(self.compute_s, flight.stream_free_s)
        ready_s = self.latest(queued_s, flight.ready_s)
        start_s = self.latest(ready_s, flight.start_s)
        end_s = self.latest(start_s, flight.end_s)
        idle_s = self.idle_s
        idle_s[flight.part] = idle_s[flight.part] + (queued_s - self.compute_s) + (end_s - start_s)
        idle_s["waiting"] = idle_s["waiting"] + (ready_s - queued_s)
        idle_s["host"] = idle_s["host"] + (start_s - ready_s)
        self.compute_s = end_s

    def produced_s(self, chain: int) -> Seconds:
        return self.slowest(self._produced_s[chain])

    def finish(self, least_s: float) -> Seconds:
        """Wait for everything. Returns the chunk's length, which the host stretches to `least_s`."""
        for key in list(self._flights):
            self._await(key)
        end_s = self.slowest(self.compute_s)
        self.idle_s["waiting"] = self.idle_s["waiting"] + (end_s - self.compute_s)
        self.idle_s["host"] = self.idle_s["host"] + self.latest(least_s - end_s, 0.0)
        return self.latest(end_s, least_s)
