"""Sorts a log's lines into the attempts of a job that was restarted."""

import re
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from moesim.interop.logs.dumps import Dump
from moesim.interop.logs.steps import Series
from moesim.interop.logs.values import Settings, parse_value

MAX_FACTS = 5_000
TIMER_REPORTS_KEPT = 1_000


class TimerReport(NamedTuple):
    entries_before: int
    seconds: float


@dataclass
class Printed:
    """What an attempt says of itself before it trains."""

    dumps: dict[str, Dump] = field(default_factory=dict)
    facts: Settings = field(default_factory=dict)
    """From single lines."""
    has_begun: bool = False
    """Whether it holds a line that a framework prints once at each start."""

    def settings(self, name: str) -> Settings:
        """Of a dump. Half of one would describe another job, so it gives nothing."""
        return self.dumps[name].settings if name in self.dumps and self.dumps[name].is_whole else {}

    def tell(self, facts: Settings) -> None:
        if len(self.facts) < MAX_FACTS:
            self.facts |= facts


@dataclass
class Attempt:
    printed: Printed
    number: int = 1
    series: dict[str, Series] = field(default_factory=lambda: defaultdict(Series))
    """By the kind of line that reports them."""
    peaks: dict[str, float] = field(default_factory=dict)
    timers: dict[str, deque[TimerReport]] = field(
        default_factory=lambda: defaultdict(partial(deque, maxlen=TIMER_REPORTS_KEPT))
    )

    @property
    def entries(self) -> int:
        return max((len(series.values) for series in self.series.values()), default=0)

    def reach(self, name: str, value: float) -> None:
        self.peaks[name] = max(self.peaks.get(name, 0), value)


class Log:
    """A restart shows only at a framework's opening line. What is said before that waits in `_next`."""

    def __init__(self, rank: Callable[[Attempt], int]) -> None:
        self.current = self._best = Attempt(Printed())
        self.dump: Dump | None = None
        self._next: Printed | None = None
        self._rank = rank

    @property
    def best(self) -> Attempt:
        """The last of those that rank highest."""
        return max(self.current, self._best, key=self._rank)

    @property
    def printed(self) -> Printed:
        if self.current.entries:
            self.relaunch()
        return self._next or self.current.printed

    def is_in_dump(self) -> bool:
        return self.dump is not None and self.dump.is_open

    def relaunch(self) -> None:
        if self._next is None and (self.current.printed.has_begun or self.current.entries):
            self._next = Printed()

    def begin(self) -> None:
        if (printed := self.printed) is not self.current.printed:
            self.restart(printed)
        printed.has_begun = True

    def begin_dump(self, name: str, dump: Dump) -> None:
        self.begin()
        self.dump = self.current.printed.dumps[name] = dump

    def restart(self, printed: Printed) -> None:
        self._best, self._next = self.best, None
        self.current = Attempt(printed, self.current.number + 1)

    def series(self, kind: str) -> Series:
        """For a step's line, which shows that the attempt goes on."""
        if self._next:
            self.current.printed.facts = self._next.facts | self.current.printed.facts
        if self.dump:
            self.dump.is_whole = True
        self._next = self.dump = None
        return self.current.series[kind]


Action = Callable[[Log, re.Match[str]], None]


class Rule(NamedTuple):
    marker: bytes
    """Only lines that hold it are decoded. No colour code may fall within it."""
    pattern: re.Pattern[str]
    act: Action


def tell(log: Log, found: re.Match[str]) -> None:
    """Keeps the named groups as facts."""
    log.printed.tell({name: parse_value(text) for name, text in found.groupdict().items() if text is not None})


def begin_and_tell(log: Log, found: re.Match[str]) -> None:
    log.begin()
    tell(log, found)


def rule(marker: str, pattern: str, act: Action = tell) -> Rule:
    """In `pattern`, INT and REAL stand for numbers that are followed by something, and so were not cut short."""
    pattern = pattern.replace("INT", r"\d{1,12}(?=\D)")
    pattern = pattern.replace("REAL", r"\d{1,12}(?:\.\d{0,30})?(?:[eE][-+]?\d\d?)?(?=[^\d.eE])")
    return Rule(marker.encode(), re.compile(pattern), act)
