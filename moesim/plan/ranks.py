"""Megatron's rank order, tp-cp-ep-dp-pp, with experts folded onto the same GPUs as attention."""

from math import gcd, lcm
from typing import NamedTuple

from moesim.plan.fields import Plan


class Groups(NamedTuple):
    """The global ranks of each group that one GPU belongs to."""

    tp: range
    cp: range
    etp: range
    ep: range
    dense_replicas: range
    dense_shards: range
    expert_replicas: range
    expert_shards: range


def lockstep_size(plan: Plan) -> int:
    """Consecutive ranks that wait for one another in every layer."""
    return lcm(plan.tp * plan.cp, plan.etp * plan.ep)


def shard_counts(plan: Plan, gpus: int) -> tuple[int, int]:
    """Ranks that share out the state of a dense weight, and of an expert's."""
    dense, expert = plan.dp(gpus) * plan.cp, plan.expert_dp(gpus)
    if plan.fsdp:
        return plan.fsdp, gcd(expert, max(plan.fsdp * plan.tp // (plan.ep * plan.etp), 1))
    return (dense, expert) if plan.zero else (1, 1)


def groups_of(rank: int, plan: Plan, gpus: int) -> Groups:
    def group(stride: int, size: int) -> range:
        first = rank - (rank // stride % size) * stride
        return range(first, first + size * stride, stride)

    dense_shards, expert_shards = shard_counts(plan, gpus)
    return Groups(
        tp=group(1, plan.tp),
        cp=group(plan.tp, plan.cp),
        etp=group(1, plan.etp),
        ep=group(plan.etp, plan.ep),
        dense_replicas=group(plan.tp, plan.dp(gpus) * plan.cp),
        dense_shards=group(plan.tp, dense_shards),
        expert_replicas=group(plan.etp * plan.ep, plan.expert_dp(gpus)),
        expert_shards=group(plan.etp * plan.ep, expert_shards),
    )
