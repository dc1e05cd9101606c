"""moesim's operators against counts of the frameworks' own layers and losses."""

import pytest
import torch

from moesim.model.eager import SYNC_LAUNCHES

from . import megatron_layers, torchtitan_0_2_layers, torchtitan_layers, transformers_layers
from .sizes import COARSE, FINE
from .totals import assert_close, blocks_of, counted, job_of, model_of, needs, predicted, without

pytestmark = pytest.mark.parametrize("sizes", [FINE, COARSE], ids=["fine", "coarse"])
needs_torchtitan_0_2, needs_torchtitan = needs("torchtitan", "0.2"), needs("torchtitan", "0.5")
needs_megatron = needs("megatron_core", "0.21")


def torchtitan_model(family, sizes):
    if family == "llama3":
        return model_of(sizes, "dense", head_dim=0)
    if family.startswith("deepseek"):
        return model_of(sizes, "mla", shared_experts=1)
    return model_of(sizes, "dense" if family == "qwen3-dense" else "moe", qk_norm=True)


def tolerances(recompute):
    if recompute == "none":
        return {}
    # One count serves every RoPE and every sort, and they weigh more among the few kernels that are rerun. The peak
    # depends on when a policy lets go of what it has kept, which moesim does not follow.
    wider = {"recompute_launches": 0.3, "recompute_bytes": 0.15, "peak": 0.2}
    # Beside a block's input, full recomputation keeps the routing's indices, which are much only at these widths.
    return wider | ({"saved": 0.2} if recompute == "full" else {})


def without_peak(totals):
    """A loop's peak depends on how far the sums of the weights' gradients have come, which are not activations."""
    return {name: total for name, total in totals.items() if name != "peak"}


def layer_totals(job, *aside):
    return predicted(without(blocks_of(job)[1], *aside), job.local_experts, job.plan.recompute)


@needs_torchtitan_0_2
@pytest.mark.parametrize("recompute", ["none", "selective", "full"])
@pytest.mark.parametrize(("family", "ep"), [("llama3", 1), ("qwen3", 1), ("qwen3", 4), ("deepseek_v3", 4)])
def test_torchtitan_0_2(sizes, family, ep, recompute):
    job = job_of(torchtitan_model(family, sizes), sizes, "torchtitan", "2026-02", ep, recompute=recompute)
    theirs = counted(torchtitan_0_2_layers.block(family, sizes, recompute, ep))
    assert_close(layer_totals(job), theirs, **tolerances(recompute))


@needs_torchtitan_0_2
def test_torchtitan_0_2_with_a_policy_that_keeps_all_to_alls(sizes):
    job = job_of(torchtitan_model("deepseek_v3", sizes), sizes, "torchtitan", "2026-04", 4, recompute="selective")
    count = torchtitan_0_2_layers.block("deepseek_v3", sizes, "selective", 4, keeps_all_to_alls=True)
    theirs = counted(count)
    assert_close(layer_totals(job), {name: theirs[name] for name in ("saved", "recompute flops", "peak")})


@needs_torchtitan_0_2
def test_torchtitan_0_2_with_a_loop_over_experts(sizes):
    job = job_of(
        torchtitan_model("qwen3", sizes), sizes, "torchtitan", "2026-02", expert_kernel="loop", recompute="none"
    )
    theirs = without_peak(counted(torchtitan_0_2_layers.block("qwen3", sizes, grouped=False)))
    assert_close(layer_totals(job), theirs, forward_bytes=0.15)  # it copies the outputs once more than Megatron's loop


@needs_torchtitan
@pytest.mark.parametrize("recompute", ["none", "selective", "full"])
@pytest.mark.parametrize(("family", "ep"), [("qwen3-dense", 1), ("qwen3-moe", 1), ("qwen3-moe", 4), ("deepseek-v3", 4)])
def test_torchtitan(sizes, family, ep, recompute):
    """It compiles RoPE, which no count can run, so both sides leave that out. SwiGLU is counted unfused."""
    switches = {"recompute": recompute, "unfused": ["activation", "mla_rope", "router"]}
    job = job_of(torchtitan_model(family, sizes), sizes, "torchtitan", "latest", ep, **switches)
    count = torchtitan_layers.block(family.removesuffix("-dense"), sizes, recompute.replace("selective", "default"), ep)
    # The stand-in for a norm's backward reads its inputs twice, where moesim prices one pass.
    wider = tolerances(recompute) | ({"backward_bytes": 0.15} if family == "qwen3-dense" else {})
    assert_close(layer_totals(job, "rotary embedding"), counted(count, "RoPE"), **wider)


@needs_megatron
@pytest.mark.parametrize(("kind", "ep"), [("moe", 1), ("moe", 4), ("mla", 4)])
def test_megatron_with_nothing_fused(sizes, kind, ep):
    switches = {"unfused": ["activation", "rope", "mla_rope", "router"], "permute_fusion": False, "recompute": "none"}
    job = job_of(
        model_of(sizes, kind), sizes, "megatron", "latest", ep, expert_kernel="loop", dispatcher="alltoall", **switches
    )
    # The stand-in for attention keeps the values as a view, and so all of their projection. Megatron's RoPE computes
    # its sines and cosines each time, which is much only with so few heads.
    theirs = counted(megatron_layers.block(sizes, kind == "mla", ep))
    assert_close(layer_totals(job), theirs, saved=0.1, forward_bytes=0.15)


@needs_megatron
def test_what_biases_and_clamps_add_to_megatrons_fused_experts(sizes):
    plain, biased = (
        layer_totals(job_of(model_of(sizes, "moe", expert_bias=bias), sizes, "megatron", "latest", recompute="none"))
        for bias in (False, True)
    )
    bias, clamps = megatron_layers.expert_bias(sizes, torch.float32), megatron_layers.expert_clamp(sizes)
    theirs = {}
    for phase in ("forward", "backward"):
        theirs[f"{phase} bytes"] = bias.moved_bytes(phase) + clamps.moved_bytes(phase, site="geglu_impl")
        theirs[f"{phase} launches"] = bias.launches(phase) + clamps.launches(phase, site="geglu_impl")
    assert_close({name: biased[name] - plain[name] for name in theirs}, theirs)


def transformers_job(family, sizes, release="latest", **switches):
    return job_of(transformers_layers.model(family, sizes), sizes, "transformers", release, **switches)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "mixtral", "gpt_oss"])
def test_transformers(sizes, family):
    job = transformers_job(family, sizes, recompute="none")
    # Mixtral weighs the experts' outputs in FP32. The norms of the queries peak after the MLP's tensors are
    # freed, where moesim counts them all.
    wider = {"bytes": 0.2, "peak": 0.3} if family == "mixtral" else {"peak": 0.2}
    assert_close(layer_totals(job), counted(transformers_layers.block(family, sizes)), **wider)


@pytest.mark.parametrize(
    ("family", "release"),
    [
        *((family, "latest") for family in ("qwen3_moe", "mixtral", "gpt_oss")),
        *(pytest.param(family, "2025-10", marks=needs("transformers", "4.5")) for family in ("qwen3_moe", "gpt_oss")),
    ],
)
def test_transformers_with_a_loop_over_experts(sizes, family, release):
    job = transformers_job(family, sizes, release, expert_kernel="loop", recompute="none")
    count = transformers_layers.block(family, sizes, "eager")
    wider = {"saved": 0.1, "forward_bytes": 0.2} if family == "mixtral" else {}
    assert_close(layer_totals(job, "wait for tokens"), without_peak(counted(count)), launches=0.1, **wider)
    waits = layer_totals(job)["forward launches"] - layer_totals(job, "wait for tokens")["forward launches"]
    # The mask has a few of its own, and gpt-oss used to look up its router's weights by the expert's number too.
    more = 3 + (sizes.experts if (family, release) == ("gpt_oss", "2025-10") else 0)
    assert 0 <= count.syncs - waits / SYNC_LAUNCHES <= more


def both_phases(totals):
    """A chunked loss runs its backward during forward."""
    sums = {name: totals[f"forward {name}"] + totals[f"backward {name}"] for name in ("launches", "bytes", "flops")}
    return sums | {name: totals[name] for name in ("saved", "peak")}


def test_transformers_loss(sizes):
    block = without(blocks_of(transformers_job("qwen3", sizes, loss_kernel="plain"))[-1], "final norm")
    assert_close(both_phases(predicted(block)), both_phases(counted(transformers_layers.loss(sizes))))


@needs_torchtitan
@pytest.mark.parametrize(("kernel", "chunks"), [("plain", None), ("chunked", 8)])
def test_torchtitan_loss_before_it_was_compiled(sizes, kernel, chunks):
    job = job_of(model_of(sizes, "dense"), sizes, "torchtitan", "2026-09", loss_kernel=kernel)
    ours = predicted(without(blocks_of(job)[-1], "final norm"))
    if chunks:  # the count leaves out the head's gradient, which is alive beside every chunk
        ours["peak"] -= 2 * sizes.vocab * sizes.hidden
    assert_close(both_phases(ours), both_phases(counted(torchtitan_layers.loss(sizes, chunks))))


@needs_megatron
def test_megatrons_vocabulary_parallel_loss(sizes):
    job = job_of(model_of(sizes, "dense"), sizes, "megatron", "latest", loss_kernel="plain")
    assert_close(predicted(without(job.blocks[-1], "final norm", "output head")), counted(megatron_layers.loss(sizes)))
