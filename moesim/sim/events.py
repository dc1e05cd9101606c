"""The event simulation: workers that run their steps in order and pass messages. It knows nothing of training."""

from collections.abc import Generator, Sequence
from typing import NamedTuple

import simpy


class Step(NamedTuple):
    kind: int
    """Which timing it takes."""
    sample: int
    needs: tuple[int, ...]
    """Messages that must have arrived."""
    gives: tuple[int, ...]


class Timing(NamedTuple):
    samples: Sequence[tuple[float, Sequence[float]]]
    """A step's duration, and how long after its start each message that it gives arrives."""
    not_before_s: float = 0.0


class Deadlock(RuntimeError):
    pass


def run_events(
    workers: Sequence[Sequence[Step]], timings: Sequence[Timing], messages: int
) -> list[list[tuple[float, float]]]:
    """The start and end of every worker's steps.

    A step announces its messages' arrival times when it starts. So a worker usually knows when its next step can begin,
    and spends one event on waiting and running together.
    """
    env = simpy.Environment()
    arrival_s: list[float | None] = [None] * messages
    announced: dict[int, simpy.Event] = {}
    timeout = env.timeout

    def work(steps: Sequence[Step], spans: list[tuple[float, float]]) -> Generator[simpy.Event, float, None]:
        end_s = 0.0
        for kind, sample, needs, gives in steps:
            samples, start_s = timings[kind]
            if start_s < end_s:
                start_s = end_s
            now_s = end_s
            for message in needs:
                if (arrives_s := arrival_s[message]) is None:
                    announced[message] = env.event()
                    arrives_s = yield announced[message]
                    now_s = env.now
                if arrives_s > start_s:
                    start_s = arrives_s
            duration_s, delays_s = samples[sample % len(samples)]
            for message, delay_s in zip(gives, delays_s):  # noqa: B905 - strict costs a tenth of the loop
                arrival_s[message] = start_s + delay_s
                if message in announced:
                    announced.pop(message).succeed(start_s + delay_s)
            end_s = start_s + duration_s
            spans.append((start_s, end_s))
            yield timeout(end_s - now_s if end_s > now_s else 0)

    all_spans: list[list[tuple[float, float]]] = [[] for _ in workers]
    for steps, spans in zip(workers, all_spans, strict=True):
        env.process(work(steps, spans))
    env.run()
    if announced:
        raise Deadlock(f"workers wait forever for messages {sorted(announced)}")
    return all_spans
