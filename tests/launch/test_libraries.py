"""Plans that a library or a GPU cannot run are simulated with a caveat, and never exported."""

import pytest

import moesim
from moesim.interop.launch.importing import parse_launch
from moesim.train.plan.support import can_overlap_tp
from moesim.train.step import prepare

QWEN, OSS = "qwen3-30b-a3b", "gpt-oss-20b"
WIDE = {"base": QWEN, "experts": 240}
OVERLAP = {"tp": 2, "tp_overlap": True}
AUTOMODEL = {"framework": "automodel"}

# The model, the topology, a plan that runs, the change that breaks it, and the reason.
CASES = [
    (QWEN, "a100", {"dispatcher": "deepep"}, {"dispatcher": "hybridep"}, "needs Hopper"),
    (QWEN, "mi300x", {}, {"dispatcher": "hybridep"}, "needs Hopper"),
    (QWEN, "a100", {"dispatcher": "deepep"}, {"etp": 2}, "cannot leave a node of Ampere"),
    (QWEN, "gb200-nvl72", {"dispatcher": "deepep", "ep": 4}, {"ep": 8}, "only between nodes of 8"),
    (QWEN, "h100", {"dispatcher": "deepep", "dispatcher_sms": 24}, {"dispatcher_sms": 23}, "even dispatcher_sms"),
    (WIDE, "h100", {"dispatcher": "deepep", "ep": 48}, {"ep": 40}, "to be one of 2, 4, 8, 16, 24"),
    (WIDE, "h100", {"dispatcher": "hybridep", "ep": 40}, {"ep": 12}, "on whole nodes"),
    (QWEN, "h100", {"dispatcher": "hybridep", "ep": 16, "seq_len": 21_844}, {"seq_len": 21_845}, "21,844 tokens"),
    (QWEN, "h100", {"dispatcher": "hybridep", "seq_len": 32_768}, {"ep": 16}, "21,844 tokens"),
    (QWEN, "h100", OVERLAP | {"precision": "fp8"}, {"precision": "fp8-blockwise"}, "no tp_overlap in fp8-blockwise"),
    (QWEN, "b200", OVERLAP | {"precision": "mxfp8"}, {"seq_len": 4096 + 128}, "multiple of 128 tokens"),
    (QWEN, "h100", OVERLAP | {"tp": 8}, {"tp": 16}, "no tp_overlap between NVLink domains"),
    ("deepseek-v2-lite", "h100", {"tp": 2}, OVERLAP, "turns tp_overlap off under MLA"),
    ("nemotron-3-super", "h100", {"tp": 2}, OVERLAP, "hybrid model with MTP"),
    ("deepseek-v2-lite", "b200", {"tp": 4, "precision": "fp8"}, {"precision": "mxfp8"}, "multiples of 32"),
    (QWEN, "mi355x", {"precision": "mxfp8"}, {"expert_kernel": "fused"}, "needs Blackwell"),
    ("glm-5", "h100", {}, {"unfused": "none"}, "no fused rotation"),
    (OSS, "h100", {}, {"attention_kernel": "flash3"}, "no FlashAttention for attention with sinks"),
    (OSS, "h100", {"cp": 2, "cp_comm": "a2a"}, {"cp_comm": "ring"}, "no ring for sliding windows"),
    (OSS, "h100", {"a2a_overlap": True, "cuda_graphs": "moe_router"}, {"cuda_graphs": "on"}, "attention with biases"),
    (OSS, "h100", {"framework": "transformers", "attention_kernel": "flash3"}, {"attention_kernel": "flash2"}, "sinks"),
    (QWEN, "b200", AUTOMODEL | {"precision": "mxfp8", "recompute": "selective"}, {"tp": 2}, "split attention"),
    (QWEN, "h100", AUTOMODEL | {"cuda_graphs": "attn+moe_router"}, {"pp": 2}, "no CUDA graphs in a pipeline"),
    (QWEN, "h100", AUTOMODEL | {"cuda_graphs": "attn"}, {"recompute": "full"}, "without recomputation"),
    (QWEN, "h100", AUTOMODEL | {"zero": 0, "ep": 1}, {"ep": 8}, "needs FSDP"),
]


def scenario_of(model, topology, plan):
    plan = {"global_batch": 480, "ep": 8} | plan
    gpus = 240 if model is WIDE else 16
    return moesim.load({"model": model, "topology": topology, "gpus": gpus, "plan": plan, "routing": "balanced"})


@pytest.mark.parametrize(("model", "topology", "plan", "change", "reason"), CASES)
def test_one_change_makes_a_plan_unsupported(model, topology, plan, change, reason):
    good, bad = scenario_of(model, topology, plan), scenario_of(model, topology, plan | change)
    assert not good.unsupported(prepare(good).job.plan)
    assert reason in " ".join(bad.unsupported(prepare(bad).job.plan))
    if "framework" not in plan:
        with pytest.raises(moesim.InputError, match=reason):
            moesim.export_launch(bad, allow_oom=True)


def test_sparse_attention_is_not_exported_for_ampere():
    with pytest.raises(moesim.InputError, match="Hopper or Blackwell GPUs for sparse attention"):
        moesim.export_launch(scenario_of("glm-5", "a100", {}), allow_oom=True)


@pytest.mark.parametrize(
    ("topology", "ep", "in_a_domain", "spans_nodes", "own_sms"),
    [("h100", 4, "4", "0", 24), ("h100", 16, "8", "0", 8), ("gb200-nvl72", 16, "16", "1", 24)],
)
def test_hybridep_gets_its_sms_and_its_domain(topology, ep, in_a_domain, spans_nodes, own_sms):
    scenario = scenario_of(QWEN, topology, {"dispatcher": "hybridep", "ep": ep})
    launch = moesim.export_launch(scenario, allow_oom=True)
    assert launch.environment["NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN"] == in_a_domain
    assert launch.environment["USE_MNNVL"] == spans_nodes
    flag = "--moe-flex-dispatcher-num-sms 32"
    assert flag in launch.text
    assert "dispatcher_sms" not in parse_launch(launch.text).scenario.plan.given()
    unnamed = launch.text.replace(flag, "")
    assert parse_launch(unnamed).scenario.plan.dispatcher_sms == own_sms
    assert parse_launch(unnamed, overrides=["plan.dispatcher_sms=20"]).scenario.plan.dispatcher_sms == 20
    assert parse_launch(unnamed, overrides=["plan.dispatcher=alltoall"]).scenario.plan.dispatcher_sms == 0


def test_deepepv2_is_priced_as_deepep_with_a_note():
    text = moesim.export_launch(scenario_of(QWEN, "h100", {"dispatcher": "deepep"}), allow_oom=True).text
    first, second = parse_launch(text), parse_launch(text.replace("backend deepep", "backend deepepv2"))
    assert second.scenario.plan == first.scenario.plan
    assert [note.split(",")[0] for note in second.notes if note not in first.notes] == ["deepepv2 is priced as deepep"]


def test_an_unsupported_plan_is_still_simulated():
    result = moesim.simulate(scenario_of(QWEN, "a100", {"dispatcher": "hybridep"}))
    assert any("hybridep needs Hopper" in caveat for caveat in result.caveats)


@pytest.mark.parametrize(("precision", "expected"), [("fp8", True), ("fp8-blockwise", False)])
def test_whether_tp_can_overlap_is_known_before_it_is_turned_on(precision, expected):
    job = prepare(scenario_of(QWEN, "h100", {"tp": 2, "precision": precision})).job
    assert can_overlap_tp(job.plan, job.model, job.topology) == expected
