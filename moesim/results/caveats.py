"""Caveats: whatever changes the meaning of a result's figures. Every view and file shows them beside the figures."""

from collections.abc import Iterator

from moesim.results.confidence import unmeasured_of
from moesim.results.unexplained import unexplained_caveat
from moesim.routing.pool import trace_of
from moesim.train.job import Job
from moesim.train.lora import STORED_BYTES
from moesim.train.plan.defaults import leaves_experts_wide
from moesim.train.plan.support import missing_mechanisms
from moesim.train.step import Step


def caveats_of(step: Step) -> list[str]:
    """The gravest first. Plans that share a caveat share its wording, so that a table can state it once."""
    job = step.job
    caveats = [] if step.fits else ["does not fit in memory"]
    if step.is_near_limit:
        caveats.append("memory is so close to the limit that the job may slow down or fail")
    if reasons := missing_mechanisms(job.plan.framework, job.model) + job.setup.unsupported(job.plan):
        caveats.append(f"{job.plan.framework} cannot run this plan: {'; '.join(reasons)}")
    if job.model.experts:
        caveats += _routing_caveats(job)
        is_quantised = job.lora and job.plan.quantized_experts and job.plan.base_weights in STORED_BYTES
        if is_quantised and leaves_experts_wide(job.plan, job.model):
            caveats.append(
                "transformers alone trains with the experts in BF16: keeping them quantised needs a trainer's own "
                "kernels, such as Axolotl's. Without those, set plan.quantized_experts to false"
            )
    if job.model.assumptions:
        caveats.append(f"assumed architecture: {'; '.join(job.model.assumptions)}")
    caveats += job.model.notes
    if job.topology.unexplained:
        caveats.append(unexplained_caveat(job.topology.unexplained))
    _, uncalibrated = unmeasured_of(job)
    if uncalibrated:
        caveats.append(f"uncalibrated: {'; '.join(uncalibrated)}")
    return caveats


def _routing_caveats(job: Job) -> Iterator[str]:
    if share := job.demand.dropped_share:
        yield f"{f'{share:.1%}' if share >= 0.001 else 'under 0.1%'} of routed tokens are dropped"
    if not job.routing.trace:
        return
    trace, layers = trace_of(job.routing, job.model), len(job.model.moe_layer_ids)
    if (trace.layers, trace.experts) != (layers, job.model.experts):
        yield (
            f"routing is extrapolated from a trace of {trace.layers} layers of {trace.experts} experts, where the "
            f"model has {layers} of {job.model.experts}"
        )
    for doubt in trace.suspect:
        yield f"suspect trace: {doubt}"
