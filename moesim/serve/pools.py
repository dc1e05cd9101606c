"""A pool is a set of alike replicas. This resolves the fields that a deployment leaves open, and checks the rest."""

from collections.abc import Callable
from dataclasses import dataclass
from math import lcm
from typing import Literal, NamedTuple

from moesim.base.errors import InputError, divisors, suggest_name, suggest_number
from moesim.hardware.topology import Topology
from moesim.model.architecture import Model
from moesim.serve.fields import Deployment
from moesim.software.engines import ENGINES

Role = Literal["both", "prefill", "decode"]
MAX_EP = 512
ALL_TO_ALLS = ("alltoall", "nvlink", "deepep", "deepep-low-latency")


class Degrees(NamedTuple):
    tp: int
    dp: int
    ep: int
    etp: int
    pp: int = 1

    @property
    def stage_gpus(self) -> int:
        return self.tp * self.dp


@dataclass(frozen=True)
class Pool:
    role: Role
    tp: int
    dp: int
    ep: int
    etp: int
    pp: int
    replicas: int
    first_gpu: int
    redundant_experts: int
    dispatcher: str
    two_batch_overlap: bool
    max_batch: int
    max_step_tokens: int

    @property
    def degrees(self) -> Degrees:
        return Degrees(self.tp, self.dp, self.ep, self.etp, self.pp)

    @property
    def stage_gpus(self) -> int:
        return self.tp * self.dp

    @property
    def gpus(self) -> int:
        return self.stage_gpus * self.pp * self.replicas


def splits_heads(model: Model, tp: int) -> bool:
    return all(each.number % tp == 0 or (each.copied and tp % each.number == 0) for each in model.head_counts)


def usual_degrees(model: Model, topology: Topology, stage_gpus: int, pp: int = 1) -> Degrees:
    """TP inside a node, and DP attention with wide EP beyond."""
    if stage_gpus <= max(topology.gpus_per_node, min(topology.gpus_per_domain, 8)) or not model.experts:
        tp = max(each for each in divisors(stage_gpus) if splits_heads(model, each))
    else:
        tp = 1
    return _with_experts(model, tp, stage_gpus // tp, None, None, pp)


def _with_experts(model: Model, tp: int, dp: int, ep: int | None, etp: int | None, pp: int) -> Degrees:
    size = tp * dp
    spreads = bool(model.experts) and (dp > 1 or model.expert_width % size != 0)
    ep = ep or (max(size // etp, 1) if etp else min(size, model.experts) if spreads else 1)
    return Degrees(tp, dp, ep, etp or max(size // ep, 1), pp)


class Crowding(NamedTuple):
    """Of a GPU's usable memory, under some degrees."""

    has_room: bool
    share: float
    """That the weights and the longest request's cache take."""


def _roomy_degrees(
    model: Model, topology: Topology, gpus: int, pp: int, crowding: Callable[[Degrees], Crowding]
) -> Degrees:
    """The smallest usual replica that has room, or else the largest. If that is too small, TP splits more of it."""
    layouts = [usual_degrees(model, topology, each, pp) for each in divisors(gpus // pp)]
    layouts = [each for each in layouts if each.ep * each.etp == each.stage_gpus]
    node = topology.gpus_per_node  # engines launch as many ranks on each node, so other sizes come last
    layouts.sort(key=lambda each: bool(each.stage_gpus % node and node % each.stage_gpus))
    largest = max(layouts, key=lambda each: each.stage_gpus)
    usual = next((each for each in layouts if crowding(each).has_room), largest)
    if crowding(usual).share <= 1:
        return usual
    size = usual.stage_gpus
    tps = [tp for tp in divisors(size) if usual.tp < tp <= topology.gpus_per_node and splits_heads(model, tp)]
    split = [_with_experts(model, tp, size // tp, None, None, pp) for tp in tps]
    lightest = min([usual, *split], key=lambda each: crowding(each).share)
    return lightest if crowding(lightest).share <= 1 else usual


class Choices(NamedTuple):
    """What the user wrote about one pool."""

    prefix: str
    """Of its fields' names."""
    gpus: int
    tp: int | None
    dp: int | None
    ep: int | None
    etp: int | None
    pp: int
    replicas: int | None
    max_step_tokens: int | None


def decoding_gpus(serve: Deployment, gpus: int) -> int:
    if gpus <= (serve.prefill_gpus or 0):
        raise InputError(f"serve.prefill_gpus = {serve.prefill_gpus} leaves none of gpus = {gpus} to decode. Lower it.")
    return gpus - (serve.prefill_gpus or 0)


def pools_of(
    serve: Deployment, model: Model, topology: Topology, gpus: int, crowding: Callable[[Degrees], Crowding]
) -> tuple[Pool, Pool | None]:
    """The pool that decodes, and the one that only prefills. Open degrees make the smallest replica that has room."""
    own_gpus = decoding_gpus(serve, gpus)
    degrees = (serve.tp, serve.dp, serve.ep, serve.etp, serve.pp or 1, serve.replicas)
    own = Choices("serve.", own_gpus, *degrees, serve.max_step_tokens)
    role: Role = "decode" if serve.prefill_gpus else serve.phase
    pool = _pool(role, own, _degrees(own, model, topology, crowding), 0, serve, model, topology)
    if not serve.prefill_gpus:
        return pool, None
    degrees = (serve.prefill_tp, serve.prefill_dp, serve.prefill_ep, None, 1, serve.prefill_replicas)
    other = Choices("serve.prefill_", serve.prefill_gpus, *degrees, serve.prefill_max_step_tokens)
    return pool, _pool("prefill", other, _degrees(other, model, topology, crowding), own_gpus, serve, model, topology)


def _degrees(given: Choices, model: Model, topology: Topology, crowding: Callable[[Degrees], Crowding]) -> Degrees:
    name, gpus, tp, dp, ep, etp, pp, replicas, _ = given
    if gpus % (pp * (replicas or 1)):
        raise InputError(f"{name}replicas x pp = {pp * (replicas or 1)} does not divide the {gpus} GPUs. Change one.")
    if tp and dp:
        size = tp * dp
    elif replicas:
        size = gpus // (pp * replicas)
    elif tp or dp or ep or etp:
        size = lcm(tp or dp or 1, (ep or 1) * (etp or 1))
    else:
        roomy = _roomy_degrees(model, topology, gpus, pp, crowding)
        size, tp = roomy.stage_gpus, roomy.tp
    if size % (tp or dp or 1):
        field = "tp" if tp else "dp"
        raise InputError(f"{name}{field} does not divide a replica's {size} GPUs. Choose one of {divisors(size)}.")
    tp = tp or (size // dp if dp else usual_degrees(model, topology, size).tp)
    degrees = _with_experts(model, tp, size // tp, ep, etp, pp)
    _check_degrees(degrees, given, model)
    return degrees


def _check_degrees(degrees: Degrees, given: Choices, model: Model) -> None:
    (tp, dp, ep, etp, pp), name, size = degrees, given.prefix, degrees.stage_gpus
    if given.gpus % (size * pp) or given.gpus != size * pp * (given.replicas or given.gpus // (size * pp)):
        made = f"{given.replicas} replicas" if given.replicas else "whole replicas"
        raise InputError(
            f"{name}tp x dp x pp = {tp} x {dp} x {pp} GPUs do not make {made} of the pool's {given.gpus} GPUs. "
            "Change the degrees, or the number of GPUs."
        )
    if ep * etp != size:
        raise InputError(f"{name}ep x etp = {ep} x {etp} must equal tp x dp = {size}. Change them, or leave one out.")
    if not splits_heads(model, tp):
        legal = [each for each in divisors(size) if splits_heads(model, each)]
        raise InputError(f"{name}tp = {tp} does not divide the heads of {model.name}. {suggest_number(tp, legal)}")
    if ep > MAX_EP:
        raise InputError(f"{name}ep = {ep} is over the limit of {MAX_EP}. Use more replicas.")
    if pp > model.layers:
        raise InputError(f"serve.pp = {pp} is more than the {model.layers} layers. Lower it.")
    if not model.experts and ep > 1:
        raise InputError(f"{name}ep = {ep}, but {model.name} has no experts. Leave it out.")
    if model.experts and model.expert_width % etp:
        raise InputError(f"{name}etp = {etp} does not divide the experts' width of {model.expert_width}. Raise ep.")


def _pool(
    role: Role, given: Choices, degrees: Degrees, first_gpu: int, serve: Deployment, model: Model, topology: Topology
) -> Pool:
    engine, is_second = ENGINES[serve.engine], first_gpu > 0
    step_tokens = given.max_step_tokens
    if not step_tokens:
        step_tokens = engine.max_step_tokens[max(gib for gib in engine.max_step_tokens if gib <= topology.memory_gib)]
        if engine.splits_step_tokens and role == "both":
            step_tokens = max(step_tokens // degrees.dp, 256)
    max_batch = engine.max_batch if is_second else serve.max_batch or engine.max_batch
    if engine.mixes_phases and role != "prefill":
        max_batch = min(max_batch, max(step_tokens // (1 + (serve.draft_tokens or 0)), 1))
    dispatcher = _dispatcher(serve, degrees, model, topology, is_second)
    overlaps = bool(serve.two_batch_overlap) and dispatcher in ALL_TO_ALLS
    if serve.two_batch_overlap and not overlaps and not is_second:
        raise InputError(
            f"serve.two_batch_overlap hides an all-to-all, which the dispatcher {dispatcher} does not have. Turn it "
            "off, or use DP attention with deepep or deepep-low-latency."
        )
    if overlaps and not engine.two_batch_overlap:
        raise InputError(f"{engine.name} has no two-batch overlap. Turn serve.two_batch_overlap off.")
    return Pool(
        role,
        *degrees,
        replicas=given.gpus // (degrees.stage_gpus * degrees.pp),
        first_gpu=first_gpu,
        redundant_experts=_redundant(serve.redundant_experts, model, degrees.ep, is_second),
        dispatcher=dispatcher,
        two_batch_overlap=overlaps,
        max_batch=max_batch,
        max_step_tokens=step_tokens,
    )


def _redundant(wanted: int | None, model: Model, ep: int, is_second: bool) -> int:
    least = -model.experts % ep
    if wanted and ep == 1 and not is_second:
        raise InputError("serve.redundant_experts need experts that are spread over GPUs. Raise ep, or leave it out.")
    if wanted is None or ep == 1 or (is_second and wanted % ep != least):
        return least
    if wanted % ep != least:
        raise InputError(
            f"{ep} ranks cannot share {model.experts} + {wanted} experts evenly. Set serve.redundant_experts to "
            f"{least}, {least + ep} or a further step of {ep}."
        )
    return wanted


def _dispatcher(serve: Deployment, degrees: Degrees, model: Model, topology: Topology, is_second: bool) -> str:
    """The prefill pool takes the decode pool's where it can."""
    errors = {name: _dispatcher_error(name, degrees, model, topology) for name in ("none", "allreduce", *_ALL)}
    if serve.dispatcher and not errors[serve.dispatcher]:
        return serve.dispatcher
    if serve.dispatcher and not is_second and degrees.stage_gpus > 1:
        legal = [name for name, error in errors.items() if not error]
        raise InputError(f"serve.dispatcher: {serve.dispatcher} {errors[serve.dispatcher]}. {suggest_name('', legal)}")
    if degrees.dp == 1 or not model.experts:
        return "allreduce" if errors["none"] else "none"
    engine = ENGINES[serve.engine]
    usual = [name for name in (*engine.dispatchers, "allgather") if not errors[name]]
    if serve.phase == "both" and not serve.prefill_gpus and not engine.switches_deepep_mode:
        return "deepep" if serve.two_batch_overlap and "deepep" in usual else usual[0]
    if "deepep-low-latency" in usual:  # it stands for the normal mode in prefill
        usual = [name for name in usual if name != "deepep"]
    if serve.two_batch_overlap or degrees.stage_gpus > max(topology.gpus_per_node, 8):  # wide EP
        return next((name for name in usual if name in ALL_TO_ALLS), usual[0])
    return "allgather" if topology.nodes_per_domain == 1 and serve.engine != "deepseek" else usual[0]


_ALL = ("allgather", *ALL_TO_ALLS)


def _dispatcher_error(name: str, degrees: Degrees, model: Model, topology: Topology) -> str:
    size = degrees.stage_gpus
    if name == "none":
        return "is for one GPU" if size > 1 and model.experts else ""
    if not model.experts:
        return "" if name == "allreduce" else "needs a model with experts"
    if name == "allreduce":
        return "needs dp = 1" if degrees.dp > 1 else "needs several GPUs" if size == 1 else ""
    if name == "allgather":
        return "needs dp above 1" if degrees.dp == 1 else ""
    if degrees.etp > 1 or size == 1:
        return "needs ep above 1 and etp = 1"
    if name == "nvlink" and (size > topology.gpus_per_domain or topology.nvlink_kind != "switch"):
        return "needs a replica inside one NVLink domain"
    if name.startswith("deepep") and (topology.generation in ("ampere", "ada") or not topology.has_nvlink):
        return "needs Hopper or later, with NVLink"
    return ""
