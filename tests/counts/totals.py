"""The same totals from a count of real code and from moesim's operators."""

from collections.abc import Iterable
from dataclasses import replace
from importlib.metadata import distributions

import pytest

import moesim
from moesim.model.blocks import Block, model_blocks
from moesim.model.tasks import Attention, Gemm, GroupedGemm, Memory, Task
from moesim.train.job import Job
from moesim.train.recompute import recomputation
from moesim.train.step import prepare

from .harness import Count, Kernel
from .sizes import Sizes

TOLERANCES = {"saved": 0.05, "bytes": 0.1, "launches": 0.2, "peak": 0.15, "flops": 0.03}


def needs(package: str, release: str):
    found = next(iter(distributions(name=package)), None)
    return pytest.mark.skipif(not (found and found.version.startswith(release)), reason=f"needs {package} {release}")


def model_of(sizes: Sizes, kind: str, **changes) -> dict:
    """`kind` is `dense`, `moe` or `mla`."""
    model = {"layers": 1, "hidden": sizes.hidden, "vocab": sizes.vocab, "heads": sizes.heads}
    if kind == "mla":
        model |= {"q_lora_rank": sizes.q_rank, "kv_lora_rank": sizes.kv_rank, "rope_dim": sizes.rope_dim}
        model |= {"head_dim": sizes.head_dim + sizes.rope_dim, "v_head_dim": sizes.head_dim}
    else:
        model |= {"kv_heads": sizes.kv_heads, "head_dim": sizes.head_dim}
    if kind == "dense":
        return model | {"dense_width": sizes.dense_width} | changes
    return model | {"experts": sizes.experts, "top_k": sizes.top_k, "expert_width": sizes.expert_width} | changes


def job_of(model: dict, sizes: Sizes, framework: str, release: str, ep: int = 1, **switches) -> Job:
    plan = {"framework": framework, "release": release, "seq_len": sizes.tokens, "global_batch": ep, "ep": ep}
    scenario = moesim.load({"model": model, "topology": "h100", "gpus": ep, "plan": plan | switches})
    return prepare(scenario).job


def blocks_of(job: Job) -> tuple[Block, ...]:
    """Without the copies of weights out of FSDP's buffers, since no count runs FSDP."""
    kernels = job.shard.kernels._replace(weight_copy_bytes=0)
    return model_blocks(job.model, job.shard._replace(kernels=kernels))


def without(block: Block, *names: str) -> Block:
    return replace(block, operators=tuple(op for op in block.operators if op.name not in names))


def predicted(block: Block, local_experts: int = 0, recompute: tuple[str, ...] = ()) -> dict:
    rows, plan = block.even_rows, recomputation(block, recompute)

    def totals(phase: str, tasks: Iterable[Task]) -> dict[str, float]:
        launches = moved = flops = 0
        for task in tasks:
            if isinstance(task, Memory):
                launches += task.launches + task.expert_launches * local_experts
                moved += task.bytes + task.row_bytes * rows + task.expert_bytes * local_experts
            elif isinstance(task, Gemm | GroupedGemm):
                launches += local_experts if getattr(task, "kernel", "") == "loop" else 1
                flops += task.nominal_flops(rows)
            elif isinstance(task, Attention):
                launches += 1
        return {f"{phase} launches": launches, f"{phase} bytes": moved, f"{phase} flops": flops}

    passing = 2 * block.input_bytes  # the output and its gradient, which `stage_memory` adds
    return {
        **totals("forward", (task for op in block.operators for task in op.forward)),
        **totals("recompute", (task for ops in plan.rerun.values() for op in ops for task in op.forward)),
        **totals("backward", (task for op in block.operators for task in op.backward + op.weight)),
        "saved": plan.kept.at(rows),
        "peak": plan.kept.at(rows) + plan.scratch.at(rows) + passing,
    }


def counted(count: Count, *aside: str) -> dict:
    """Collectives are priced apart, and so are the kernels of the sites `aside`."""

    def is_memory_bound(kernel: Kernel) -> bool:
        # Outside attention, a batched product is a row of weights times each token's outputs.
        return kernel.kind == "memory" or (kernel.name == "bmm" and "attention" not in kernel.site)

    totals = {"saved": count.saved_bytes(), "peak": count.peak_bytes}
    for phase in ("forward", "recompute", "backward"):
        kernels = [k for k in count.select(phase) if k.kind != "collective" and not any(s in k.site for s in aside)]
        totals[f"{phase} launches"] = len(kernels)
        totals[f"{phase} bytes"] = sum(k.read_bytes + k.written_bytes for k in kernels if is_memory_bound(k))
        totals[f"{phase} flops"] = sum(k.flops for k in kernels if not is_memory_bound(k))
    return totals


def assert_close(ours: dict, theirs: dict, **wider: float) -> None:
    """`wider` tolerances are named as the totals, with _ for the space, or by their last word."""

    def tolerance(name: str) -> float:
        return wider.get(name.replace(" ", "_"), (TOLERANCES | wider)[name.split()[-1]])

    wrong = {
        name: round(ours[name] / max(theirs[name], 1), 3)
        for name in theirs
        if abs(ours[name] - theirs[name]) > tolerance(name) * theirs[name]
    }
    assert not wrong, f"moesim over the count: {wrong}"
