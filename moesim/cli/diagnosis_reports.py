"""The terminal report of diagnose."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from rich.text import Text

from moesim.base import units
from moesim.cli.common import console, show_caveats, show_footnotes, table
from moesim.cli.reports import plan_summary
from moesim.hardware.unexplained import FAULT_TITLES

if TYPE_CHECKING:
    from moesim.diagnosis.parts import Part
    from moesim.diagnosis.result import Diagnosis
    from moesim.interop.profiles import Profile

BAR_WIDTH = 20
SMALLEST_SHARE_SHOWN = 0.01
UNSORTED_SHOWN = 5


def show_diagnosis(diagnosis: "Diagnosis") -> None:
    if result := diagnosis.result:
        job = result.step.job
        console.print(
            f"{job.model.name} on {job.gpus:,} x {job.topology.name}: {plan_summary(result.plan)}", style="bold"
        )
    elif diagnosis.scenario:
        console.print("Known so far", style="bold")
        _show_labelled((f"  {name}", units.setting(value)) for name, value in diagnosis.scenario.items() if value)
    _show_totals(diagnosis)
    if diagnosis.profile:
        _show_profile(diagnosis.profile)
    _show_parts(diagnosis)
    _show_findings(diagnosis)
    _show_switches(diagnosis)
    console.print()
    _show_labelled((("Note", note) for note in diagnosis.notes), "dim")
    show_caveats(diagnosis.predicted.caveats if diagnosis.predicted else ())
    console.print(diagnosis.verdict, style="bold")
    show_footnotes(diagnosis.missing)


def _show_labelled(lines: Iterable[tuple[str, str]], style: str = "") -> None:
    rows = table("", "", left=2)
    for line in lines:
        rows.add_row(*line, style=style)
    if rows.row_count:
        console.print(rows)


def _seconds(value: float | None) -> str:
    return "" if value is None else units.seconds(value)


def _show_totals(diagnosis: "Diagnosis") -> None:
    measured, predicted, rows = diagnosis.measured, diagnosis.predicted, table("", "measured", "predicted")
    spread = f" (spread {_seconds(measured.step_time_spread_s)})" if measured.step_time_spread_s else ""
    expected = ""
    if predicted:
        low, high = map(units.seconds, predicted.step_time_interval_s)
        expected = f"{units.seconds(predicted.step_time_s)} ({low} to {high})"
    cells = {"Step time": [_seconds(measured.step_time_s) + spread, expected]}
    for title, name in (("Allocated", "peak_allocated_gib"), ("Reserved", "peak_reserved_gib")):
        sizes = (getattr(side, name, None) for side in (measured, predicted))
        cells[title] = [f"{gib:.1f} GiB" if gib else "" for gib in sizes]
    for title, own in cells.items():
        if any(own):
            rows.add_row(title, *own)
    if rows.row_count:
        console.print(rows)


def _show_profile(profile: "Profile") -> None:
    mean, first, unsorted, ranks = profile.mean, profile.first, profile.unsorted(), len(profile.ranks)
    steps = "1 marked step" if first.step_count == 1 else f"{first.step_count} marked steps"
    console.print(
        f"\nProfile: {ranks} of {first.world_size or ranks} ranks on {first.device or 'a GPU'}, "
        f"{steps} in {units.seconds(mean.span_s)}. Idle for {units.seconds(mean.idle_s)}; "
        f"communication is exposed for {units.seconds(mean.exposed_communication_s)}."
    )
    if unsorted:
        console.print(f"Unsorted: {sum(each['share'] for each in unsorted):.2%} of all kernels' time", style="dim")
    for each in unsorted[:UNSORTED_SHOWN]:
        console.print(f"{each['share']:7.2%} {each['name']}", style="dim", no_wrap=True, overflow="ellipsis")
    if len(unsorted) > UNSORTED_SHOWN:
        console.print(f"        and {len(unsorted) - UNSORTED_SHOWN} more; see --json", style="dim")


def _show_parts(diagnosis: "Diagnosis") -> None:
    parts = diagnosis.parts if diagnosis.profile else diagnosis.bars()
    if len(parts) < 2:
        return
    sides = [side for side in ("measured", "predicted", "gap") if getattr(parts[0], f"{side}_s") is not None]
    longest_s, rows = max(map(_longer_s, parts)), table("", "", *sides, left=2)
    for column in rows.columns[1:]:
        column.no_wrap = True
    for part in parts:
        if _longer_s(part) >= SMALLEST_SHARE_SHOWN * longest_s:
            rows.add_row(part.title, _bar(part, longest_s), *(_seconds(getattr(part, f"{side}_s")) for side in sides))
    console.print()
    console.print(rows)
    if "gap" in sides:
        console.print("█ as predicted  ▓ more  ░ less", style="dim")


def _longer_s(part: "Part") -> float:
    return max(part.measured_s or 0, part.predicted_s or 0)


def _bar(part: "Part", longest_s: float) -> Text:
    measured, predicted = (round(BAR_WIDTH * (side or 0) / longest_s) for side in (part.measured_s, part.predicted_s))
    if part.gap_s is None:
        return Text("█" * max(measured, predicted), "blue")
    both = min(measured, predicted)
    return Text.assemble(("█" * both, "blue"), ("▓" * (measured - both), "red"), ("░" * (predicted - both), "dim"))


def _show_findings(diagnosis: "Diagnosis") -> None:
    for at, finding in enumerate(diagnosis.findings):
        bound = "up to " if finding.has_evidence and not diagnosis.profile else ""
        cost = f", {bound}{units.seconds(finding.seconds)}" if finding.seconds else ""
        label = "Found" if finding.has_evidence else "Could be"
        console.print(("" if at else "\n") + f"{label}: {finding.title}{cost}", style="bold")
        detail = "  Seen" if finding.has_evidence or diagnosis.profile else "  If", finding.detail
        _show_labelled([detail, ("  Try" if finding.has_evidence else "  Check", finding.next_step)])
    if diagnosis.ruled_out:
        console.print("\nNot the whole reason", style="bold")
        _show_labelled(((f"  {cause}", reason) for cause, reason in diagnosis.ruled_out.items()), "dim")


def _show_switches(diagnosis: "Diagnosis") -> None:
    if not diagnosis.switches:
        return
    causes = diagnosis.switches[0].gain_by_cause_s
    likeliest = [cause for cause in causes if cause == diagnosis.cause and len(causes) > 1]
    rows = table("Switches left off", "simulated gain", *(f"if {cause}" for cause in likeliest), "reserved")
    for switch in diagnosis.switches:
        gain = " to ".join(dict.fromkeys(map(units.seconds, (switch.gain_s, switch.most_gain_s))))
        memory = f"{switch.peak_reserved_gib:.1f} GiB" + ("" if switch.fits else ", too much")
        rows.add_row(switch.name, gain, *(units.seconds(switch.gain_by_cause_s[cause]) for cause in likeliest), memory)
    console.print()
    console.print(rows)
    if causes:
        each = FAULT_TITLES[next(iter(causes))] if len(causes) == 1 else "each cause that the inputs leave open"
        console.print(f"The gains are simulated with {each}.", style="dim")
