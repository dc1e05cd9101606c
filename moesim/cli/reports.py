"""Terminal reports of simulate, model, layer and compare."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

import moesim
from moesim.base import units
from moesim.cli.common import console, show_caveats, show_footnotes, table
from moesim.search.wording import degrees_and_schedule, describe_fine_tuning, describe_setting, footnotes

if TYPE_CHECKING:
    from moesim.model.sizes import ModelSizes
    from moesim.results.comparison import Comparison
    from moesim.results.layer import LayerResult
    from moesim.results.result import Result

BAR_WIDTH = 30
SMALLEST_SHARE_SHOWN = 0.02
RANKS_SHOWN = 16
AssumptionsOption = Annotated[bool, typer.Option("--assumptions", help="List every assumption.")]


def plan_summary(plan: dict) -> str:
    degrees, schedule = degrees_and_schedule(plan)
    words = {degrees: True, schedule: plan["pp"] > 1, plan["dispatcher"]: plan["ep"] > 1, plan["precision"]: True}
    return ", ".join([*(word for word, applies in words.items() if applies), *describe_fine_tuning(plan)])


def show_result(result: "Result", all_assumptions: bool) -> None:
    job = result.step.job
    console.print(f"{job.model.name} on {job.gpus:,} x {job.topology.name}: {plan_summary(result.plan)}", style="bold")
    facts = table("", "", left=2)
    facts.columns[0].style, facts.columns[0].no_wrap = "bold", True
    for label, text in _facts(result):
        facts.add_row(label, text)
    for at, advice in enumerate(moesim.advise(result)):
        facts.add_row("" if at else "Try", str(advice))
    console.print(facts)
    show_caveats(result.caveats)
    _show_breakdown(result)
    show_assumptions(result.assumptions, all_assumptions)
    console.print(result.limit, style="bold")


def show_assumptions(assumptions: list[str], in_full: bool) -> None:
    if in_full:
        console.print("\n".join(f"Assumed: {note}" for note in assumptions), style="dim")
    else:
        console.print(f"{len(assumptions)} assumptions were made; --assumptions lists them.", style="dim")


def _verdict(fits: bool) -> Text:
    return Text("fits", "green") if fits else Text("DOES NOT FIT", "bold red")


def _host_memory(result: "Result") -> str:
    return f"{result.host_memory_gib:,.0f} of {result.scenario.topology.host_memory_gib:,.0f} GiB"


def _facts(result: "Result") -> list[tuple[str, str | Text]]:
    from moesim.results.budget_wording import describe_calendar
    from moesim.results.explain import describe_link, ignored_choices
    from moesim.results.result import NETWORK_CASES

    low, high = map(units.seconds, result.step_time_interval_s)
    verdict = _verdict(result.peak_reserved_gib <= result.memory_limit_gib)
    parts = ", ".join(f"{part} {gib:.0f}" for part, gib in result.memory_gib.items())
    slack_gib = result.peak_reserved_gib - result.peak_memory_gib
    rows: list[tuple[str, str | Text]] = [
        ("Step time", Text.assemble((units.seconds(result.step_time_s), "bold"), f" (90% interval {low} to {high})")),
        (
            "Throughput",
            f"{result.tokens_per_s_per_gpu:,.0f} tokens/s per GPU, {result.tflops_per_gpu:,.0f} TFLOPS, "
            f"MFU {result.mfu:.1%} (causal, of BF16)",
        ),
        (
            f"{units.count(result.train_tokens)} tokens",
            f"{units.days(result.days)}, {units.count(result.gpu_hours)} GPU-hours, ${units.count(result.cost_usd)}",
        ),
        ("Calendar", describe_calendar(result)),
        (
            "Memory",
            Text.assemble(f"{result.peak_reserved_gib:,.1f} of {result.memory_limit_gib:.1f} GiB reserved: ", verdict),
        ),
        ("", f"{result.peak_memory_gib:,.1f} allocated on rank {result.fullest_rank}, and {slack_gib:.1f} of slack"),
        ("", parts),
    ]
    if result.plan["offload"]:
        rows.append(
            ("Host memory", Text.assemble(f"{_host_memory(result)} per node: ", _verdict(result.step.fits_host)))
        )
    if result.plan["lora_rank"]:
        rows.append(
            ("Trainable", f"{units.count(result.trainable_parameters)} parameters ({result.plan['lora_targets']})")
        )
    if cases := result.step_time_by_network_s:
        times = (f"{units.seconds(seconds)} {NETWORK_CASES[name]}" for name, seconds in cases.items())
        rows.insert(1, ("", ", ".join(times)))
    if cases := result.step_time_by_cause_s:
        times = (f"{cause} {units.seconds(seconds)}" for cause, seconds in cases.items())
        if max(cases.values()) > (1 + SMALLEST_SHARE_SHOWN) * min(cases.values()):
            rows.insert(1, ("", f"by the cause of the measured step: {', '.join(times)}"))
    traffic, skew = result.all_to_all, result.imbalance
    if link := traffic.bottleneck_link:
        inside = result.scenario.topology.scale_up_name
        sent = f"{inside} {units.size(traffic.nvlink_bytes)}, NIC {units.size(traffic.nic_bytes)}"
        hidden = f"{traffic.hidden_s / result.all_to_all_s:.0%} hidden"
        rows.append(("All-to-all", f"{units.seconds(result.all_to_all_s)} per GPU, {hidden}; {sent}"))
        rows.append(("", f"its busiest link, {link.name}: {link.gb_per_s:.0f} of {link.limit_gb_per_s:.0f} GB/s"))
    if result.bottleneck_link:
        rows.append(("Bottleneck", describe_link(result.bottleneck_link)))
    if skew.cost_s:
        verb = "costs" if skew.cost_s > 0 else "saves"
        change = f"{verb} {units.seconds(abs(skew.cost_s))} ({skew.cost_s / skew.balanced_step_time_s:+.1%})"
        rows.append(("Routing", f"{change} against balanced; most loaded rank {skew.rank_imbalance:.2f}x"))
    if skew.hot_ranks:
        hot = ", ".join(f"{rank.ep_rank} ({rank.share_of_excess:.0%})" for rank in skew.hot_ranks)
        worst = max(skew.hot_ranks, key=lambda rank: rank.worst_load)
        rows.append(("Hot EP ranks", f"{hot} of the excess"))
        rows.append(
            (
                "",
                f"worst: rank {worst.ep_rank} (GPU {worst.global_rank}) "
                f"at {worst.worst_load:.1f}x in layer {worst.worst_layer}",
            )
        )
    if notes := ignored_choices(result.step.job):
        rows.append(("Note", "; ".join(notes)))
    return rows


def _show_breakdown(result: "Result") -> None:
    from moesim.results.result import SHOWN_PARTS

    least_s = SMALLEST_SHARE_SHOWN * result.step_time_s
    shown = {SHOWN_PARTS[part]: s for part, s in result.breakdown_s.items() if s >= least_s or part == "unexplained"}
    if (rest_s := result.step_time_s - sum(shown.values())) > 1e-9:
        shown["the rest"] = rest_s
    parts = table("", "", "", "")
    parts.columns[3].justify = "left"
    for name, seconds in shown.items():
        bar = ("#" if console.options.ascii_only else "█") * round(BAR_WIDTH * seconds / max(shown.values()))
        parts.add_row(name, units.seconds(seconds), f"{seconds / result.step_time_s:.0%}", Text(bar, "cyan"))
    console.print(parts)


def show_model(sizes: "ModelSizes") -> None:
    from moesim.model.layers import KINDS
    from moesim.model.layers.recurrent import Recurrent
    from moesim.model.wording import describe_layers

    parts = sizes.architecture.get("parts", {})
    console.print(sizes.name, style="bold")
    facts = table("", "", left=2)
    facts.columns[0].no_wrap = True
    for label, text in describe_layers(sizes).items():
        facts.add_row(label, text)
    console.print(facts, "")
    rows = table("", "")
    recurrent = any(issubclass(KINDS[part["kind"]], Recurrent) for part in parts.values())
    rows.add_row("Parameters", f"{sizes.parameters / 1e9:,.2f} B")
    for part, count in sizes.parameters_by_part.items():
        label = "attention and other mixers" if part == "attention" and recurrent else part.replace("_", " ")
        rows.add_row(f"  {label}", f"{count / 1e9:,.2f} B", style="dim")
    rows.add_row("Active for a token", f"{sizes.active_parameters / 1e9:,.2f} B")
    if sizes.mtp_parameters:
        rows.add_row("MTP, not counted above", f"{sizes.mtp_parameters / 1e9:,.2f} B")
    rows.add_row(f"Training FLOPs a token (causal, {sizes.seq_len:,} long)", f"{sizes.flops_per_token / 1e9:,.1f} G")
    console.print(rows)
    own = {name: value for name, value in sizes.architecture.items() if name not in ("name", "pattern", "parts")}
    for prefix, fields in (("\n", own), *((f"parts.{name}: ", part) for name, part in parts.items())):
        console.print(prefix + ", ".join(f"{k}={units.setting(v)}" for k, v in fields.items()), style="dim")
    for note in sizes.assumptions:
        console.print(f"Note: {note}")


def show_presets(presets: "list[ModelSizes]") -> None:
    rows = table("preset", "parameters", "active", "experts", "top-k")
    for each in presets:
        experts, top_k = (units.setting(each.architecture.get(name)) for name in ("experts", "top_k"))
        rows.add_row(each.name, units.count(each.parameters), units.count(each.active_parameters), experts, top_k)
    console.print(rows)


def show_layer(result: "LayerResult") -> None:
    which = "The average MoE layer" if result.layer is None else f"Layer {result.layer}"
    phases = " + ".join(
        f"{name} {units.seconds(getattr(result, f'{name}_s'))}" for name in ("dispatch", "experts", "combine")
    )
    console.print(f"{which}, forward: {units.seconds(result.total_s)}\n{phases}", style="bold")
    console.print(
        f"The most loaded rank has {result.rank_imbalance:.2f}x the mean load. A dispatch moves "
        f"{units.size(result.nvlink_bytes)} over scale-up links and {units.size(result.nic_bytes)} over NICs."
    )
    rows = table("EP rank", "rows", "experts", "waiting", "sent", "received", left=0)
    for rank in sorted(result.ranks, key=lambda rank: -rank["experts_s"])[:RANKS_SHOWN]:
        times, sizes = (rank["experts_s"], rank["waiting_s"]), (rank["sent_bytes"], rank["received_bytes"])
        rows.add_row(str(rank["rank"]), f"{rank['rows']:,.0f}", *map(units.seconds, times), *map(units.size, sizes))
    console.print(rows)
    if len(result.ranks) > RANKS_SHOWN:
        console.print(f"The {RANKS_SHOWN} slowest of {len(result.ranks)} ranks; --json has them all.", style="dim")
    show_caveats(result.caveats)


def show_comparison(comparison: "Comparison") -> None:
    from moesim.results.budget_wording import calendar_cost_of, calendar_of
    from moesim.results.result import SHOWN_PARTS

    results, first = comparison.results, comparison.results[0]
    marks, caveats = footnotes(result.caveats for result in results)
    rows = table("", *(f"{result.name} {mark}".strip() for result, mark in zip(results, marks, strict=True)))
    for name, values in comparison.differences().items():
        rows.add_row(name, *(describe_setting(name, value) for value in values), style="dim")
    cells: dict[str, Callable[[Result], str]] = {
        "step time": lambda r: units.seconds(r.step_time_s),
        "  90% interval": lambda r: "{:.3g} to {:.3g} s".format(*r.step_time_interval_s),
        "tokens/s per GPU": lambda r: f"{r.tokens_per_s_per_gpu:,.0f}",
        "  against the first": lambda r: f"{r.tokens_per_s_per_gpu / first.tokens_per_s_per_gpu - 1:+.1%}",
        "MFU (causal)": lambda r: f"{r.mfu:.1%}",
        "reserved memory": lambda r: f"{r.peak_reserved_gib:,.1f} of {r.memory_limit_gib:.1f} GiB",
        "  allocated": lambda r: f"{r.peak_memory_gib:,.1f} GiB",
        "host memory": _host_memory,
        "trainable parameters": lambda r: units.count(r.trainable_parameters),
        "fits": lambda r: "yes" if r.fits else "NO",
        "days": lambda r: f"{r.days:,.1f}",
        "cost": lambda r: f"${units.count(r.cost_usd)}",
        "goodput": lambda r: f"{r.goodput:.1%}",
        "calendar": calendar_of,
        "calendar cost": calendar_cost_of,
    }
    for label, field in {"host memory": "offload", "trainable parameters": "lora_rank"}.items():
        if not any(r.plan[field] for r in results):
            del cells[label]
    for label, cell in cells.items():
        rows.add_row(label, *map(cell, results), style="bold" if label == "step time" else "")
    for part, words in SHOWN_PARTS.items():
        if any(abs(r.breakdown_s.get(part, 0)) >= SMALLEST_SHARE_SHOWN * r.step_time_s for r in results):
            rows.add_row(words, *(units.seconds(r.breakdown_s.get(part, 0)) for r in results))
    console.print(rows)
    show_footnotes(caveats)
