"""A whole run in words and cells, alike on the terminal and in the dashboard."""

from typing import TYPE_CHECKING

from moesim.base import units
from moesim.results.ranges import Ranges
from moesim.results.result import Result

if TYPE_CHECKING:
    from moesim.results.budget import Part, RunBudget

BUDGET_HEADERS = ("", "GPUs", "tokens", "step", "training", "goodput", "calendar", "cost")


def calendar_of(result: Result) -> str:
    return "never" if result.leg.is_hopeless else units.days(result.calendar_days)


def calendar_cost_of(result: Result) -> str:
    return "-" if result.leg.is_hopeless else _usd(result.calendar_cost_usd)


def describe_calendar(result: Result) -> str:
    if not (interval := result.ranges.calendar_days_interval):
        return "never finishes"
    calendar = calendar_of(result)
    between = _days_between(*interval).removesuffix(f" {calendar.split()[1]}")
    failures = f", {_failures(result.failures)}" if round(result.failures) else ""
    return f"{calendar} (90%: {between}), {calendar_cost_of(result)}, goodput {result.goodput:.0%}{failures}"


def describe_checkpoints(result: Result) -> str:
    when = "at the end" if result.leg.checkpoints == 1 else f"every {result.checkpoint_interval_s / 60:,.1f} minutes"
    return f"A checkpoint of {units.size(result.checkpoint_bytes)} is saved {when}."


def describe_ranges(ranges: Ranges, failures: float) -> str:
    days, usd, counts = ranges.calendar_days_interval, ranges.calendar_cost_interval_usd, ranges.failures_interval
    if not (days and usd and counts and (alone := ranges.calendar_days_interval_at_step_time)):
        return ""
    money = f"{_usd(usd[0])} to {_usd(usd[1])}"
    whole = f"90% range, with the step time's own interval: {_days_between(*days)}, {money}."
    if not counts[1]:
        return f"{whole} A failure is unlikely."
    return (
        f"{whole} Expect {_failures(failures)} ({counts[0]:,} to {counts[1]:,}); "
        f"their luck alone gives {_days_between(*alone)}."
    )


def budget_rows(run: "RunBudget", marks: list[str]) -> list[tuple[str, ...]]:
    """Under `BUDGET_HEADERS`. `marks` are the parts' footnotes."""

    def figures(each: "Part | RunBudget") -> tuple[str, ...]:
        return (
            units.days(each.days),
            f"{each.goodput:.1%}",
            units.days(each.calendar_days),
            _usd(each.calendar_cost_usd),
        )

    rows: list[tuple[str, ...]] = []
    for part, mark in zip(run.parts, marks, strict=True):
        sizes = f"{part.gpus:,}", units.count(part.train_tokens), units.seconds(part.step_time_s)
        rows.append((f"{part.name} {mark}".strip(), *sizes, *figures(part)))
    if run.spares_cost_usd:
        rows.append(("spares", *[""] * (len(BUDGET_HEADERS) - 2), _usd(run.spares_cost_usd)))
    return [*rows, ("total", "", units.count(run.train_tokens), "", *figures(run))]


def _usd(value: float) -> str:
    return f"${units.count(value)}"


def _days_between(low: float, high: float) -> str:
    (start, unit), end = units.days(low).split(), units.days(high)
    return f"{start} to {end}" if end.endswith(unit) else f"{start} {unit} to {end}"


def _failures(expected: float) -> str:
    return f"{expected:,.0f} failure{'s' if round(expected) != 1 else ''}"
