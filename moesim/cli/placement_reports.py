"""Terminal reports of place."""

from typing import TYPE_CHECKING, Any

from moesim.base import units
from moesim.base.units import milliseconds
from moesim.cli.common import console, show_caveats, table
from moesim.search.wording import memory_cell, memory_legend

if TYPE_CHECKING:
    from moesim.placement.recommendation import Recommendation
    from moesim.placement.result import PlacementResult
    from moesim.placement.serving.result import ServingPlacementResult
    from moesim.placement.serving.scoring import ServingScore

LINK_NAMES = {"nvlink": "NVLink", "nic": "NIC", "uplink": "uplink"}


def _show_head(result: "Recommendation[Any, Any]", pool: str = "") -> None:
    scenario = result.scenario
    console.print(
        f"{scenario.model.name} on {scenario.gpus:,} x {scenario.topology.name}: {pool}EP{result.ep}, "
        f"{result.redundant or 'no'} redundant experts",
        style="bold",
    )
    console.print(f"Fitted on {result.fitted_on}.")
    console.print(f"Scored on {result.scored_on} (unseen)." if result.unseen else "Scored on the same.")


def _show_end(result: "Recommendation[Any, Any]") -> None:
    for note in result.notes:
        console.print(note)
    show_caveats(result.caveats)
    console.print(result.verdict, style="bold")


def _share(value: float | None) -> str:
    return "" if value is None else f"{value:.0%}"


def show_training(result: "PlacementResult") -> None:
    _show_head(result)
    rows = table("Placement", "Step", "MoE layer", "Max/mean", "Cross-node", "GiB", "Moved")
    for score in result.scores:
        rows.add_row(
            score.placement,
            units.seconds(score.step_time_s),
            units.seconds(score.layer_time_s),
            f"{score.rank_imbalance:.2f}",
            units.size(score.cross_node_bytes),
            memory_cell(score.peak_reserved_gib, score.peak_memory_gib) + ("" if score.fits else "!"),
            _share(score.moved_share),
            style="bold" if score.placement == result.recommended else "",
        )
    console.print("", rows, "", sep="\n")
    console.print(memory_legend(), style="dim")
    if not all(score.fits for score in result.scores):
        console.print("! does not fit in memory")
    if result.moves:
        steps = result.break_even_steps
        console.print(
            f"{result.moves:,} moves carry {units.size(result.moved_bytes)} in {units.seconds(result.move_time_s)}"
            + (f", which is won back in {steps:,} step{'' if steps == 1 else 's'}." if steps else ".")
        )
    if result.unseen:
        console.print(
            f"On the scenario's whole routing, `simulate` gives {units.seconds(result.step_time_s)} with the "
            f"recommended placement and {units.seconds(result.contiguous_step_time_s)} with contiguous."
        )
    _show_end(result)


def show_serving(result: "ServingPlacementResult") -> None:
    _show_head(result, f"{result.phase} steps of {result.step_tokens:,} tokens, ")
    rows = table("Placement", "Step", "Tokens/s per GPU", "TPOT", "TTFT", "Max/mean", "KV GiB", "Moved")
    rows.columns[0].no_wrap = True
    for score in result.scores:
        rows.add_row(
            score.placement,
            milliseconds(score.step_time_ms),
            f"{score.tokens_per_s_per_gpu:,.0f}" + ("*" if score.overloaded else ""),
            milliseconds(score.tpot_ms),
            milliseconds(score.ttft_ms),
            f"{score.rank_imbalance:.2f}",
            f"{score.kv_cache_gib:,.1f}" + ("" if score.fits else "!"),
            _share(score.moved_share),
            style="bold" if score.placement == result.recommended else "",
        )
    console.print("", rows, "", sep="\n")
    if any(score.overloaded for score in result.scores):
        console.print("* overloaded")
    if not all(score.fits for score in result.scores):
        console.print("! does not fit in memory")
    _show_pause(result)
    if result.unseen and result.recommended != result.before.placement:
        console.print(
            f"On the scenario's whole routing, `simulate` gives {_figures(result.after)} with the recommended "
            f"placement, and {_figures(result.before)} today."
        )
    _show_end(result)


def _figures(score: "ServingScore") -> str:
    latencies = {"TPOT": score.tpot_ms, "TTFT": score.ttft_ms}
    words = [f"{name} {milliseconds(value_ms)}" for name, value_ms in latencies.items() if value_ms is not None]
    return ", ".join([f"{score.tokens_per_s_per_gpu:,.0f} tokens/s per GPU", *words])


def _show_pause(result: "ServingPlacementResult") -> None:
    if not (pause := result.pause):
        return
    console.print(
        f"{result.moves:,} moves carry {units.size(pause.moved_bytes)}, {units.size(pause.busiest_gpu_bytes)} of it to "
        f"the busiest GPU. A running pool pauses for about {units.seconds(pause.estimate_s)}. That is uncalibrated: "
        f"the busiest {LINK_NAMES[pause.busiest_link]} alone needs {units.seconds(pause.wire_s)}, and it may reach "
        f"{_duration(pause.high_s)}."
    )
    if result.break_even_s and result.break_even_range_s:
        soonest, latest = map(_duration, result.break_even_range_s)
        console.print(f"The pause is won back after {_duration(result.break_even_s)} ({soonest} to {latest}).")


def _duration(value_s: float) -> str:
    if value_s < 10:
        return units.seconds(value_s)
    if value_s < 120:
        return f"{value_s:.0f} s"
    return f"{value_s / 60:.0f} minutes" if value_s < 7200 else units.days(value_s / 86400)
