"""A diagnosis in words, for the terminal and the dashboard."""

from typing import TYPE_CHECKING

from moesim.base import units
from moesim.hardware.unexplained import FAULT_TITLES

if TYPE_CHECKING:
    from moesim.diagnosis.findings import Finding
    from moesim.diagnosis.result import Diagnosis
    from moesim.interop.profiles import Profile

UNSORTED_SHOWN = 5


def describe_profile(profile: "Profile") -> str:
    mean, first, ranks = profile.mean, profile.first, len(profile.ranks)
    steps = "1 marked step" if first.step_count == 1 else f"{first.step_count} marked steps"
    return (
        f"Profile: {ranks} of {first.world_size or ranks} ranks on {first.device or 'a GPU'}, "
        f"{steps} in {units.seconds(mean.span_s)}. Idle for {units.seconds(mean.idle_s)}; "
        f"communication is exposed for {units.seconds(mean.exposed_communication_s)}."
    )


def describe_finding(finding: "Finding", has_profile: bool) -> list[tuple[str, str]]:
    """Labelled lines: the cause, its evidence or its size, and what to do next."""
    bound = "up to " if finding.has_evidence and not has_profile else ""
    cost = f", {bound}{units.seconds(finding.seconds)}" if finding.seconds else ""
    return [
        ("Found" if finding.has_evidence else "Could be", finding.title + cost),
        ("Seen" if finding.has_evidence or has_profile else "If", finding.detail),
        ("Try" if finding.has_evidence else "Check", finding.next_step),
    ]


def switch_table(diagnosis: "Diagnosis") -> list[list[str]]:
    """The header, and a row for each switch."""
    causes = diagnosis.switches[0].gain_by_cause_s
    likeliest = [cause for cause in causes if cause == diagnosis.cause and len(causes) > 1]
    rows = [["Switches left off", "simulated gain", *(f"if {cause}" for cause in likeliest), "reserved"]]
    for switch in diagnosis.switches:
        gain = " to ".join(dict.fromkeys(map(units.seconds, (switch.gain_s, switch.most_gain_s))))
        memory = f"{switch.peak_reserved_gib:.1f} GiB" + ("" if switch.fits else ", too much")
        rows.append([switch.name, gain, *(units.seconds(switch.gain_by_cause_s[cause]) for cause in likeliest), memory])
    return rows


def describe_gains(diagnosis: "Diagnosis") -> str:
    """Empty if they are simulated without a fault."""
    if not (causes := diagnosis.switches[0].gain_by_cause_s):
        return ""
    each = FAULT_TITLES[next(iter(causes))] if len(causes) == 1 else "each cause that the inputs leave open"
    return f"The gains are simulated with {each}."
