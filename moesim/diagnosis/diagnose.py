"""`diagnose`: sets a real job beside its prediction."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from moesim.accuracy.causes import CAUSES, Explanation, explain_step, explanations, step_to_explain_s
from moesim.base import units
from moesim.diagnosis.evidence import from_profile
from moesim.diagnosis.findings import Finding, from_step_time, retries_in_words, shown
from moesim.diagnosis.inputs import Inputs, Source, gather
from moesim.diagnosis.measured import Measured, measured_of, require_step_time, steps_in
from moesim.diagnosis.observed import Observed
from moesim.diagnosis.parts import mixed_parts, side_by_side
from moesim.diagnosis.result import Diagnosis, Predicted
from moesim.diagnosis.switches import switches_left_off
from moesim.diagnosis.timers import from_timers
from moesim.hardware.topology import TopologySource
from moesim.interop.discover import preset_of_gpu
from moesim.results.result import Result
from moesim.results.simulate import simulate
from moesim.scenario.overrides import Overrides
from moesim.scenario.scenario import Scenario
from moesim.train.faults import without_unexplained

AS_PREDICTED = 1.05
IMPLAUSIBLY_FASTER = 2.0
# Ranks are compared with each other for these, or the host's calls name them, so they need no prediction.
_SEEN_DIRECTLY = ("straggler", "skew", "memory", "data_loader", "garbage_collection")


def diagnose(
    files: Source | Iterable[Source],
    overrides: Overrides = (),
    step_time_s: float | None = None,
    topology: TopologySource | None = None,
) -> Diagnosis:
    """`files` are any of: a training log, profiles or their folder, and a scenario or a launch script.

    A scenario or a script replaces the configuration that a log prints, and `step_time_s` the time that it reports.
    """
    require_step_time(step_time_s)
    inputs = gather([files] if isinstance(files, str | Path | Scenario | Mapping) else files, overrides, topology)
    return diagnose_inputs(inputs, step_time_s)


def diagnose_inputs(inputs: Inputs, step_time_s: float | None) -> Diagnosis:
    measured = measured_of(inputs, step_time_s)
    result = simulate(without_unexplained(inputs.scenario)) if inputs.scenario else None
    notes, missing = [*inputs.notes, *_about_memory(result, measured)], [*inputs.missing]
    if result and result.scenario is not inputs.scenario:
        notes.append("the prediction leaves out what the topology's calibration could not explain")
    is_slower = bool(result and (measured.step_time_s or 0) > AS_PREDICTED * result.step_time_s)
    parts, findings, ruled_out = side_by_side(None, result.breakdown_s if result else None), [], dict[str, str]()
    if profile := inputs.profile:
        steps, about_steps = steps_in(profile, measured.step_time_s)
        notes += about_steps
        compared = result if steps and not _is_another_job(result, measured) else None
        observed = Observed(profile, steps or 1, compared)
        mixed = mixed_parts(profile, compared.step.job.plan) if compared else []
        parts = side_by_side(observed.measured_s, observed.predicted_s or None, mixed)
        findings = from_profile(observed) if steps or not measured.step_time_s else []
        if compared and not is_slower:
            findings = [finding for finding in findings if finding.cause in _SEEN_DIRECTLY and finding.has_evidence]
    possible = _possible_causes(result, measured, findings) if result else []
    if not findings:
        findings = from_timers(result if is_slower else None, measured)
        if result and is_slower:
            by_step_time, ruled_out = from_step_time(result, measured, possible)
            seen = {finding.cause for finding in findings}
            findings += [finding for finding in by_step_time if finding.cause not in seen]
            ruled_out = {cause: reason for cause, reason in ruled_out.items() if cause not in seen}
    if measured.allocator_retries and not any(finding.cause == "memory" for finding in findings):
        if profile:
            notes.append(retries_in_words(measured))
        else:
            findings.append(shown("memory", 0.0, f"{retries_in_words(measured)}; a profile would show what they cost"))
    if not measured.step_time_s:
        missing.append("For the measured step time, add a log that has some steps, or give --step SECONDS.")
    elif not profile and not all(finding.has_evidence for finding in findings):
        missing.append(
            "One measurement tells all these apart: a PyTorch profile of two steps on every rank. Add its folder."
        )
    switches, doubts = [], "; ".join(_disagreements(inputs, result))
    if result:
        faults = {CAUSES[each.cause].fault(result.scenario): each.size for each in possible if each.size is not None}
        is_short = any(finding.cause == "memory" and finding.has_evidence for finding in findings)
        switches = switches_left_off(result.step, faults, is_short)
    return Diagnosis(
        verdict=_verdict(result, measured, findings) + (f" But {doubts}." if doubts else ""),
        scenario=inputs.document,
        measured=measured,
        predicted=Predicted.of(result) if result else None,
        profile=profile,
        parts=parts,
        findings=findings,
        ruled_out=ruled_out,
        switches=switches,
        missing=missing,
        notes=notes,
        result=result,
        files=inputs.files,
    )


def _is_another_job(result: Result | None, measured: Measured) -> bool:
    """Or only a piece of a step."""
    seconds = measured.step_time_s
    return bool(result and seconds and seconds * IMPLAUSIBLY_FASTER < result.step_time_interval_s[0])


def _possible_causes(result: Result, measured: Measured, in_profile: list[Finding]) -> list[Explanation]:
    """Each sized. A switch's gain depends on which it is: CUDA graphs help a slow host, and not a slow GPU."""
    if in_profile:
        open_ones = in_profile[:1] if in_profile[0].has_evidence else in_profile
        return [
            explain_step(CAUSES[each.cause], result.step, result.step_time_s + each.seconds)
            for each in open_ones
            if each.cause in CAUSES
        ]
    if not measured.step_time_s:
        return []
    return explanations(result.scenario, step_to_explain_s(result.step, measured.step_time_s))


def _about_memory(result: Result | None, measured: Measured) -> list[str]:
    if result and not result.fits and measured.step_time_s:
        return ["the job ran, so it needs less memory than predicted: check its recomputation and kernels"]
    return []


def _disagreements(inputs: Inputs, result: Result | None) -> Iterable[str]:
    """Signs that the files are not of one job, which would void the verdict."""
    if not result:
        return
    scenario, reserved_gib = result.scenario, inputs.log and inputs.log.peak_reserved_gib
    if reserved_gib and reserved_gib > (size_gib := scenario.topology.memory_gib):
        yield f"the log reserves {reserved_gib:.0f} GiB, and a GPU of {scenario.topology.name} has {size_gib:.0f}"
    if not inputs.profile:
        return
    trace = inputs.profile.first
    if trace.world_size not in (None, scenario.gpus):
        yield f"the profile is of a job of {trace.world_size} ranks, and the scenario has {scenario.gpus} GPUs"
    seen, stated = ((name or "").partition("-")[0] for name in (preset_of_gpu(trace.device), scenario.topology.preset))
    is_other_kind = (trace.device == "CPU") != (scenario.topology.generation == "cpu")
    if is_other_kind or (seen and stated and seen not in scenario.topology.name.lower() and seen != stated):
        yield f"the profile ran on {trace.device}, and the scenario on {scenario.topology.name}"


def _verdict(result: Result | None, measured: Measured, findings: list[Finding]) -> str:
    seconds, first = measured.step_time_s, findings[0] if findings else None
    if not result:
        said = "The inputs tell too little for a prediction."
        said = f"A step takes {units.seconds(seconds)}. {said}" if seconds else said
    elif not seconds:
        said = f"A step is predicted to take {units.seconds(result.step_time_s)}, and none was measured."
    else:
        ratio, predicted = seconds / result.step_time_s, f"the predicted {units.seconds(result.step_time_s)}"
        if ratio > AS_PREDICTED:
            longer = f"{ratio - 1:.0%} longer than" if ratio < 2 else f"{ratio:,.1f} times"
            said = f"A step takes {units.seconds(seconds)}, {longer} {predicted}."
            if not findings:
                return f"{said} No one cause gives that. Check that it is in seconds, and the batch and the GPUs."
        elif ratio >= 1 / AS_PREDICTED:
            said = f"The job is as fast as predicted: a step takes {units.seconds(seconds)} against {predicted}."
        else:
            said = f"The job is faster than predicted: a step takes {units.seconds(seconds)} against {predicted}."
        if _is_another_job(result, measured):
            return f"{said} Check that this is a whole step of the same job."
    if first and first.has_evidence:
        return f"{said} The evidence points to {first.title}."
    return f"{said} The inputs do not show why." if first and result else said
