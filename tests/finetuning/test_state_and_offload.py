import json

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import moesim
from moesim.base.units import GIB
from moesim.train.optimizer import NEWTON_SCHULZ_STEPS, newton_schulz_step
from moesim.train.step import prepare

LLAMA = moesim.model_sizes("llama3-8b")
ADAPTERS = 32 * 16 * (2 * (4096 + 4096) + 2 * (4096 + 1024) + 3 * (4096 + 14336))  # rank 16 on all seven projections


def scenario(model="llama3-8b", topology="h100", gpus=8, **plan):
    plan = {"global_batch": 2 * gpus, "framework": "transformers", "recompute": "full", "tp": 1} | plan
    return moesim.load({"model": model, "topology": topology, "gpus": gpus, "plan": plan})


def simulate(*arguments, **changes):
    return moesim.simulate(scenario(*arguments, **changes))


def test_lora_trains_its_adapters_alone():
    full, lora = simulate(zero=0), simulate(zero=0, lora_rank=16)
    assert (full.trainable_parameters, lora.trainable_parameters) == (LLAMA.parameters, ADAPTERS)
    assert lora.memory_gib["optimizer"] == pytest.approx(12 * ADAPTERS / GIB)
    assert lora.memory_gib["gradients"] == pytest.approx(4 * ADAPTERS / GIB)
    assert lora.memory_gib["weights"] == pytest.approx(2 * (LLAMA.parameters + ADAPTERS) / GIB)
    traffic = [each.bottleneck_link.traffic_s["dp"] for each in (lora, full)]
    assert traffic[0] / traffic[1] == pytest.approx(ADAPTERS / LLAMA.parameters, rel=0.01)


def test_frozen_weights_spare_a_third_of_the_products():
    full, lora = (simulate(framework="megatron", lora_rank=rank, lora_targets="attention") for rank in (0, 8))
    assert lora.breakdown_s["dense_gemm"] / full.breakdown_s["dense_gemm"] == pytest.approx(2 / 3, abs=0.04)


@pytest.mark.parametrize(("form", "bits"), [("fp8", 8), ("nf4", 4.127)])
def test_quantised_weights_are_smaller_but_must_be_widened(form, bits):
    plain, small = (simulate(gpus=1, zero=0, lora_rank=16, base_weights=each) for each in ("bf16", form))
    tables = LLAMA.parameters_by_part["embeddings"]
    expected = (LLAMA.parameters - tables) * bits / 8 + 2 * (tables + ADAPTERS)
    assert small.memory_gib["weights"] == pytest.approx(expected / GIB, rel=0.002)
    assert small.step_time_s > plain.step_time_s


def test_gpt_oss_in_mxfp4_is_as_large_as_its_checkpoint():
    result = simulate("gpt-oss-120b", gpus=1, zero=0, lora_rank=1, base_weights="mxfp4")
    assert result.memory_gib["weights"] == pytest.approx(60.8, rel=0.01)  # its model card's figure


def test_zero_3_keeps_sixteen_bytes_for_each_parameter():
    result = simulate("llama3-70b", gpus=64, framework="deepspeed")
    state_gib = sum(result.memory_gib[part] for part in ("weights", "gradients", "optimizer"))
    head_gib = 128256 * 8192 * 2 / GIB  # gathered, prefetched, and its gradient
    shards_gib = 16 * moesim.model_sizes("llama3-70b").parameters / 64 / GIB
    assert state_gib == pytest.approx(shards_gib + 3 * head_gib, rel=1e-4)


@pytest.mark.parametrize("framework", ["transformers", "deepspeed", "fsdp2"])
def test_these_frameworks_gather_every_expert_unless_asked(framework):
    document = {"model": "qwen3-30b-a3b", "topology": "h100", "gpus": 16, "plan": {"global_batch": 16}}
    result = moesim.simulate(moesim.load(document, {"plan.framework": framework}))
    assert [result.plan[name] for name in ("ep", "tp", "pp", "fsdp")] == [1, 1, 1, 16]
    busy_s = result.step.run.link_s[0]["dp"][0]  # of NVLink: two gathers and a scatter of the whole model
    assert busy_s > 3 * 2 * moesim.model_sizes("qwen3-30b-a3b").parameters * 15 / 16 / 450e9


def test_zero_3_over_a_loop_of_experts_is_far_slower_than_megatron():
    common = {"model": "qwen3-30b-a3b", "topology": "a800", "gpus": 16, "global_batch": 16, "seq_len": 8192}
    megatron = simulate(**common, framework="megatron", release="2025-04", tp=2, etp=2, ep=8, packed=True)
    zero_3 = simulate(**common, framework="deepspeed", release="2025-04", packed=True)
    assert zero_3.step_time_s > 4 * megatron.step_time_s  # ms-swift measured 91.2 s and 9.6 s


@pytest.mark.parametrize("share", [0.25, 1])
def test_the_offloaded_share_of_the_optimizer_moves_to_the_host(share):
    before, after = (
        simulate(framework="megatron", offload=each, offload_share=share) for each in ("none", "optimizer")
    )
    assert after.memory_gib["optimizer"] == pytest.approx((1 - share) * before.memory_gib["optimizer"])
    assert before.host_memory_gib == 0
    assert after.host_memory_gib == pytest.approx(share * 18 * LLAMA.parameters / GIB)
    # Adam reads and writes 30 bytes for each parameter of the node; 4 go down each GPU's link and 2 come back.
    c = after.step.job.constants
    expected_s = 30 / (c.cpu_update_gb_per_s * 1e9) + 6 / 8 / (64e9 * c.host_link_efficiency)
    assert after.step_time_s - before.step_time_s == pytest.approx(share * LLAMA.parameters * expected_s, rel=0.01)


def test_offloaded_parameters_cross_the_host_link_in_every_pass():
    slow = {"base": "h100", "host_link_gb_per_s": 2, "constants": {"host_link_efficiency": 1}}
    result = simulate(topology=slow, lora_rank=1, offload="parameters")
    least_s = 2 * 2 * 2 * LLAMA.parameters / 8 / 2e9  # micro-batches, passes, bytes
    assert result.bottleneck_link.kind == "host"
    assert result.bottleneck_link.busy_s == pytest.approx(least_s, rel=0.01)
    assert least_s < result.step_time_s < 1.2 * least_s
    assert result.plan["offload"] == ["optimizer", "parameters"]
    assert "host link" in result.limit


def test_activations_and_parameters_share_the_host_link():
    slow, each = {"base": "h100", "host_link_gb_per_s": 1}, {"lora_rank": 1, "seq_len": 2048}
    weights, activations, both = (
        simulate(topology=slow, offload=names, **each)
        for names in ("parameters", "activations", "parameters+activations")
    )
    assert both.bottleneck_link.busy_s == pytest.approx(
        weights.bottleneck_link.busy_s + activations.bottleneck_link.busy_s
    )
    assert both.step_time_s > both.bottleneck_link.busy_s


def test_offloaded_checkpoints_hide_behind_compute():
    before, after = (simulate(seq_len=32768, offload=each) for each in ("none", "activations"))
    checkpoints_gib = 32 * 32768 * 4096 * 2 / GIB
    assert before.memory_gib["activations"] - after.memory_gib["activations"] == pytest.approx(checkpoints_gib)
    assert after.host_memory_gib == pytest.approx(8 * checkpoints_gib)
    assert before.step_time_s <= after.step_time_s < 1.05 * before.step_time_s


def test_a_plan_that_overflows_the_host_does_not_fit():
    result = simulate(topology={"base": "h100", "host_memory_gib": 64}, offload="optimizer")
    assert result.peak_reserved_gib < result.memory_limit_gib
    assert not result.fits
    assert "host's memory" in result.limit


def test_muon_keeps_one_moment_for_matrices_and_takes_longer():
    adam, muon = (simulate(framework="megatron", optimizer=name) for name in ("adam", "muon"))
    matrices = LLAMA.parameters_by_part["attention"] + LLAMA.parameters_by_part["dense_mlps"]
    assert adam.memory_gib["optimizer"] - muon.memory_gib["optimizer"] == pytest.approx(4 * matrices / 8 / GIB)
    shapes = [(4096, 6144), (4096, 4096), (4096, 28672), (4096, 14336)]
    flops = 32 * 5 * sum(4 * short**2 * long + 2 * short**3 for short, long in shapes) / 8
    assert 500e12 < flops / (muon.step_time_s - adam.step_time_s) < 800e12


def test_the_orthogonalisation_has_the_flops_of_pytorchs_muon():
    torch = pytest.importorskip("torch")
    from torch.utils.flop_counter import FlopCounterMode

    weight = torch.nn.Parameter(torch.ones(96, 32))
    weight.grad = torch.ones_like(weight)
    with FlopCounterMode(display=False) as counter:
        torch.optim.Muon([weight]).step()
    step = sum(2 * gemm.m * gemm.n * gemm.k for gemm in newton_schulz_step(32, 96))
    assert counter.get_total_flops() == NEWTON_SCHULZ_STEPS * step


@pytest.mark.parametrize(
    ("plan", "cause"),
    [
        ({"offload": "parameters", "zero": 2}, "stage 3"),
        ({"offload": "parameters", "offload_share": 0.5}, "whole optimizer"),
        ({"offload": "optimizer", "optimizer": "muon"}, "runs on the GPU"),
        ({"offload": "optimiser"}, "optimizer"),
        ({"offload": "optimizer", "offload_share": 50}, "less than or equal to 1"),
        ({"lora_rank": 8, "base_weights": "mxfp4"}, "routed experts"),
        ({"mean_document_len": 500, "document_lens": [500]}, "Keep one"),
        ({"document_lens": [1.5]}, "whole number"),
    ],
)
def test_bad_plans_name_their_cause(plan, cause):
    with pytest.raises(moesim.InputError, match=cause):
        simulate(**plan)


@st.composite
def fine_tunes(draw):
    def one_of(*values):
        return draw(st.sampled_from(values))

    model = one_of("gpt-oss-20b", "deepseek-v2-lite", "qwen3-next-80b-a3b", "deepseek-v3.2", "deepseek-v4-flash")
    plan = {
        "framework": one_of("megatron", "transformers", "deepspeed", "fsdp2"),
        "release": one_of("latest", "2025-04"),
        "global_batch": 64,
        "seq_len": 1024,
        "ep": one_of(1, 4),
        "cp": one_of(1, 2),
        "zero": one_of(0, 1, 2, 3, 3),
        "recompute": one_of("none", "full", "selective", "moe_act"),
        "lora_rank": one_of(0, 8, 8),
        "lora_targets": one_of("attention", "all-linear", "with-experts"),
        "base_weights": one_of("bf16", "fp32", "fp8", "mxfp4", "int4"),
        "precision": one_of("bf16", "fp8"),
        "offload": one_of("none", "optimizer", "activations", "parameters+activations"),
        "packed": one_of(False, True),
    }
    plan |= one_of({}, {"tp": 2}, {"pp": 2, "schedule": "zbv"}, {"pp": 2, "schedule": "dualpipev"})
    plan["optimizer"] = one_of("adam", "muon") if plan["offload"] in ("none", "activations") else "adam"
    plan["zero"] = 3 if "parameters" in plan["offload"] else plan["zero"]
    assume(model != "qwen3-next-80b-a3b" or plan["cp"] == 1)
    return scenario({"base": model, "layers": 6}, one_of("h100", "l40s", "gb200-nvl72"), 16, **plan)


@settings(max_examples=80)
@given(fine_tunes())
def test_fine_tunes_add_up_and_folding_changes_nothing(job):
    result = moesim.simulate(job)
    json.dumps(result.to_dict(), allow_nan=False)
    assert sum(result.breakdown_s.values()) == pytest.approx(result.step_time_s)
    assert min(*result.breakdown_s.values(), *result.memory_gib.values()) >= 0
    assert 0 < result.mfu < 1
    assert result.bottleneck_link.busy_share <= 1
    assert prepare(job, fold=False).seconds == pytest.approx(result.step_time_s, rel=1e-6)


def test_one_gpu_shards_nothing():
    assert [simulate(gpus=1, lora_rank=8, offload=each).plan["zero"] for each in ("none", "parameters")] == [0, 3]


@pytest.mark.parametrize(("release", "is_quantised"), [("latest", False), ("2025-06", True)])
def test_bitsandbytes_quantises_only_experts_that_are_linear_layers(release, is_quantised):
    result = simulate("qwen3-30b-a3b", gpus=1, lora_rank=8, base_weights="int4", release=release)
    assert (result.memory_gib["weights"] < 20) == is_quantised
    assert not any("quantised" in caveat for caveat in result.caveats)


def test_transformers_trains_no_mtp_layers_unless_asked():
    models = ("qwen3.5-35b-a3b", *({"base": "qwen3.5-35b-a3b", "mtp_layers": number} for number in (0, 1)))
    usual, without, asked = (simulate(model).trainable_parameters for model in models)
    assert usual == without < asked


def test_deepspeeds_offloaded_gradients_are_not_blamed_on_the_fabric():
    parts_s = simulate("qwen3-30b-a3b", framework="deepspeed", offload="optimizer", global_batch=256).breakdown_s
    assert parts_s["offload"] > 5 * parts_s["dp"]


def test_a_slow_offloaded_step_calibrates_the_host_and_leaves_other_plans_alone():
    offloaded, plain = scenario(offload="optimizer"), scenario()
    cluster = moesim.calibrate(steps=[(offloaded, 2 * moesim.simulate(offloaded).step_time_s)]).topology
    assert simulate(topology=cluster).step_time_s == pytest.approx(moesim.simulate(plain).step_time_s, rel=0.05)
