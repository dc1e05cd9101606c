"""The terminal report of diagnose."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from rich.text import Text

from moesim.base import units
from moesim.cli.common import console, show_caveats, show_footnotes, table
from moesim.cli.reports import plan_summary
from moesim.diagnosis.wording import UNSORTED_SHOWN, describe_finding, describe_gains, describe_profile, switch_table

if TYPE_CHECKING:
    from moesim.diagnosis.parts import Part
    from moesim.diagnosis.result import Diagnosis
    from moesim.interop.profiles import Profile

BAR_WIDTH = 20
SMALLEST_SHARE_SHOWN = 0.01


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
    unsorted = profile.unsorted()
    console.print(f"\n{describe_profile(profile)}")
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
        title, *lines = describe_finding(finding, diagnosis.profile is not None)
        console.print(("" if at else "\n") + ": ".join(title), style="bold")
        _show_labelled((f"  {label}", text) for label, text in lines)
    if diagnosis.ruled_out:
        console.print("\nNot the whole reason", style="bold")
        _show_labelled(((f"  {cause}", reason) for cause, reason in diagnosis.ruled_out.items()), "dim")


def _show_switches(diagnosis: "Diagnosis") -> None:
    if not diagnosis.switches:
        return
    headers, *switches = switch_table(diagnosis)
    rows = table(*headers)
    for switch in switches:
        rows.add_row(*switch)
    console.print()
    console.print(rows)
    if about := describe_gains(diagnosis):
        console.print(about, style="dim")
