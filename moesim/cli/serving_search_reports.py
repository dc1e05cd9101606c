"""Terminal reports of search, sweep and what-if for serving scenarios."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from moesim.base.units import milliseconds, rounded
from moesim.cli.common import console, show_footnotes, table
from moesim.cli.search_reports import show_points
from moesim.search.wording import footnotes

if TYPE_CHECKING:
    from moesim.search.serving.found import ServingPlan, ServingSearch
    from moesim.search.serving.what_if import ServingWhatIf
    from moesim.search.sweeps import Sweep

TITLES = ["tok/s\n/GPU", "TTFT", "TPOT", "$/M"]
LEGEND = "$/M is dollars per million tokens."


def _cells(figures: Mapping[str, Any], p99: bool = False) -> list[str]:
    ttft, tpot = (milliseconds(figures[f"{name}{'_p99' if p99 else ''}_ms"]) for name in ("ttft", "tpot"))
    return [
        f"{figures['tokens_per_s_per_gpu']:,.0f}",
        "overloaded" if figures["overloaded"] else ttft,
        tpot,
        rounded(figures["usd_per_million_tokens"]),
    ]


def _show_plans(found: "ServingSearch", plans: list["ServingPlan"], numbers: list[str], names_gpu: bool) -> None:
    has_users = any(plan.scenario.workload.concurrency for plan in plans)
    rows = table("#", "deployment", "users" if has_users else "GPUs", "tok/s\n/user", *TITLES, left=2)
    for column in (rows.columns[0], *rows.columns[2:]):
        column.no_wrap = True
    marks, caveats = footnotes(plan.result.caveats for plan in plans)
    for number, plan, mark in zip(numbers, plans, marks, strict=True):
        result = plan.result
        where = f"{result.gpus * plan.copies:,} x {plan.scenario.topology.name}: " if names_gpu else ""
        rows.add_row(
            *(
                number,
                f"{where}{plan.summary} {mark}".strip(),
                f"{plan.scenario.workload.concurrency or result.gpus:,}",
            ),
            f"{result.tokens_per_s_per_user:,.0f}" if result.tokens_per_s_per_user else "-",
            *_cells(vars(result), found.limits.p99),
        )
    console.print(rows)
    show_footnotes(caveats)


def _cluster(plan: "ServingPlan") -> tuple[object, int]:
    """Without users, the table has a column for the GPUs."""
    scenario = plan.scenario
    return scenario.topology, scenario.gpus * plan.copies if scenario.workload.concurrency else 0


def show_search(found: "ServingSearch") -> None:
    for at, line in enumerate(found.why_none()):
        console.print(line, style=None if at else "bold")
    shown = [*found.plans, *found.front]
    names_gpu = len(set(map(_cluster, shown))) > 1
    if found.plans:
        best, limits = found.best.result, found.limits
        where = "" if names_gpu else f" on {best.gpus * found.best.copies:,} x {best.service.topology.name}"
        kept = f"{best.serve['engine']}, {best.serve['weights']} weights, {best.serve['kv_cache']} KV"
        within = f"within {limits.describe()}" if limits.given() else "no limit on latency"
        console.print(f"{best.service.model.name}{where}: {kept}; {within}", style="bold")
        _show_plans(found, found.plans, [str(at) for at in range(1, len(found.plans) + 1)], names_gpu)
        _show_doubts(found)
    if len(found.front) > 1:
        console.print("\nThe front of a user's speed against a GPU's:", style="bold")
        numbers = {id(plan.result): str(at) for at, plan in enumerate(found.plans, 1)}
        _show_plans(found, found.front, [numbers.get(id(plan.result), "") for plan in found.front], names_gpu)
    legend = f"Times are {'p99' if found.limits.p99 else 'means'}. {LEGEND} " if shown else ""
    console.print(f"{legend}{found.plans_considered:,} designs, {found.plans_simulated:,} simulations.", style="dim")
    if found.is_cut_short:
        console.print(
            "The search met its limit on effort, and a cheaper plan may be left. To go on, pass --exhaustive."
        )


def _show_doubts(found: "ServingSearch") -> None:
    best = found.best.result
    low, high = best.intervals["tokens_per_s_per_gpu"]
    ranges = [f"{low:,.0f} to {high:,.0f} tokens/s per GPU"]
    for name in ("ttft", "tpot"):
        if interval := best.intervals.get(f"{name}_ms"):
            ranges.append(f"mean {name.upper()} {' to '.join(map(milliseconds, interval))}")
    console.print(f"\nPlan 1 has 90% intervals of {'; '.join(ranges)}. {best.limit}")
    if best.uncalibrated:
        console.print(f"Uncalibrated: {'; '.join(best.uncalibrated)}.")
    if why := found.why_first():
        console.print(why)


def show_sweep(swept: "Sweep", saved: bool) -> None:
    def cells(row: Mapping[str, Any]) -> list[str]:
        return [
            f"{row['gpus_used']:,.0f}",
            *_cells(row),
            *(milliseconds(row[f"{name}_p99_ms"]) for name in ("ttft", "tpot")),
        ]

    show_points(swept, saved, ["GPUs", *TITLES, "p99\nTTFT", "p99\nTPOT"], cells, LEGEND, failed="none")


def show_what_if(found: "ServingWhatIf") -> None:
    from moesim.results.serving.explain import describe_deployment

    base, service = found.base, found.base.service
    title = f"{service.model.name} on {base.gpus:,} x {service.topology.name}: {describe_deployment(service)}"
    console.print(title, style="bold")
    rows = table("change", "gain", *TITLES, "")
    (mark, *marks), caveats = footnotes([base.caveats, *(change.caveats for change in found.changes)])
    rows.add_row("as it stands", "", *_cells(vars(base)), mark)
    for change, mark in zip(found.changes, marks, strict=True):
        gain = f"{change.speedup - 1:+z.1%}" if change.speedup else ""
        rows.add_row(change.name, gain, *_cells(vars(change)), mark, style="bold" if change.asked else None)
    console.print(rows)
    show_footnotes(caveats)
    gain = (
        "end-to-end speed, as the arrivals fix the throughput" if found.speedup_of == "e2e_ms" else "tokens/s per GPU"
    )
    console.print(
        f"The gain is in {gain}. {LEGEND} The rest of the deployment, the workload and the price of a GPU-hour stay "
        "the same; `sweep --open all` plans anew.",
        style="dim",
    )
