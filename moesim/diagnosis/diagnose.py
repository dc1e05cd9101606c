"""`diagnose`: sets a real job beside its prediction."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from moesim.accuracy.causes import CAUSES, explain_step
from moesim.base import units
from moesim.diagnosis.evidence import from_profile
from moesim.diagnosis.findings import Finding, from_step_time, retries_in_words, shown
from moesim.diagnosis.inputs import Inputs, Source, gather
from moesim.diagnosis.measured import Measured, measured_of, require_step_time, steps_in
from moesim.diagnosis.observed import Observed
from moesim.diagnosis.parts import mixed_parts, side_by_side
from moesim.diagnosis.result import Diagnosis, Predicted
from moesim.diagnosis.switches import switches_left_off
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
    measured = measured_of(inputs, step_time_s)
    result = simulate(without_unexplained(inputs.scenario)) if inputs.scenario else None
    profile, notes, missing = inputs.profile, [*inputs.notes, *_disagreements(inputs)], [*inputs.missing]
    if result and result.scenario is not inputs.scenario:
        notes.append("the prediction leaves out what the topology's calibration could not explain")
    is_slower = bool(result and (measured.step_time_s or 0) > AS_PREDICTED * result.step_time_s)
    parts, findings, ruled_out = side_by_side(None, result.breakdown_s if result else None), [], dict[str, str]()
    if profile:
        steps, about_steps = steps_in(profile, measured.step_time_s)
        notes += about_steps if steps else ["the profile marks no steps, so its seconds are those of its whole span"]
        compared = result if steps and not _is_another_job(result, measured) else None
        observed = Observed(profile, steps or 1, compared)
        mixed = mixed_parts(profile, compared.step.job.plan) if compared else []
        parts, findings = side_by_side(observed.measured_s, observed.predicted_s or None, mixed), from_profile(observed)
        if compared and not is_slower:
            findings = [finding for finding in findings if finding.cause in _SEEN_DIRECTLY and finding.has_evidence]
    if result and is_slower and not findings:
        findings, ruled_out = from_step_time(result, measured)
    elif measured.allocator_retries and not profile:
        findings = [shown("memory", 0.0, f"{retries_in_words(measured)}; a profile would show what they cost")]
    elif measured.allocator_retries:
        notes.append(retries_in_words(measured))
    if not measured.step_time_s:
        missing.append("For the measured step time, add a log that has some steps, or give --step SECONDS.")
    elif is_slower and not profile:
        missing.append(
            "One measurement tells all these apart: a PyTorch profile of two steps on every rank. Add its folder."
        )
    diagnosis = Diagnosis(
        verdict=_verdict(result, measured, findings),
        scenario=inputs.document,
        measured=measured,
        predicted=Predicted.of(result) if result else None,
        profile=profile,
        parts=parts,
        findings=findings,
        ruled_out=ruled_out,
        switches=[],
        missing=missing,
        notes=notes,
        result=result,
        files=inputs.files,
    )
    return _with_switches(diagnosis, result) if result else diagnosis


def _is_another_job(result: Result | None, measured: Measured) -> bool:
    """Or only a piece of a step."""
    seconds = measured.step_time_s
    return bool(result and seconds and seconds * IMPLAUSIBLY_FASTER < result.step_time_interval_s[0])


def _disagreements(inputs: Inputs) -> Iterable[str]:
    if not (inputs.profile and inputs.scenario):
        return
    trace, scenario = inputs.profile.first, inputs.scenario
    if trace.world_size not in (None, scenario.gpus):
        yield f"the profile is of a job of {trace.world_size} ranks, and the scenario has {scenario.gpus} GPUs"
    seen, stated = ((name or "").partition("-")[0] for name in (preset_of_gpu(trace.device), scenario.topology.preset))
    is_other_kind = (trace.device == "CPU") != (scenario.topology.generation == "cpu")
    if is_other_kind or (seen and stated and seen not in scenario.topology.name.lower() and seen != stated):
        yield f"the profile ran on {trace.device}, and the scenario on {scenario.topology.name}"


def _verdict(result: Result | None, measured: Measured, findings: list[Finding]) -> str:
    seconds, first = measured.step_time_s, findings[0] if findings else None
    if not result:
        said = f"A step takes {units.seconds(seconds)}. There is" if seconds else "There is"
        said += " too little to predict it from."
    elif not seconds:
        said = f"A step is predicted to take {units.seconds(result.step_time_s)}, and none was measured."
    else:
        ratio, predicted = seconds / result.step_time_s, f"the predicted {units.seconds(result.step_time_s)}"
        if ratio > AS_PREDICTED:
            said = f"A step takes {units.seconds(seconds)}, {ratio - 1:.0%} longer than {predicted}."
        elif ratio >= 1 / AS_PREDICTED:
            said = f"The job is as fast as predicted: a step takes {units.seconds(seconds)} against {predicted}."
        else:
            said = f"The job is faster than predicted: a step takes {units.seconds(seconds)} against {predicted}."
        if _is_another_job(result, measured):
            return f"{said} Check that this is a whole step of the same job."
    if first and first.has_evidence:
        return f"{said} The evidence points to {first.title}."
    return f"{said} The inputs do not show why." if first and result else said


def _with_switches(diagnosis: Diagnosis, result: Result) -> Diagnosis:
    """A switch's gain depends on what is wrong: CUDA graphs help a slow host, and not a slow GPU."""
    step, notes = result.step, diagnosis.notes
    if diagnosis.profile and (cause := CAUSES.get(diagnosis.cause or "")):
        found = explain_step(cause, step, result.step_time_s + diagnosis.findings[0].seconds)
        if found.size is not None:
            step = step.with_fault(cause.fault(result.scenario), found.size)
            notes = [*notes, f"the switches are simulated with {cause.title}: {found.words}"]
    if step is result.step and diagnosis.findings:
        notes = [*notes, "the switches are simulated on the job as predicted, and leave the gap to it as it is"]
    return replace(diagnosis, switches=switches_left_off(step), notes=notes)
