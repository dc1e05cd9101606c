"""The unit of speed: one SimPy process yielding 100,000 timeouts, timed in the same run as what it measures."""

import time
from collections.abc import Callable, Iterator

import simpy


def cpu_s(work: Callable[[], object]) -> float:
    start_s = time.process_time()
    work()
    return time.process_time() - start_s


def _timeouts() -> None:
    env = simpy.Environment()

    def tick() -> Iterator[simpy.Event]:
        for _ in range(100_000):
            yield env.timeout(1)

    env.process(tick())
    env.run()


def baseline_s() -> float:
    return min(cpu_s(_timeouts) for _ in range(5))
