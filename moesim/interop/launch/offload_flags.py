"""Offloaded activations as Megatron's flags, and back. Megatron names modules or layers, and a plan gives a share."""

from collections import Counter
from collections.abc import Iterator
from math import isclose
from typing import Any

from moesim.base.errors import InputError, suggest_name
from moesim.interop.launch.flags import Arguments, Flags
from moesim.train.job import Job

_OPERATORS = {  # whose saved inputs each module sends to the host, in the order in which an export takes them
    "expert_fc1": ("expert up",),
    "moe_act": ("activation",),
    "core_attn": ("attention",),
    "attn_proj": ("attention result",),
    "qkv_linear": ("qkv projection", "q down projection", "q up projection", "kv down projection"),
    "attn_norm": ("attention norm",),
    "mlp_norm": ("mlp norm",),
}
_OF_EXPERTS = ("expert_fc1", "moe_act")
_WHOLE_MLP = "fused_group_mlp"
_UNPRICED = ("gdp_qkv", "shortcut_post_norm")
SHARE_DIGITS = 4


def module_shares(job: Job) -> dict[str, float]:
    """Of what the layers keep for backward under even routing, the part that each module can offload."""
    recomputed, kept = set(job.plan.recompute), Counter[tuple[str, bool]]()
    if "full" in recomputed:
        return {}
    for block in (block for stage in job.stage_blocks for block in stage if block.is_layer):
        for op in (op for op in block.operators if not recomputed.intersection(op.freed_by)):
            kept[op.name, op.segment == "experts"] += round(op.saved_bytes + op.saved_row_bytes * block.even_rows)
    sizes = {module: sum(kept[name, module in _OF_EXPERTS] for name in names) for module, names in _OPERATORS.items()}
    return {module: size / kept.total() for module, size in sizes.items() if size}


def _usable_shares(job: Job) -> dict[str, float]:
    """Fused experts, and those that stash their rows under a whole iteration's graph, offload no part of theirs."""
    plan, shares = job.plan, module_shares(job)
    closed = set(_OF_EXPERTS if plan.expert_kernel == "fused" or "full_iteration" in plan.cuda_graphs else ())
    closed |= set() if "core_attn" in shares else {"attn_proj"}
    return {module: share for module, share in shares.items() if module not in closed}


def _whole_layers(job: Job) -> int:
    """How many layers --cpu-offloading-num-layers must name; 0 where it cannot give the plan's share."""
    plan, layers = job.plan, job.plan.activation_offload_share * job.model.layers
    is_whole = isclose(layers, round(layers), rel_tol=1e-3) and round(layers) < job.model.layers
    return round(layers) if is_whole and not (plan.pp > 1 or plan.recompute or plan.cuda_graphs) else 0


def beyond_offload_flags(job: Job) -> Iterator[str]:
    if "activations" not in job.plan.offload or _whole_layers(job):
        return
    if (most := sum(_usable_shares(job).values())) < job.plan.activation_offload_share - 10**-SHARE_DIGITS:
        yield f"megatron's modules can offload an activation_offload_share of at most {int(100 * most) / 100} here"


def activation_offload_flags(job: Job) -> Flags:
    if "activations" not in job.plan.offload:
        return {}
    if layers := _whole_layers(job):
        return {"cpu-offloading-num-layers": layers}
    modules, covered = list[str](), 0.0
    for module, share in _usable_shares(job).items():
        if covered < job.plan.activation_offload_share - 10**-SHARE_DIGITS or not modules:
            modules.append(module)
            covered += share
    flags: Flags = {"fine-grained-activation-offloading": True, "offload-modules": modules}
    if (fraction := round(job.plan.activation_offload_share / covered, SHARE_DIGITS + 2)) < 1:
        flags["activation-offload-fraction"] = fraction
    if "full_iteration" in job.plan.cuda_graphs:  # a graph needs a bound
        flags["fine-grained-offloading-max-inflight-offloads"] = 1
    return flags


def offloads_activations(arguments: Arguments) -> bool:
    return arguments.has("fine-grained-activation-offloading") or bool(arguments.get("cpu-offloading-num-layers", int))


def read_activation_offload(arguments: Arguments, job: Job, notes: list[str]) -> dict[str, Any]:
    """Plan fields, given the `job` that the other flags describe."""
    if layers := arguments.get("cpu-offloading-num-layers", int):
        if not 0 < layers < job.model.layers:
            raise InputError(f"--cpu-offloading-num-layers must be below the {job.model.layers} layers. Lower it.")
        share = layers / job.model.layers
    else:
        modules = set(arguments.values("offload-modules") or ())
        for module in modules - {*_OPERATORS, _WHOLE_MLP, *_UNPRICED}:
            raise InputError(f"--offload-modules {module[:40]} is not known. {suggest_name(module, _OPERATORS)}")
        notes += [
            f"{name} is priced as kept on the GPU, so memory is too high" for name in _UNPRICED if name in modules
        ]
        modules |= set(_OF_EXPERTS if _WHOLE_MLP in modules else ())
        share = sum(share for module, share in module_shares(job).items() if module in modules)
        share *= arguments.get("activation-offload-fraction", float, 1.0)
    if not (share := round(share, SHARE_DIGITS)):
        notes.append("the offloaded modules keep nothing for backward here, so no activations are offloaded")
        return {}
    return {"offload": [*job.plan.offload, "activations"], "activation_offload_share": share}
