"""What a result may say where the topology's measured steps have more than one possible cause."""

from math import exp, hypot, log

from moesim.base import units
from moesim.hardware.unexplained import FAULT_TITLES, Unexplained
from moesim.train.estimate import Estimate
from moesim.train.step import Step

USUAL_GAP = 1.05
LEAST_WIDTH = 0.02  # a judgement: another launch gets other nodes


def calibrated_interval(estimate: Estimate, uncalibrated_s: tuple[float, float]) -> tuple[float, float]:
    """What the measured runs leave of the usual doubt, stretched to hold the step under every candidate cause."""
    width, left = estimate.doubt()
    usual = (abs(log(seconds / estimate.step.simulated_s)) for seconds in uncalibrated_s)
    below, above = (hypot(LEAST_WIDTH, max(width, left * each)) for each in usual)
    by_cause_s = list(estimate.by_cause_s.values())
    if all(1 / USUAL_GAP < ratio < USUAL_GAP for ratio in estimate.unexplained.ratios):
        # Such runs may hide a fault, but give no reason to expect a worse one than before.
        by_cause_s = [min(max(seconds, uncalibrated_s[0]), uncalibrated_s[1]) for seconds in by_cause_s]
    return min([estimate.seconds / exp(below), *by_cause_s]), max([estimate.seconds * exp(above), *by_cause_s])


def assured_seconds(changed: Step, base: Step) -> float:
    """The time of `changed`, raised to what the candidate cause that favours the change least would leave."""
    if not (changed.estimate and base.estimate):
        return changed.seconds
    before_s, after_s = base.estimate.by_cause_s, changed.estimate.by_cause_s
    return max([changed.seconds, *(base.seconds * after_s[cause] / before_s[cause] for cause in after_s)])


def _steps(unexplained: Unexplained) -> str:
    return "the measured step" if len(unexplained.runs) == 1 else f"the {len(unexplained.runs)} measured steps"


def unexplained_caveat(unexplained: Unexplained) -> str:
    return (
        f"matched to {_steps(unexplained)} without knowing where the time goes, so the gain of a change depends on "
        "the cause: see the interval"
    )


def describe_unexplained(step: Step, unexplained: Unexplained) -> str:
    gap = f"{units.seconds(abs(step.unexplained_s))} ({abs(step.unexplained_s) / step.seconds:.0%})"
    if step.unexplained_s >= 0:
        words = f"{gap} of this step is unexplained."
    else:
        words = f"This step is {gap} shorter than simulated, which is unexplained."
    if not unexplained.candidates:
        return f"{words} No single cause gives {_steps(unexplained)}."
    if unexplained.least_ratio < 1 / USUAL_GAP or len(unexplained.candidates) == 1:
        causes = " if " + "; or if ".join(each.words for each in unexplained.candidates)
    else:
        causes = " with any of: " + ", ".join(FAULT_TITLES[each.cause] for each in unexplained.candidates)
    return f"{words} One would get {_steps(unexplained)}{causes}. `moesim diagnose` says how to check."
