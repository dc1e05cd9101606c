"""Terminal reports of simulate and compare for serving scenarios."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from rich.text import Text

from moesim.base import units
from moesim.base.units import milliseconds
from moesim.cli.common import console, show_caveats, show_footnotes, table
from moesim.cli.reports import SMALLEST_SHARE_SHOWN, show_assumptions
from moesim.search.wording import describe_setting, footnotes

if TYPE_CHECKING:
    from moesim.results.comparison import Comparison
    from moesim.results.serving.result import MeanStep, PoolResult, ServingResult


def show_result(result: "ServingResult", all_assumptions: bool) -> None:
    from moesim.results.serving.explain import describe_deployment

    service = result.service
    title = f"{service.model.name} on {service.gpus:,} x {service.topology.name}: {describe_deployment(service)}"
    console.print(title, style="bold")
    facts = table("", "", left=2)
    facts.columns[0].style, facts.columns[0].no_wrap = "bold", True
    for label, text in _facts(result):
        facts.add_row(label, text)
    console.print(facts)
    show_caveats(result.caveats)
    _show_steps(result)
    show_assumptions(result.assumptions, all_assumptions)
    console.print(result.limit, style="bold")


def _facts(result: "ServingResult") -> list[tuple[str, str | Text]]:
    from moesim.results.serving.explain import describe_rate

    (low, high), rate = result.intervals["tokens_per_s_per_gpu"], describe_rate(result.requests_per_s)
    counted = "prompt" if result.serve["phase"] == "prefill" else "output"
    throughput = (f"{result.tokens_per_s_per_gpu:,.0f} {counted} tokens/s per GPU", "bold")
    rows: list[tuple[str, str | Text]] = [
        ("Throughput", Text.assemble(throughput, f" (90% interval {low:,.0f} to {high:,.0f})")),
        ("", f"{rate} requests/s, ${units.rounded(result.usd_per_million_tokens)} per million tokens"),
    ]
    if result.overloaded:
        rows.insert(0, ("Load", Text(f"OVERLOADED at {describe_rate(result.offered_per_s)} requests/s", "bold red")))
    for name in ("ttft", "tpot"):
        if (mean_ms := getattr(result, f"{name}_ms")) is not None:
            interval = " to ".join(map(milliseconds, result.intervals[f"{name}_ms"]))
            tail = f" (90% interval {interval}); p99 {milliseconds(getattr(result, f'{name}_p99_ms'))}"
            rows.append((name.upper(), Text.assemble((milliseconds(mean_ms), "bold"), tail)))
    if result.e2e_ms is not None:
        speed = f", {result.tokens_per_s_per_user:,.0f} tokens/s per user" if result.tokens_per_s_per_user else ""
        rows.append(("End to end", milliseconds(result.e2e_ms) + speed))
    if result.duration_s is not None:
        rows.append(("Duration", f"{units.seconds(result.duration_s)} for {result.requests:,} requests"))
    if result.prefix_hit_share:
        rows.append(("Prefix cache", f"{result.prefix_hit_share:.0%} of prompt tokens"))
    for pool in result.pools:
        rows.append(("Memory" if pool.role == "both" else f"{pool.role.title()} memory", _memory(pool)))
    if result.uncalibrated:
        rows.append(("Uncalibrated", "; ".join(result.uncalibrated)))
    return rows


def _memory(pool: "PoolResult") -> Text:
    gib = pool.memory_gib
    parts = f"weights {gib['weights']:,.0f} GiB, activations {gib['activations']:,.0f}, KV {gib['kv_cache']:,.0f}: "
    if not pool.fits:
        return Text.assemble(parts, ("DOES NOT FIT", "bold red"))
    use = f"; {units.count(pool.kv_capacity_tokens)} tokens per DP rank, {pool.peak_kv_share:.0%} used at most"
    return Text.assemble(parts, ("fits", "green"), use)


def _show_steps(result: "ServingResult") -> None:
    from moesim.results.serving.explain import PARTS

    steps: dict[str, MeanStep] = {
        f"{kind} step" + (f" of the {pool.role} pool" if pool.role not in (kind, "both") else ""): step
        for pool in result.pools
        for kind, step in pool.mean_steps().items()
    }
    rows = table("the mean", *steps)
    rows.add_row("time", *(milliseconds(step.time_ms) for step in steps.values()), style="bold")
    rows.add_row("tokens of the busiest DP rank", *(f"{step.tokens:,}" for step in steps.values()))
    rows.add_row("share of its pool's time", *(f"{step.share_of_time:.0%}" for step in steps.values()))
    for part, words in PARTS.items():
        shares = [step.breakdown_ms.get(part, 0) / step.time_ms for step in steps.values()]
        if max(shares, default=0) >= SMALLEST_SHARE_SHOWN:
            rows.add_row(f"  {words}", *(f"{share:.0%}" for share in shares), style="dim")
    console.print(rows)


def show_comparison(comparison: "Comparison") -> None:
    results, first = comparison.results, comparison.results[0]
    marks, caveats = footnotes(result.caveats for result in results)
    rows = table("", *(f"{result.name} {mark}".strip() for result, mark in zip(results, marks, strict=True)))
    for name, values in comparison.differences().items():
        rows.add_row(name, *(describe_setting(name, value) for value in values), style="dim")
    cells: dict[str, Callable[[ServingResult], str]] = {
        "tokens/s per GPU": lambda r: f"{r.tokens_per_s_per_gpu:,.0f}",
        "  against the first": lambda r: f"{r.tokens_per_s_per_gpu / first.tokens_per_s_per_gpu - 1:+.1%}",
        "TTFT": lambda r: milliseconds(r.ttft_ms),
        "  p99 ": lambda r: milliseconds(r.ttft_p99_ms),
        "TPOT": lambda r: milliseconds(r.tpot_ms),
        "  p99": lambda r: milliseconds(r.tpot_p99_ms),
        "end to end": lambda r: milliseconds(r.e2e_ms),
        "per million tokens": lambda r: f"${units.rounded(r.usd_per_million_tokens)}",
        "fits": lambda r: "yes" if r.fits else "NO",
        "keeps up": lambda r: "NO" if r.overloaded else "yes",
    }
    for label, cell in cells.items():
        rows.add_row(label, *map(cell, results))
    console.print(rows)
    show_footnotes(caveats)
