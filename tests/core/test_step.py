import json
from itertools import pairwise

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import moesim
from moesim.base.files import shipped
from moesim.cost.dispatch import DISPATCHERS
from moesim.hardware.topology import topology_presets
from moesim.train.schedules import SCHEDULES
from moesim.train.step import prepare

EXAMPLE = shipped("examples") / "deepseek-v3.yaml"


@st.composite
def scenarios(draw):
    def one_of(*values):
        return draw(st.sampled_from(values))

    schedule = one_of(*SCHEDULES)
    overlap = schedule not in ("gpipe", "zb1p", "zbv") and one_of(False, True)
    document = {
        "model": {"base": one_of("deepseek-v2-lite", "glm-4.5-air", "gpt-oss-20b", "gshard"), "layers": 9},
        "topology": {"base": one_of(*topology_presets()), "nodes_per_leaf": 2, "oversubscription": one_of(1, 4)}
        | one_of({}, {}, {"allocation": "scattered"}, {"load_balancing": "ecmp"}, {"fabric": "rail-only"}),
        "gpus": 64,
        "routing": one_of("balanced", "natural", "capacity-1.25", "capacity-1.0-padded"),
        "plan": {
            "global_batch": 256,
            "seq_len": one_of(512, 4096),
            "schedule": schedule,
            "a2a_overlap": overlap,
            "pp": one_of(2, 4) if schedule in ("interleaved", "dualpipe") else one_of(1, 2, 4),
            "tp": one_of(1, 2),
            "cp": one_of(1, 2),
            "ep": one_of(1, 4, 8, 16),
            "etp": one_of(1, 1, 2),
            "zero": one_of(0, 1, 2, 3),
            "dispatcher": one_of(*DISPATCHERS),
            "rank_order": one_of("tp-cp-ep-dp-pp", "tp-cp-ep-dp-pp", "tp-cp-dp-ep-pp"),
            "dp_overlap": one_of(False, True),
            "recompute": one_of("none", "full", "selective", "moe+layernorm", "moe_act"),
            "cuda_graphs": one_of("none", "attn", "full_iteration"),
            "framework": one_of("megatron", "deepseek", "torchtitan"),
        },
    }
    scenario = moesim.load(document)
    plan, topology = scenario.plan, scenario.topology
    assume(plan.pp * plan.ep * plan.etp <= 64)
    if topology.needs_proxy and plan.ep * plan.etp > topology.gpus_per_domain:
        assume(DISPATCHERS[plan.dispatcher].crosses_by_proxy)
    return scenario


@given(scenarios())
def test_results_are_whole_and_repeatable(scenario):
    result = moesim.simulate(scenario)
    assert json.dumps(result.to_dict(), allow_nan=False) == json.dumps(moesim.simulate(scenario).to_dict())
    assert sum(result.breakdown_s.values()) == pytest.approx(result.step_time_s)
    assert sum(result.schedule_s.values()) == pytest.approx(result.step_time_s)
    assert min(result.breakdown_s.values()) >= 0
    assert sum(result.memory_gib.values()) == pytest.approx(result.peak_memory_gib)
    assert result.all_to_all.exposed_s + result.all_to_all.hidden_s == pytest.approx(result.all_to_all_s)
    assert 0 < result.mfu < 1
    if link := result.all_to_all.bottleneck_link:
        assert link.gb_per_s < link.limit_gb_per_s


@settings(max_examples=120)
@given(
    scenarios(),
    st.sampled_from(["nic_gbps", "nvlink_gb_per_s", "bf16_tflops", "hbm_tb_per_s", "gpu", "nic", "nvlink", "uplink"]),
    st.sampled_from([0.3, 0.9, 0.99]),
    st.integers(0, 63),
)
def test_slower_hardware_never_shortens_a_step(scenario, part, speed, rank):
    if hasattr(scenario.topology, part):
        change = {f"topology.{part}": getattr(scenario.topology, part) * speed}
    else:
        change = {"topology.slow": {"part": part, "rank": rank, "speed": speed}}
    # A transfer that one link slows leaves more of another to the traffic beside it, which can win back a trifle.
    assert prepare(scenario.override(change)).seconds >= prepare(scenario).seconds * (1 - 1e-3)


@settings(max_examples=25)
@given(scenarios(), st.sampled_from(["gpu", "nic", "nvlink", "uplink", "node", None]), st.integers(0, 63))
def test_folding_never_changes_the_answer(scenario, part, rank):
    scenario = scenario.override({"topology.slow": part and {"part": part, "rank": rank, "speed": 0.5}})
    folded, whole = prepare(scenario), prepare(scenario, fold=False)
    assert folded.seconds == pytest.approx(whole.seconds, rel=1e-6)
    assert folded.peak_memory_gib == pytest.approx(whole.peak_memory_gib, rel=1e-6)


def test_deepseek_v3_lands_near_its_published_step():
    result = moesim.simulate(EXAMPLE)
    assert result.step_time_s == pytest.approx(19.926, rel=0.05)
    assert result.fits
    assert result.all_to_all.hidden_s > 4 * result.all_to_all.exposed_s
    assert result.imbalance.cost_s > 0


def test_a_pair_runs_in_the_order_of_deepseeks_profile():
    result = moesim.simulate(EXAMPLE)
    actions = result.actions().query("pipeline_rank == 5 and kind == 'F&B'")
    tasks = result.tasks(5, int(actions["action"].iloc[9])).set_index("name")

    def third(name):
        start_s, duration_s = tasks.loc[name, ["start_s", "duration_s"]].iloc[2]
        return start_s, start_s + duration_s

    order = ["attention F", "experts B", "experts W", "experts F", "attention B", "attention W"]
    assert all(third(one)[1] <= third(other)[0] + 1e-9 for one, other in pairwise(order))
    for transfer, compute in (("dispatch F", "experts B"), ("dispatch B", "experts W"), ("combine F", "attention B")):
        assert max(third(transfer)[0], third(compute)[0]) < min(third(transfer)[1], third(compute)[1])


def test_one_slow_gpu_sets_the_pace(small):
    plain = {"routing": "balanced", "plan__cuda_graphs": "full_iteration", "plan__ep": 1}
    healthy = moesim.simulate(small(**plain))
    slowed = moesim.simulate(small(**plain, topology__slow={"part": "gpu", "rank": 11, "speed": 0.5}))
    assert 1.7 < slowed.step_time_s / healthy.step_time_s <= 2
    assert slowed.breakdown_s["waiting"] > 0.4 * slowed.step_time_s


def test_one_slow_nic_is_the_bottleneck(small):
    result = moesim.simulate(small(routing="balanced", topology__slow={"part": "nic", "rank": 11, "speed": 0.5}))
    assert "nic 11" in result.all_to_all.bottleneck_link.name
    assert result.all_to_all_s == pytest.approx(2 * moesim.simulate(small(routing="balanced")).all_to_all_s, rel=0.15)


@pytest.mark.parametrize(("zero", "bytes_each"), [(0, 2 + 4 + 12), (1, 2 + 4 + 12 / 8)])
def test_state_memory_follows_the_zero_paper(zero, bytes_each):
    plan = {"global_batch": 8, "tp": 1, "zero": zero}
    memory = moesim.simulate({"model": "llama3-8b", "topology": "h100", "gpus": 8, "plan": plan}).memory_gib
    state_gib = memory["weights"] + memory["gradients"] + memory["optimizer"]
    assert state_gib == pytest.approx(moesim.model_sizes("llama3-8b").parameters * bytes_each / 2**30)


def test_a_plan_that_does_not_fit_is_a_result():
    result = moesim.simulate(moesim.load(EXAMPLE, {"plan.micro_batch": 2}))
    assert not result.fits
    assert result.limit.startswith("Memory")


@pytest.mark.parametrize("changes", [{"plan__pp": 2, "plan__ep": 8, "plan__schedule": "dualpipev"}, {"plan__zero": 3}])
def test_the_timeline_is_a_chrome_trace_of_the_whole_step(small, tmp_path, changes):
    result = moesim.simulate(small(**changes))
    result.write_timeline(tmp_path / "step.json")
    events = [event for event in json.loads((tmp_path / "step.json").read_text())["traceEvents"] if event["ph"] == "X"]
    assert max(event["ts"] + event["dur"] for event in events) == pytest.approx(result.step_time_s * 1e6)
    assert {"expert up F", "attention B", "dispatch F", "optimizer"} <= {event["name"] for event in events}
    events.sort(key=lambda event: (event["pid"], event["tid"], event["ts"], event["dur"]))
    for one, other in pairwise(events):  # Perfetto drops slices that overlap on a thread
        assert (one["pid"], one["tid"]) != (other["pid"], other["tid"]) or one["ts"] + one["dur"] <= other["ts"] + 1e-6


def simulate(model, gpus, topology="h100", **plan):
    return moesim.simulate({"model": model, "topology": topology, "gpus": gpus, "plan": plan, "routing": "balanced"})


def test_deferred_weight_gradients_hold_what_recomputation_freed():
    plan = {"global_batch": 128, "seq_len": 8192, "tp": 2, "pp": 8, "recompute": "full"}
    assert simulate("llama3-70b", 64, **plan).fits
    assert not simulate("llama3-70b", 64, **plan, schedule="zb1p").fits


def test_tokens_and_weights_together_stay_under_the_nics_line_rate():
    result = simulate("qwen3-30b-a3b", 64, {"base": "h100", "nic_gbps": 100}, global_batch=64, ep=16)
    expert_bytes = moesim.model_sizes("qwen3-30b-a3b").parameters_by_part["routed_experts"] / 16 * (2 + 4) * 3 / 4
    assert result.step_time_s > (result.all_to_all.nic_bytes + expert_bytes) / 12.5e9


def test_expert_tp_gathers_each_token_once_under_allgather():
    each_assignment, each_token = (
        simulate("qwen3-30b-a3b", 8, global_batch=64, ep=1, etp=8, dispatcher=name).breakdown_s["tp"]
        for name in ("alltoall", "allgather")
    )
    assert each_assignment / each_token == pytest.approx(8, rel=0.15)


def test_thin_uplinks_slow_an_all_to_all_of_keys():
    wide, thin = (
        simulate(
            "llama3-8b",
            64,
            {"base": "h100", "nodes_per_leaf": 4, "oversubscription": ratio},
            global_batch=8,
            seq_len=2**17,
            tp=1,
            cp=8,
            cp_comm="a2a",
        )
        for ratio in (1, 4)
    )
    assert thin.breakdown_s["cp"] == wide.breakdown_s["cp"]  # inside a node
    model = {"base": "llama3-70b", "kv_heads": 64, "layers": 4}
    wide, thin = (
        simulate(
            model,
            64,
            {"base": "h100", "nodes_per_leaf": 4, "oversubscription": ratio},
            global_batch=8,
            seq_len=2**17,
            tp=8,
            cp=8,
            cp_comm="a2a",
        )
        for ratio in (1, 4)
    )
    assert thin.breakdown_s["cp"] / wide.breakdown_s["cp"] == pytest.approx(0.5 * 4 / (7 / 8), rel=0.1)


def test_a_tied_embedding_is_reduced_between_the_ends_of_the_pipeline():
    apart, tied = (
        simulate({"base": "llama3-8b", "tied_embeddings": flag}, 32, global_batch=16, tp=8, pp=4)
        for flag in (False, True)
    )
    assert tied.step_time_s - apart.step_time_s == pytest.approx(128256 * 4096 / 8 * 4 / 46e9, rel=0.15)


def test_a_recomputation_that_stops_early_repeats_only_the_dispatch():
    plain, again = (
        simulate("qwen3-30b-a3b", 8, global_batch=64, ep=8, framework="pytorch", recompute=modules).all_to_all
        for modules in ("none", "full")
    )
    assert again.nvlink_bytes / plain.nvlink_bytes == pytest.approx(5 / 4)
