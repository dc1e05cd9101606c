"""Terminal reports of search, sweep and what-if."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from moesim.base import units
from moesim.cli.common import console, errors, show_caveats, show_footnotes, table
from moesim.cli.reports import plan_summary
from moesim.model.layout import is_layout_string
from moesim.search.wording import (
    SWITCH_LEGEND,
    describe_fine_tuning,
    describe_held,
    describe_skew_limit,
    describe_switches,
    footnotes,
    memory_cell,
    memory_legend,
)

if TYPE_CHECKING:
    from moesim.search.ranking import RankedPlan, Search
    from moesim.search.sweep_file import Row
    from moesim.search.sweeps import Sweep
    from moesim.search.what_if import WhatIf

FEW_PLANS = 50
RULES_SHOWN = 2
ROWS_SHOWN_IF_SAVED = 20


@contextmanager
def live_search(quiet: bool) -> Iterator[tuple[Callable[[int, int], None], Callable[[str], None]]]:
    """Yields callbacks for the progress and for the best plan so far, which show only to a person at a terminal."""
    from rich.progress import BarColumn, Progress, TextColumn
    from rich.table import Column

    hidden = quiet or not (errors.is_terminal and console.is_terminal)
    columns = BarColumn(12), TextColumn("{task.description}", markup=False, table_column=Column(overflow="fold"))
    with Progress(*columns, console=errors, transient=True, disable=hidden, redirect_stdout=False) as bar:
        task = bar.add_task("Searching", total=None)
        yield (
            lambda done, total: bar.update(task, completed=done, total=total),
            lambda words: bar.update(task, description=words, refresh=True),
        )


def _usd(value: float, sign: bool = False) -> str:
    return f"{'' if not sign else '-' if value < 0 else '+'}${units.count(round(abs(value)))}"


def _days(value: float, like: float, sign: str = "") -> str:
    return f"{value:{sign}z,.{2 if like < 10 else 1}f}"


def _memory_titles(offloads: bool) -> list[str]:
    return ["GiB", "host"] if offloads else ["GiB"]


def _memory_cells(figures: Mapping[str, Any], offloads: bool) -> list[str]:
    on_gpu = memory_cell(figures["peak_reserved_gib"], figures["peak_memory_gib"])
    return [on_gpu, f"{figures['host_memory_gib']:,.0f}"] if offloads else [on_gpu]


def _show_plans(plans: list["RankedPlan"], numbers: list[str], clusters: bool, calendar: bool) -> None:
    offloads = any(plan.result.host_memory_gib for plan in plans)
    rows = table(
        "#", "plan", "step", "MFU", *_memory_titles(offloads), "calendar days" if calendar else "days", "cost", left=2
    )
    for column in (rows.columns[0], *rows.columns[2:]):
        column.no_wrap = True
    marks, caveats = footnotes(plan.result.caveats for plan in plans)
    for number, plan, mark in zip(numbers, plans, marks, strict=True):
        result = plan.result
        where = f"{plan.scenario.gpus:,} x {plan.scenario.topology.name}: " if clusters else ""
        rows.add_row(
            number,
            f"{where}{plan.summary} {mark}".strip(),
            *(units.seconds(result.step_time_s), f"{result.mfu:.1%}"),
            *_memory_cells(vars(result), offloads),
            *(_days(result.calendar_days if calendar else result.days, result.days), _usd(result.cost_usd)),
        )
    console.print(rows)
    console.print(memory_legend((plan.result.memory_limit_gib for plan in plans), offloads), style="dim")
    show_footnotes(caveats)


def show_search(found: "Search") -> None:
    if why := found.why_nothing_fits():
        console.print(why, style="bold")
    if found.plans:
        _show_ranking(found)
    elif offered := found.with_more_gpus or found.closest:
        show_caveats(offered.result.caveats)
    for words, plan in found.alternatives():
        console.print(f"\n{words}")
        show_caveats(plan.result.caveats if plan else [])
    if found.held_degrees:
        console.print(f"\n{describe_held(found.held_degrees)}")
    reasons = "; ".join(f"{count:,} {reason}" for reason, count in found.rejected.items() if count)
    console.print(
        f"{found.plans_considered:,} legal plans, {found.plans_simulated:,} simulated. {reasons}".strip(), style="dim"
    )
    if found.illegal:
        rules = "; ".join(f"{rule} ({count:,})" for rule, count in list(found.illegal.items())[:RULES_SHOWN])
        console.print(f"{sum(found.illegal.values()):,} more break a rule, most often: {rules}", style="dim")
    if words := found.how_far_from_best():
        console.print(f"{words} {found.how_to_go_on()}")


def _show_ranking(found: "Search") -> None:
    best, scenario = found.best.result, found.best.scenario
    clusters = len({(each.scenario.gpus, each.scenario.topology) for each in found.plans}) > 1
    where = "" if clusters else f" on {scenario.gpus:,} x {scenario.topology.name}"
    kept = ", ".join([best.plan["framework"], best.plan["precision"], *describe_fine_tuning(best.plan)])
    console.print(
        f"{scenario.model.name}{where}: {kept}; days and cost for {units.count(best.train_tokens)} tokens",
        style="bold",
    )
    _show_plans(
        found.plans,
        [f"{at}~" if each.too_close_to_call else str(at) for at, each in enumerate(found.plans, 1)],
        clusters,
        calendar := found.rank_by == "calendar_days",
    )
    low, high = map(units.seconds, best.step_time_interval_s)
    close = " ~ marks plans too close to it to call." if any(each.too_close_to_call for each in found.plans) else ""
    console.print(f"\nPlan 1 has a 90% interval of {low} to {high}.{close}")
    if is_layout_string(best.plan["layout"]):
        console.print(f"Its layout is {best.layout}")
    if found.best.switches:
        console.print(f"{describe_switches(found.best.switches)} The times above include them.")
    if why := found.why_first():
        console.print(why)
    listed = [each.scenario for each in found.plans]
    numbers = [str(listed.index(each.scenario) + 1) if each.scenario in listed else "" for each in found.pareto]
    title = f"Pareto front of time, memory and cost among {found.pareto_covers}"
    if all(numbers):
        console.print(f"{title}: {', '.join(numbers)}.")
    else:
        console.print(f"{title}:")
        _show_plans(found.pareto, numbers, clusters, calendar)
    if found.plans_considered < FEW_PLANS and not found.held_degrees and scenario.gpus > 1:
        console.print("The scenario leaves little open. --open all searches the whole plan.", style="bold")


def show_sweep(swept: "Sweep", saved: bool) -> None:
    first = next((row for row in swept.rows if not row["error"]), {})
    simulated = [row for row in _rows_shown(swept, saved) if not row["error"]]
    offloads = any(row["host_memory_gib"] for row in simulated)

    def cells(row: "Row") -> list[str]:
        extra = (
            _days(row["days"] - first["days"], first["days"], "+"),
            _usd(row["cost_usd"] - first["cost_usd"], True),
        )
        return [
            *(units.seconds(row["step_time_s"]), f"{row['mfu']:.1%}"),
            *_memory_cells(row, offloads),
            *(_days(row["days"], first["days"]), _usd(row["cost_usd"]), *(extra if row is not first else ())),
        ]

    titles = ["step", "MFU", *_memory_titles(offloads), "days", "cost", "+days", "+cost"]
    show_points(swept, saved, titles, cells, memory_legend(offloads=offloads))


def _rows_shown(swept: "Sweep", saved: bool) -> list["Row"]:
    return swept.rows[:ROWS_SHOWN_IF_SAVED] if saved else swept.rows


def show_points(
    swept: "Sweep",
    saved: bool,
    titles: list[str],
    cells: Callable[["Row"], list[str]],
    legend: str,
    failed: str = "illegal",
) -> None:
    """`cells` gives those under `titles`, for a point that has figures."""
    shown, names = _rows_shown(swept, saved), [name.partition(".")[2] or name for name in swept.fields]
    simulated = [row for row in shown if not row["error"]]
    rows = table(*names, *titles, left=len(names))
    marks, caveats = footnotes(row["caveats"] for row in simulated)
    mark_of = {row["point"]: mark for row, mark in zip(simulated, marks, strict=True)}
    notes: dict[str, list[str]] = {}
    for row in shown:
        values = [units.setting(row[name]) for name in swept.fields]
        notes.setdefault(row["error"] or row["simulated_plan"], []).append("/".join(values))
        if row["error"]:
            rows.add_row(*values, failed)
        else:
            rows.add_row(*values[:-1], f"{values[-1]} {mark_of[row['point']]}".strip(), *cells(row))
    console.print(rows)
    if simulated:
        console.print(legend, style="dim")
    if len(shown) < len(swept.rows):
        console.print(f"and {len(swept.rows) - len(shown):,} more rows, with their caveats, in the file")
    show_footnotes(caveats)
    for note, points in notes.items():
        where = "All" if len(notes) == 1 else ", ".join(points[:4]) + (", ..." if len(points) > 4 else "")
        console.print(f"{where}: {note}", style="dim")


def show_what_if(found: "WhatIf") -> None:
    base, job = found.base, found.base.step.job
    console.print(f"{job.model.name} on {job.gpus:,} x {job.topology.name}: {plan_summary(base.plan)}", style="bold")
    offloads = bool(base.host_memory_gib) or any(change.host_memory_gib for change in found.changes)
    rows = table("change", "step", "speed", *_memory_titles(offloads), "days", "cost", "")
    for column in rows.columns[1:]:
        column.no_wrap = True
    (mark, *marks), caveats = footnotes([base.caveats, *(change.caveats for change in found.changes)])
    rows.add_row(
        *("as it stands", units.seconds(base.step_time_s), ""),
        *_memory_cells(vars(base), offloads),
        *(_days(base.days, base.days), _usd(base.cost_usd), mark),
    )
    for change, mark in zip(found.changes, marks, strict=True):
        rows.add_row(
            *(change.name, units.seconds(change.step_time_s), f"{change.speedup - 1:+z.1%}"),
            *_memory_cells(vars(change), offloads),
            *(_days(change.extra_days, base.days, "+"), _usd(change.extra_cost_usd, True), mark),
            style="bold" if change.asked else None,
        )
    console.print(rows)
    console.print(memory_legend([base.memory_limit_gib], offloads), style="dim")
    show_footnotes(caveats)
    console.print(
        f"Days and cost are for {units.count(base.train_tokens)} tokens. The rest of the plan and the price of a "
        "GPU-hour stay the same; `sweep --open all` plans anew. " + SWITCH_LEGEND,
        style="dim",
    )
    if found.skew_limit:
        console.print(describe_skew_limit(found.skew_limit))
