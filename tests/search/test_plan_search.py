import random
from collections import Counter
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

import moesim
from moesim.base.documents import to_yaml
from moesim.base.errors import InputError
from moesim.routing.trace import Trace
from moesim.search.bounds import Bounds, cluster_may_hold_state
from moesim.search.chunk_bounds import chunk_bound_s, least_actions, written_actions
from moesim.search.plans import HEADROOM
from moesim.search.space import Space
from moesim.train.job import Job
from moesim.train.shared import Shared
from moesim.train.step import Step

MODEL = {"base": "deepseek-v2-lite", "layers": 6, "experts": 16, "top_k": 4, "mtp_layers": 1}
FEW_EXPERTS = {"experts": 16, "top_k": 4}


def scenario(**changes):
    document = {"model": MODEL, "topology": "h100", "gpus": 16, "plan": {"global_batch": 64}, "routing": "balanced"}
    return moesim.load(document, {key.replace("__", "."): value for key, value in changes.items()})


def narrow(**changes):
    """A few hundred plans, of which memory rules out some."""
    fixed = {"plan__tp": 1, "plan__cp": 1, "plan__micro_batch": 1, "plan__framework": "deepseek", "gpus": 4}
    return scenario(**fixed | {"topology__memory_gib": 17, "plan__global_batch": 16} | changes)


def places(space):
    return [(group, tuple(at)) for group in space.groups for at in np.argwhere(group.legal).tolist()]


def step_at(space, group, at, shared):
    return Step(Job(space.scenario, space.plan(space.fields(group, at)), shared))


@pytest.fixture(scope="module")
def trace():
    random_ = np.random.default_rng(0)
    ids = np.argsort(random_.gumbel(size=(8192, 5, 16)) + random_.normal(size=(5, 16)))[..., -4:]
    counts = np.array([[np.bincount(ids[:, layer].ravel(), minlength=16) for layer in range(5)]], float)
    return Trace("skewed", counts, top_k=4, ids=ids)


SETTINGS = {
    "balanced": {},
    "natural": {"routing": "natural", "plan__framework": "deepseek", "plan__precision": "fp8-blockwise"},
    "dropping": {"routing": "capacity-1.0", "plan__cp": 1, "plan__dp_overlap": False},
    "trace": {"plan__tp": 1, "plan__cp": 1, "plan__etp": 1},
    "stragglers": {"topology__slow": [{"part": "gpu", "rank": 9, "speed": 0.6}, {"part": "nic", "speed": 0.3}]},
    "slow host": {"topology__constants": {"megatron.launch_us": 150}, "plan__seq_len": 1024},
    "torchtitan on racks": {"plan__framework": "torchtitan", "topology": "gb200-nvl72", "gpus": 144,
                            "plan__global_batch": 576},
    "uneven rounds": {"plan__framework": "torchtitan", "plan__schedule": "interleaved", "plan__pp": 4,
                      "plan__global_batch": 60},
    "one long round": {"plan__framework": "automodel", "plan__schedule": "interleaved", "plan__pp": 4,
                       "plan__global_batch": 28},
    "slow NIC, no pipeline": {"topology__slow": [{"part": "nic", "speed": 0.1}], "plan__pp": 1, "routing": "natural",
                              "plan__global_batch": 16},
    "thin NICs": {"topology__nic_gbps": 10, "topology__nics_per_node": 1},
    "ECMP, scattered": {"gpus": 32, "topology__load_balancing": "ecmp", "topology__allocation": "scattered"},
    "listed hosts": {"gpus": 32, "topology__oversubscription": 8, "topology__allocation": "a1,b[1-3]",
                     "topology__leaf_hosts": ["a[1-4]", "b[1-4]"]},
    "a part of a pod": {"gpus": 32, "topology__oversubscription": 8, "topology__nodes_per_leaf": 3},
    "PCIe, pp inside dp": {"topology__nvlink_kind": "pcie", "plan__rank_order": "tp-cp-ep-pp-dp"},
    "straddling groups": {"gpus": 12, "plan__global_batch": 48, "plan__rank_order": "tp-pp-cp-ep-dp", "plan__pp": 3},
    "experts outside dp, in threes": {"gpus": 12, "plan__global_batch": 12, "plan__rank_order": "tp-cp-dp-ep-pp",
                                      "topology__gpus_per_node": 4, "plan__tp": 1, "plan__cp": 1, "plan__ep": 4},
    "experts outside dp": {"plan__rank_order": "tp-dp-cp-ep-pp", "routing": "natural"},
    "dense": {"model": {"base": "llama3-8b", "layers": 10, "tied_embeddings": True}, "topology": "mi300x"},
    "nothing fused": {"plan__unfused": "norm+rope+mla_rope+activation+router+cast+upcast", "plan__precision": "fp8",
                      "plan__permute_fusion": False, "plan__fp8_param_gather": False, "plan__loss_kernel": "plain",
                      "model__expert_width": 4096},
    "compiled": {"plan__framework": "torchtitan", "plan__compile": True, "plan__master_weights": False,
                 "plan__attention_kernel": "flex", "plan__global_batch": 16, "plan__pp": 1},
    "expert loop": {"plan__framework": "torchtitan", "plan__release": "2025-03", "plan__expert_kernel": "loop",
                    "plan__precision": "fp8", "routing": "young"},
    "fused experts": {"plan__expert_kernel": "fused", "plan__cpu_binding": True, "plan__loss_kernel": "chunked",
                      "plan__attention_kernel": "flash4", "plan__precision": "mxfp8", "topology": "b200"},
    "lone parts, latent experts, tied MTP": {"model": {"base": "nemotron-3-super", "layers": 10, "mtp_layers": 2,
                                                       "tied_mtp": True, **FEW_EXPERTS}, "routing": "natural"},
    "linear attention": {"model": {"base": "qwen3.5-35b-a3b", "layers": 6, **FEW_EXPERTS}, "plan__seq_len": 8192},
    "shared indices": {"model": {"base": "glm-5.2", "layers": 10, **FEW_EXPERTS}, "plan__seq_len": 8192},
    "residual streams": {"model": {"base": "deepseek-v4-flash", "layers": 6, **FEW_EXPERTS}},
    "zero experts, five parts": {"model": {"base": "longcat-flash", "layers": 4, **FEW_EXPERTS}, "routing": "natural"},
    "LoRA on 4 bits": {"plan__lora_rank": 64, "plan__lora_targets": "with-experts", "plan__base_weights": "int4",
                       "plan__seq_len": 512, "gpus": 8},
    "packed, Muon": {"plan__document_lens": [300, 500, 9000], "plan__optimizer": "muon", "plan__seq_len": 8192,
                     "plan__etp": 1, "gpus": 8},
    "all offloaded": {"plan__framework": "deepspeed", "plan__offload": "parameters+activations", "gpus": 8},
}  # fmt: skip


@pytest.mark.parametrize("name", SETTINGS)
def test_bounds_never_exceed_the_simulation(name, trace):
    space = Space(scenario(**SETTINGS[name] | ({"routing": trace} if name == "trace" else {})), any_framework=True)
    assert np.median(checked_bounds(space, random.Random(name), 20)) > 0.6


FINE_TUNING = {
    "framework": ["megatron", "transformers", "deepspeed", "fsdp2"],
    "lora_rank": [0, 8, 256],
    "lora_targets": ["attention", "all-linear", "with-experts"],
    "base_weights": ["bf16", "fp32", "fp8", "mxfp4", "int4"],
    "offload": ["none", "optimizer", "parameters", "activations", "optimizer+activations"],
    "activation_offload_share": [0.3, 1],
    "mean_document_len": [0, 700],
    "optimizer_precision": ["fp32", "int8"],
    "master_weights": [True, False],
    "precision": ["bf16", "bf16", "fp8"],
    "dp_overlap": [True, False],
    "global_batch": [4, 16],
}


@pytest.mark.parametrize("seed", range(6))
def test_bounds_hold_for_any_mix_of_fine_tuning_fields(seed):
    chance = random.Random(seed)
    plan = {name: chance.choice(values) for name, values in FINE_TUNING.items()}
    plan["optimizer"] = chance.choice(["adam", "muon"]) if plan["offload"] in ("none", "activations") else "adam"
    plan["offload_share"] = chance.choice([0.4, 1]) if "optimizer" in plan["offload"] else 1
    routing, tied = chance.choice(["balanced", "natural"]), chance.random() < 0.3
    space = Space(scenario(gpus=4, plan=plan, routing=routing, model__tied_embeddings=tied), any_framework=True)
    assert max(checked_bounds(space, chance, 8)) > 0.5


def checked_bounds(space, chance, plans):
    """Returns how close each plan's best bound comes to its time."""
    bounds, closeness = Bounds(space), []
    for group in chance.choices(space.groups, k=plans):
        at = tuple(chance.choice(np.argwhere(group.legal).tolist()))
        step = step_at(space, group, at, bounds.shared)
        (rough_s, rough_gib), (seconds, gib) = bounds.of(group, routed=False), bounds.of(group)
        times = [bounds.least_traffic_s(group), rough_s[at], seconds[at]]
        times += [chunk_bound_s(bounds, group, at, step.job, every_sample) for every_sample in (False, True)]
        assert max(times) <= step.seconds, step.job.plan
        assert max(bounds.least_state_gib(group), rough_gib[at], gib[at]) <= step.peak_memory_gib, step.job.plan
        assert bounds.least_host_gib(group) <= step.host_memory_gib, step.job.plan
        just_enough = {"memory_gib": step.peak_memory_gib, "host_memory_gib": step.host_memory_gib + 1e-6}
        assert cluster_may_hold_state(
            replace(space.scenario, topology=step.job.topology.model_copy(update=just_enough))
        )
        closeness.append(max(times) / step.seconds)
    return closeness


@pytest.mark.parametrize(
    ("framework", "more"),
    [
        ("megatron", {}),
        ("deepseek", {}),
        ("deepspeed", {"plan__lora_rank": 8, "plan__base_weights": "int4", "plan__offload": "optimizer",
                       "plan__packed": True, "plan__seq_len": 256, "plan__micro_batch": None}),
    ],
)  # fmt: skip
def test_no_bound_is_taken_from_a_plan_with_other_kernels(framework, more):
    fixed = {"plan__tp": 1, "plan__cp": 1, "plan__micro_batch": 1, "plan__pp": 1, "plan__recompute": "moe_act"}
    given = scenario(**SETTINGS["nothing fused"] | fixed | more, gpus=8, plan__framework=framework)
    space = Space(given, any_framework=True)
    bounds, chance = Bounds(space), random.Random(0)
    for group in chance.sample(space.groups, 16):
        at = tuple(chance.choice(np.argwhere(group.legal).tolist()))
        alone = Space(given.with_plan(given.plan.replace(**space.fields(group, at))), any_framework=True)
        for routed in (False, True):
            own = [each.item() for each in Bounds(alone).of(alone.groups[0], routed)]
            assert [each[at] for each in bounds.of(group, routed)] == pytest.approx(own), space.fields(group, at)


def test_no_layout_by_name_beats_the_search():
    given = narrow(plan__framework="megatron", plan__pp=2, plan__ep=2, plan__recompute="none", topology__memory_gib=80)
    assert {"auto", "even", "count-embedding-and-loss"} < {
        staging.layout for group in Space(given).groups for staging in group.stagings
    }
    assert moesim.search_plans(given, top=1).best.step_time_s <= moesim.simulate(given).step_time_s


def test_a_winner_is_near_the_memory_limit_only_without_headroom(cli, tmp_path):
    roomy = moesim.search_plans(narrow(topology__memory_gib=80), top=1)
    step = roomy.best.result.step
    memory_gib = 80 - step.memory_limit_gib + 1.001 * step.peak_reserved_gib
    (tmp_path / "run.yaml").write_text(narrow(topology__memory_gib=memory_gib).to_yaml())
    assert "close to the limit" in cli("search", tmp_path / "run.yaml", "--headroom", 0).out
    found = cli("search", tmp_path / "run.yaml", "--top", 1, "--json").json
    assert found["headroom"] == HEADROOM
    assert "close to the limit" not in str(found["plans"])
    assert "close to the limit" in str(found["without_headroom"]["caveats"])
    assert found["without_headroom"]["step_time_s"] < found["plans"][0]["step_time_s"]
    assert found["plans"][0]["plan"] != roomy.best.plan


@pytest.mark.parametrize("framework", ["megatron", "torchtitan", "deepseek"])
def test_the_count_is_that_of_checking_every_plan(framework):
    space = Space(
        scenario(
            gpus=8,
            plan__global_batch=12,
            plan__framework=framework,
            plan__cp=1,
            plan__micro_batch=1,
            plan__etp=1,
            plan__recompute="full",
        )
    )
    legal = 0
    for shape, sharding, pp in product(space._shapes(), space._shardings(), (1, 2, 4, 8)):
        for staging, at in product(space._stagings(pp), np.argwhere(space._distinct(shape.ep > 1))):
            try:
                legal += bool(space.plan(space._degrees(shape, sharding, pp) | staging._asdict() | space._options(*at)))
            except InputError:
                continue
    assert space.count == legal > 5


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"routing": "natural", "plan__dispatcher": "deepep", "plan__ep": 2},
        {"topology__gpus_per_node": 2, "topology__nics_per_node": 1, "topology__nic_gbps": 20, "plan__ep": 2},
    ],
    ids=["balanced", "natural", "thin NICs"],
)
def test_ranking_and_front_equal_an_exhaustive_run(changes):
    given = narrow(**changes, plan__layout="auto")
    space, shared, fastest, fitting = Space(given), Shared(), {}, set()
    for group, at in places(space):
        step = step_at(space, group, at, shared)
        if step.peak_reserved_gib <= (1 - HEADROOM) * step.memory_limit_gib:
            fitting.add(point := (step.seconds, step.peak_reserved_gib))
            fastest[group, at[:3]] = min(fastest.get((group, at[:3]), point), point, key=lambda each: each[0])
    found = moesim.search_plans(given, exhaustive=True, keep_switches=True)
    assert 0 < found.rejected["do not fit in memory"] <= space.count - len(fitting)
    assert sorted(each.step_time_s for each in found.plans) == [
        seconds for seconds, _ in sorted({*fastest.values()})[:10]
    ]
    assert found.plans_simulated < found.plans_considered / 3
    assert sum(found.rejected.values()) + len(found.plans) == found.plans_considered == len(places(space))
    front = [a for a in sorted(fitting) if not any(b != a and b[0] <= a[0] and b[1] <= a[1] for b in fitting)]
    whole = moesim.search_plans(given, full_front=True, keep_switches=True)
    assert [(each.step_time_s, each.result.peak_reserved_gib) for each in whole.pareto] == front


@pytest.mark.parametrize(
    "changes",
    [
        {"plan__framework": "transformers", "plan__lora_rank": 16, "plan__base_weights": "int4", "plan__packed": True},
        {"plan__framework": "deepspeed", "plan__offload": "optimizer", "plan__offload_share": 0.5},
        {"plan__framework": "fsdp2", "plan__offload": "activations", "plan__optimizer": "muon",
         "topology__host_link_gb_per_s": 4},
        {"plan__framework": "fsdp2", "plan__offload": "activations+parameters", "topology__host_memory_gib": 30},
    ],
    ids=["QLoRA", "half the optimizer offloaded", "a slow host link", "a small host"],
)  # fmt: skip
def test_a_fine_tuning_winner_is_that_of_an_exhaustive_run(changes):
    given = scenario(gpus=4, plan__global_batch=16, topology__memory_gib=22, **changes)
    space = Space(given, also=["ep"])
    steps = [step_at(space, *place, None) for place in places(space)]
    fitting = [step for step in steps if step.fits and not step.is_near_limit]
    found = moesim.search_plans(given, top=1, reopen=["ep"], keep_switches=True)
    best = found.preferred_to or found.best
    assert 0 < len(fitting) < len(steps)
    assert best.step_time_s == min(step.seconds for step in fitting) == moesim.simulate(best.scenario).step_time_s
    assert not best.changes and given.plan.given().items() <= best.plan.items()


def test_listed_plans_keep_the_users_choices_and_simulate_alike():
    given = narrow(plan__ep=2)
    for each in moesim.search_plans(given, top=4).plans:
        assert each.plan["ep"] == 2
        assert moesim.simulate(given.override({"plan": each.plan})).step_time_s == each.step_time_s


def test_clusters_are_ranked_by_time_or_cost():
    by_time, by_cost = (moesim.search_plans(narrow(), top=1, gpus=[4, 8], rank_by=by) for by in ("time", "cost"))
    assert by_time.best.scenario.gpus == 8
    assert by_cost.best.result.cost_usd == min(each.result.cost_usd for each in by_time.plans)


def test_when_nothing_fits_it_names_the_closest_and_enough_gpus():
    given = narrow(topology__memory_gib=9, gpus=2)
    found, space = moesim.search_plans(given), Space(given)
    assert not found.plans
    assert found.closest.result.step.peak_reserved_gib == min(
        step_at(space, *at, None).peak_reserved_gib for at in places(space)
    )
    assert found.with_more_gpus.result.fits
    assert found.with_more_gpus.scenario.gpus > 2


def test_only_what_the_framework_runs_is_offered():
    given = narrow(plan__framework="megatron", plan__schedule="zb1p", topology__memory_gib=80)
    with pytest.raises(InputError, match="megatron has no zb1p"):
        moesim.search_plans(given)
    assert moesim.search_plans(given, top=1, any_framework=True).best.objections


@pytest.mark.parametrize(("pp", "count"), [(4, 3), (4, 5), (4, 7), (4, 10), (4, 15), (8, 18), (8, 36), (4, 16)])
def test_short_runs_count_the_actions_of_uneven_rounds(pp, count):
    for rank in range(pp):
        counted = least_actions(rank, "interleaved", pp, 3, count, True)
        assert +Counter(counted) == written_actions(rank, "interleaved", pp, 3, count, True)


@pytest.mark.parametrize("overlap", [False, True])
def test_the_bound_sees_gradients_that_cross_a_slow_nic(overlap):
    fixed = {"gpus": 16, "plan__pp": 1, "plan__ep": 8, "topology__slow": [{"part": "nic", "speed": 0.05}]}
    space = Space(narrow(**fixed, plan__dp_overlap=overlap))
    group, at = places(space)[0]
    step = step_at(space, group, at, None)
    assert 0.8 * step.seconds < chunk_bound_s(Bounds(space), group, at, step.job, False) <= step.seconds


@pytest.mark.parametrize(
    "changes",
    [
        {"routing": "capacity-1.0-padded"},
        {"plan__framework": "torchtitan", "plan__cp": 2, "model__mtp_layers": 0},
    ],
)
def test_every_plan_offered_can_be_exported(changes):
    space = Space(scenario(gpus=8, plan__tp=1, plan__recompute="none", **changes))
    for group, at in random.Random(0).sample(places(space), 20):
        assert moesim.export_launch(space.scenario.with_plan(space.plan(space.fields(group, at))), allow_oom=True).text


def test_graphed_experts_need_padding():
    with pytest.raises(InputError, match="pad_to_capacity"):
        moesim.search_plans(scenario(routing="capacity-1.0", plan__cuda_graphs="moe", plan__recompute="none"))


def test_a_search_that_meets_its_limit_says_so():
    found = moesim.search_plans(narrow(), max_simulations=2)
    assert 1 <= len(found.plans) <= found.plans_simulated <= 2
    assert found.unexplored_s is not None


def test_the_written_winner_works_from_another_folder(cli, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "ours.yaml").write_text("base: h100\nnic_gbps: 100\n")
    given = narrow().document | {"topology": "ours.yaml"}
    (tmp_path / "run.yaml").write_text(to_yaml(given))
    found = cli("search", tmp_path / "run.yaml", "-o", tmp_path / "out/best.yaml", "--json").json
    assert cli("simulate", tmp_path / "out/best.yaml", "--json").json["step_time_s"] == found["plans"][0]["step_time_s"]
    assert "Pareto front" in cli("search", tmp_path / "run.yaml", "--top", 2).out
    assert cli("search", tmp_path / "run.yaml", "-o", tmp_path / "ours.yaml").code == 2
