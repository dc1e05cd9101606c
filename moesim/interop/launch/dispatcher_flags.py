"""The token dispatcher as Megatron's flags and the libraries' environment, and back."""

from math import ceil
from typing import Any

from moesim.interop.launch.flags import Arguments, Flags
from moesim.train.job import Job

RANK_CAPACITY_HEADROOM = 1.25
HYBRIDEP_OWN_SMS_IN_A_DOMAIN = 24
HYBRIDEP_OWN_SMS_ACROSS = 8
_FLEX = ("deepep", "hybridep")


def dispatcher_flags(job: Job) -> Flags:
    """The SMs are always named, as the libraries' own numbers are not those that are priced."""
    if job.plan.dispatcher not in _FLEX:
        return {"moe-token-dispatcher-type": job.plan.dispatcher} if job.model.experts else {}
    return {
        "moe-token-dispatcher-type": "flex",
        "moe-flex-dispatcher-backend": job.plan.dispatcher,
        "moe-flex-dispatcher-num-sms": job.dispatcher_sms,
    } | _static_shape_flags(job)


def _static_shape_flags(job: Job) -> Flags:
    """To graph dropless experts, HybridEP needs a bound on the rows that one rank receives."""
    if job.plan.cuda_graphs != ("full_iteration",) or job.routing.capacity_factor:
        return {}
    rows = job.traffic().slot_rows.sum(-1, dtype=float)
    factor = ceil(10 * RANK_CAPACITY_HEADROOM * rows.max() / rows.mean()) / 10
    return {"moe-expert-rank-capacity-factor": factor, "moe-use-grouped-tensor": True, "moe-paged-stash": True}


def dispatcher_environment(job: Job) -> dict[str, str]:
    """HybridEP is told how many of a group's ranks share NVLink, and whether that reaches past a node."""
    if job.plan.dispatcher != "hybridep":
        return {}
    ranks = min(job.plan.ep * job.plan.etp, job.wiring.gpus_per_domain)
    spans_nodes = job.topology.nodes_per_domain > 1
    return {"NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN": str(ranks), "USE_MNNVL": str(int(spans_nodes))}


def read_dispatcher(arguments: Arguments, overlaps: bool, notes: list[str]) -> dict[str, Any]:
    if arguments.get("moe-token-dispatcher-type") is None and not overlaps:
        notes.append("no dispatcher is named: allgather was Megatron's default, but in 0.21 it is alltoall")
    known = ("allgather", "alltoall", "alltoall_seq", "flex")
    kind = arguments.choice("moe-token-dispatcher-type", known, "alltoall" if overlaps else "allgather")
    if kind != "flex":
        return {"dispatcher": kind.removesuffix("_seq")}
    arguments.has("moe-enable-deepep")
    backend = arguments.choice("moe-flex-dispatcher-backend", (*_FLEX, "deepepv2"), "deepep")
    if backend == "deepepv2":
        notes.append(
            "deepepv2 is priced as deepep, its first version. It has other kernels and buffers, chooses its own SMs "
            "unless they are named, and is free of deepep's limits on ranks; an export would name deepep"
        )
    name = backend.removesuffix("v2")
    sms = arguments.get("moe-flex-dispatcher-num-sms", int) or arguments.get(f"moe-{name}-num-sms", int)
    return {"dispatcher": name} | ({"dispatcher_sms": sms} if sms else {})


def launched_sms(named: int, job: Job, notes: list[str]) -> dict[str, int]:
    """Plan fields, given the `job` that the other flags describe. The number that moesim would take stays open."""
    if job.plan.dispatcher not in _FLEX or job.plan.dispatcher_sms:
        return {}
    sms = named
    if not named and job.plan.dispatcher == "hybridep":
        crosses = job.plan.ep * job.plan.etp > job.wiring.gpus_per_domain
        sms = HYBRIDEP_OWN_SMS_ACROSS if crosses else HYBRIDEP_OWN_SMS_IN_A_DOMAIN
        notes.append(f"without --moe-flex-dispatcher-num-sms, HybridEP takes its own number of SMs: {sms} are priced")
    return {"dispatcher_sms": sms} if sms and sms != job.dispatcher_sms else {}
