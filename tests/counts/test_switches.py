"""Each software switch changes what it names and nothing else, and recomputation never costs memory."""

import numpy as np
import pytest

import moesim
from moesim.model.tasks import Memory
from moesim.train.recompute import recomputation
from moesim.train.schedules import SCHEDULES
from moesim.train.step import prepare

MODEL = {"base": "deepseek-v2-lite", "layers": 8}
MEGATRON = {
    "framework": "megatron",
    "dispatcher": "hybridep",
    "recompute": "none",
    "unfused": "none",
    "a2a_overlap": False,
    "cuda_graphs": False,
}


def step_of(model=MODEL, gpus=8, **plan):
    plan = {"global_batch": 64, "seq_len": 2048, "ep": 4, "tp": 1, "pp": 1} | plan
    document = {"model": model, "topology": "h100", "gpus": gpus, "plan": plan, "routing": {"policy": "balanced"}}
    return prepare(moesim.load(document))


def works_of(job):
    costs = job.costs(job.first_group)
    return costs, [work for block in dict.fromkeys(job.blocks) for work in costs.works(block).values()]


def kernel_seconds(**plan):
    """By operator."""
    costs, works = works_of(step_of(**plan).job)
    seconds = {}
    for piece in (piece for work in works for piece in costs.pieces(work) if piece.part != "waiting"):
        seconds[piece.name] = seconds.get(piece.name, 0) + float(np.mean(piece.seconds))
    return seconds


@pytest.mark.parametrize(
    ("switch", "operators"),
    [
        ({"cuda_graphs": "full_iteration"}, set()),
        ({"cpu_binding": True}, set()),
        ({"attention_kernel": "flash2"}, {"attention"}),
        ({"expert_kernel": "fused"}, {"expert up", "activation", "expert down"}),
        ({"expert_kernel": "loop"}, {"expert up", "activation", "expert down", "join experts"}),
        ({"loss_kernel": "plain"}, {"cross entropy"}),
        ({"permute_fusion": False}, {"permute", "unpermute"}),
        ({"unfused": "norm"}, {"attention norm", "latent norm", "mlp norm", "final norm"}),
        ({"unfused": "mla_rope"}, {"rotary embedding", "join heads"}),
        ({"unfused": "activation"}, {"activation"}),
        ({"unfused": "router"}, {"router"}),
        ({"unfused": "upcast"}, {"cross entropy"}),
    ],
    ids=lambda value: str(sorted(value) if isinstance(value, set) else value),
)
def test_a_switch_changes_the_time_of_only_its_own_kernels(switch, operators):
    before, after = kernel_seconds(**MEGATRON), kernel_seconds(**MEGATRON | switch)
    assert {name for name in before | after if before.get(name) != after.get(name)} == operators


@pytest.mark.parametrize("release", ["2025-06", "2026-02", "2026-09"])
@pytest.mark.parametrize("model", [MODEL, {"base": "qwen3-30b-a3b", "layers": 2}], ids=["mla", "gqa"])
def test_compiling_spares_the_host_and_memory_traffic_but_no_gemm(release, model):
    plans = [{"model": model, "framework": "torchtitan", "release": release, "compile": on} for on in (False, True)]
    eager, compiled = (works_of(step_of(**plan).job)[1] for plan in plans)
    for name in ("host_s", "seconds"):
        assert sum(getattr(work, name) for work in compiled) < sum(getattr(work, name) for work in eager)
    assert [work.tensor_core_s for work in compiled] == [work.tensor_core_s for work in eager]


def test_hybridep_needs_no_sort_before_it():
    sorts = [
        "sort routed tokens" in kernel_seconds(**MEGATRON | {"dispatcher": name}) for name in ("deepep", "hybridep")
    ]
    assert sorts == [True, False]


def test_an_activation_that_is_fused_into_gemms_is_recomputed_by_a_kernel_of_its_own():
    def rerun(kernel):
        block = step_of(**MEGATRON, expert_kernel=kernel).job.moe_block
        return [task for op in recomputation(block, ("moe_act",)).rerun["experts"] for task in op.forward]

    assert rerun("fused") == rerun("grouped") == [Memory(0, 3 * 1408 * 2)]


PIPELINES = [(2, 4, 16), (2, 16, 64), (4, 8, 32), (4, 16, 64)]


@pytest.mark.parametrize(
    ("schedule", "pp", "layers", "batch"),
    [("1f1b", 1, 2, 8), *((name, *each) for name in SCHEDULES for each in PIPELINES)],
)
def test_full_recomputation_never_needs_more_memory_than_none(schedule, pp, layers, batch):
    framework = "deepseek" if schedule == "dualpipe" else "torchtitan"
    plan = {"framework": framework, "schedule": schedule, "pp": pp, "ep": 2, "global_batch": batch, "micro_batch": 1}
    plan |= {"layout": "even", "a2a_overlap": False} | ({"vp": 2} if schedule == "interleaved" else {})
    none, full = (step_of(MODEL | {"layers": layers}, **plan, recompute=each).memory for each in ("none", "full"))
    assert all(with_it.gib <= without.gib * (1 + 1e-9) for with_it, without in zip(full, none, strict=True))


@pytest.mark.parametrize(
    ("release", "experts", "loss"),
    [
        ("2025", "loop", "plain"),
        ("2026-01", "loop", "plain"),
        ("2026-06", "grouped", "plain"),
        ("latest", "grouped", "chunked"),
    ],
)
@pytest.mark.parametrize("framework", ["transformers", "deepspeed"])
def test_transformers_sorts_tokens_only_for_the_grouped_experts_of_later_releases(framework, release, experts, loss):
    plan = {"framework": framework, "release": release, "ep": 1}
    resolved = step_of(**plan).job.plan
    assert (resolved.expert_kernel, resolved.loss_kernel) == (experts, loss)
    steps = {"sort routed tokens", "find tokens", "group by expert", "join experts"} & kernel_seconds(**plan).keys()
    assert steps == {"find tokens" if experts == "loop" else "sort routed tokens"}
