"""The event simulation: workers that run their steps in order, and send messages as flows on their own links."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from math import inf
from typing import NamedTuple

import simpy

from moesim.sim.links import NO_LINKS, Flow, KnownRates, Links, LinkUse, Progress

MAX_QUEUED_FLOWS = 8  # a worker whose send buffers are full waits
OWN_WORK = "own work"


class Send(NamedTuple):
    flow: Flow
    lead_s: float = 0.0
    """It starts this long before the work ends."""
    blocks: bool = False
    """The worker runs it after the work, and waits for it."""


@dataclass(frozen=True, eq=False)
class Activity:
    """What a step does: some work, whose length may vary from step to step, and some sends."""

    seconds: Sequence[float]
    use: LinkUse = NO_LINKS
    sends: tuple[Send, ...] = ()

    @property
    def held_s(self) -> float:
        """For how long its blocking sends hold the worker, with the links to themselves."""
        return sum(send.flow.seconds for send in self.sends if send.blocks)


WAITING = Activity(())


class Step(NamedTuple):
    activity: int
    sample: int
    """Which of the activity's lengths it takes."""
    needs: tuple[int, ...]
    """Messages that must have arrived."""
    gives: tuple[int, ...]
    """The message that each of the activity's sends carries."""


class Worker(NamedTuple):
    steps: Sequence[Step]
    activities: Sequence[Activity]
    first_sample: int = 0
    opening: Sequence[tuple[int, Flow]] = ()
    """Messages, each with its flow, that start with the simulation."""


class Events(NamedTuple):
    starts_s: list[list[float]]
    ends_s: list[list[float]]
    """Of each worker's steps."""
    arrivals_s: dict[int, float]
    """Of each message."""


class Deadlock(RuntimeError):
    pass


class Outcome(NamedTuple):
    """Of an activity that starts at once with a certain backlog. Longer work only adds unshared time."""

    least_s: float
    """Of the work, for the backlog to land during it; inf if it did not."""
    delay_s: float
    """What the backlog adds to the work."""
    more_s: float
    """What the activity's own sends add."""
    earlier_s: Sequence[float]
    """When the backlog's flows land, from the step's start; inf while in flight."""
    own_s: tuple[float, ...]
    """The same for the activity's sends, from the step's end."""
    backlog: "Backlog"


@dataclass(eq=False, slots=True)
class Backlog:
    """What is left of a worker's flows between two steps. Few differ, so each keeps the outcomes that it has met."""

    flows: tuple[Flow, ...]
    drained_s: tuple[float, ...]
    """When each lands if the worker does nothing else."""
    longest_s: float
    outcomes: dict[Activity, Outcome] = field(default_factory=dict)

    def after_waiting(self, outcome: Outcome, idle_s: float) -> tuple[float, Sequence[float]]:
        """Its delay, and the landings from the wait's start, as only what is left after the wait is shared.

        That is exact for one flow, and interpolated for several.
        """
        if idle_s >= self.longest_s:
            return 0.0, self.drained_s
        landings_s = [
            alone_s + (1 - idle_s / alone_s) * (shared_s - alone_s) if alone_s > idle_s else alone_s
            for alone_s, shared_s in zip(self.drained_s, outcome.earlier_s, strict=True)
        ]
        return outcome.delay_s * (1 - idle_s / self.longest_s), landings_s


class Simulation:
    """A worker runs ahead of SimPy's clock until it needs a message whose arrival is not known yet.

    That is safe because only the worker's own flows share its links. The clock matters while it waits: a flow that
    lands before the message comes has had the links to itself, and any other will share them with the next step.
    """

    def __init__(self) -> None:
        self.env = simpy.Environment()
        self.arrivals_s: dict[int, float] = {}
        self._awaited: dict[int, simpy.Event] = {}
        self._backlogs: dict[tuple[Flow, ...], Backlog] = {}
        self._rates: KnownRates = {}

    def run(self, workers: Sequence[Worker]) -> Events:
        events = Events([[] for _ in workers], [[] for _ in workers], self.arrivals_s)
        for worker, starts_s, ends_s in zip(workers, events.starts_s, events.ends_s, strict=True):
            self.env.process(self._work(worker, starts_s, ends_s))
        self.env.run()
        if self._awaited:
            raise Deadlock(f"workers wait forever for messages {sorted(self._awaited)}")
        return events

    def _work(self, worker: Worker, starts_s: list[float], ends_s: list[float]) -> Generator[simpy.Event, None, None]:
        arrivals_s, awaited, (steps, activities, first_sample, opening) = self.arrivals_s, self._awaited, worker
        flying, backlog = [message for message, _ in opening], self._backlog(tuple(flow for _, flow in opening))
        end_s, most_flying = 0.0, MAX_QUEUED_FLOWS + len(opening)
        for number, sample, needs, gives in steps:
            activity, start_s = activities[number], end_s
            lengths_s = activity.seconds
            work_s = lengths_s[(sample + first_sample) % len(lengths_s)]
            if (outcome := backlog.outcomes.get(activity)) is None or work_s < outcome.least_s:
                outcome = self._outcome(backlog, activity, work_s)
            least_s, delay_s, more_s, earlier_s, own_s, left = outcome
            if flying and earlier_s == backlog.drained_s:  # they land then, whenever this step starts
                flying = self._land(flying, backlog.drained_s, end_s)
            for message in needs:
                if (arrives_s := arrivals_s.get(message)) is None:
                    yield self._wait_for(message, flying, backlog, end_s)
                    arrives_s = arrivals_s[message]
                if arrives_s > start_s:
                    start_s = arrives_s
            if flying and len(flying) > most_flying:
                start_s = max(start_s, end_s + sorted(backlog.drained_s)[-most_flying - 1])

            if earlier_s and least_s == inf and start_s > end_s:
                waited = self._outcome(backlog, WAITING, start_s - end_s)
                _, delay_s, more_s, earlier_s, own_s, left = self._outcome(waited.backlog, activity, work_s)
                flying = self._land(self._land(flying, waited.earlier_s, end_s), earlier_s, start_s)
            elif earlier_s:
                if start_s > end_s:
                    delay_s, earlier_s = backlog.after_waiting(outcome, start_s - end_s)
                flying = self._land(flying, earlier_s, end_s)
            end_s, backlog = start_s + work_s + delay_s + more_s, left
            for message, landing_s in zip(gives, own_s):  # noqa: B905 - as `_land`, but a call or strict costs a tenth
                if landing_s == inf:
                    flying.append(message)
                else:
                    arrivals_s[message] = end_s + landing_s
                    if message in awaited:
                        awaited.pop(message).succeed()
            starts_s.append(start_s)
            ends_s.append(end_s)
        self._land(flying, backlog.drained_s, end_s)

    def _land(self, messages: Sequence[int], landings_s: Sequence[float], from_s: float) -> list[int]:
        """Announces the messages that have landed, and returns the others."""
        flying = []
        for message, landing_s in zip(messages, landings_s):  # noqa: B905
            if landing_s == inf:
                flying.append(message)
            else:
                self.arrivals_s[message] = from_s + landing_s
                if message in self._awaited:
                    self._awaited.pop(message).succeed()
        return flying

    def _wait_for(self, message: int, flying: Sequence[int], backlog: Backlog, idle_from_s: float) -> simpy.Event:
        env = self.env
        announced = self._awaited[message] = simpy.Event(env)
        if not flying:
            return announced
        for own, drained_s in zip(flying, backlog.drained_s):  # noqa: B905
            lands_s = idle_from_s + drained_s
            timer = simpy.Timeout(env, max(lands_s - env.now, 0), (announced, own, lands_s))
            timer.callbacks.append(self._land_if_still_waiting)
        return announced

    def _land_if_still_waiting(self, timer: simpy.Event) -> None:
        announced, message, lands_s = timer.value  # type: ignore[misc]
        if not announced.triggered:
            self._land((message,), (lands_s,), 0.0)

    def _backlog(self, flows: tuple[Flow, ...]) -> Backlog:
        if flows not in self._backlogs:
            links = Links(self._rates)
            drained_s = tuple(map(links.finish, [links.start(flow, 0.0) for flow in flows]))
            self._backlogs[flows] = Backlog(flows, drained_s, links.now_s)
        return self._backlogs[flows]

    def _outcome(self, backlog: Backlog, activity: Activity, work_s: float) -> Outcome:
        if (known := backlog.outcomes.get(activity)) and work_s >= known.least_s:
            return known
        links = Links(self._rates)
        earlier = [links.start(flow, 0.0) for flow in backlog.flows]
        leads_s = sorted({0.0, *(min(send.lead_s, work_s) for send in activity.sends)}, reverse=True)

        def work(seconds: float, use: LinkUse = activity.use) -> float:
            return links.finish(links.start(Flow(OWN_WORK, seconds, use), links.now_s))

        first_send_s = work(work_s - leads_s[0])
        unshared_s = first_send_s - max((each.end_s for each in earlier), default=0.0)
        own: dict[int, Progress] = {}
        for lead_s, next_lead_s in pairwise([*leads_s, 0.0]):
            for at, send in enumerate(activity.sends):
                if not send.blocks and min(send.lead_s, work_s) == lead_s:
                    own[at] = links.start(send.flow, links.now_s)
            work(lead_s - next_lead_s)
        for send in activity.sends:
            if send.blocks:
                work(send.flow.seconds, send.flow.use)
        # Rounding lets backlogs that differ only in their last bits be one.
        flying = [each for each in earlier + [own[at] for at in sorted(own)] if each.end_s == inf]
        repeats = unshared_s >= 0 and all(send.lead_s <= work_s for send in activity.sends)
        outcome = Outcome(
            least_s=work_s - unshared_s if repeats else inf,
            delay_s=first_send_s - (work_s - leads_s[0]),
            more_s=links.now_s - first_send_s - leads_s[0],
            earlier_s=tuple(each.end_s for each in earlier),
            own_s=tuple(own[at].end_s - links.now_s if at in own else 0.0 for at in range(len(activity.sends))),
            backlog=self._backlog(tuple(each.flow._replace(seconds=round(each.left_s, 12)) for each in flying)),
        )
        if repeats:
            backlog.outcomes[activity] = outcome
        return outcome
