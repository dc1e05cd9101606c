import random
from dataclasses import replace
from itertools import combinations, pairwise

import numpy as np
import pytest

import moesim
from moesim.model.layout import block_letters, check_layout, format_layout
from moesim.model.load import load_model
from moesim.search import plans, preference, scout
from moesim.search.bounds import Bounds
from moesim.search.layouts import Sketch
from moesim.search.space import Space
from moesim.train.job import Job
from moesim.train.stages import light_ends_layout
from moesim.train.step import Step

MODEL = {"base": "deepseek-v2-lite", "layers": 8, "experts": 16, "top_k": 4, "mtp_layers": 1}
PIPELINE = {"tp": 1, "cp": 1, "pp": 4, "vp": 1, "ep": 2, "etp": 1, "micro_batch": 1, "zero": 1, "recompute": "none",
            "dispatcher": "alltoall", "a2a_overlap": False, "shared_expert_overlap": False}  # fmt: skip


def scenario(plan=None, **changes):
    document = {"model": MODEL, "topology": "h100", "gpus": 8, "routing": "balanced"}
    changes = {name.replace("__", "."): value for name, value in changes.items()}
    return moesim.load(document | {"plan": {"global_batch": 32, **(plan or {})}}, changes)


def every_layout(given, stages):
    """As steps, where the framework can run them."""
    letters, space = block_letters(given.model), Space(given)
    bounds = Bounds(space)
    for cuts in combinations(range(1, len(letters)), stages - 1):
        layout = "|".join(letters[start:end] for start, end in pairwise([0, *cuts, len(letters)]))
        plan = space.plan(space.fields(space.groups[0], (0, 0, 0, 0)) | {"layout": layout})
        yield Step(Job(given, plan, bounds.shared))


def test_light_ends_are_the_layout_that_megatron_documents_for_deepseek_v3():
    assert format_layout(light_ends_layout(load_model("deepseek-v3"), 32)) == "Et*3|(tt|)*29m|L"


def test_light_ends_hold_the_model_in_as_many_stages():
    chance, found = random.Random(0), 0
    for _ in range(200):
        model = load_model(MODEL | {"layers": chance.randint(2, 70), "mtp_layers": chance.randint(0, 2)})
        if layout := light_ends_layout(model, stages := chance.randint(1, 40)):
            check_layout(layout, model)
            assert len(layout) == stages and all(layout)
            found += 1
    assert found > 20


def test_the_layout_is_the_best_of_all_that_fit():
    steps = list(every_layout(scenario(PIPELINE), 4))
    fastest = min(steps, key=lambda step: step.seconds)
    reserve_gib = fastest.job.constants.runtime_reserve_gib
    for cap_gib in (70, 0.97 * fastest.peak_reserved_gib):
        given = scenario(PIPELINE, topology__memory_gib=cap_gib / (1 - plans.HEADROOM) + reserve_gib)
        best = moesim.search_plans(given, keep_switches=True).best
        least_s = min(step.seconds for step in steps if step.peak_reserved_gib <= cap_gib)
        assert best.step_time_s == pytest.approx(least_s, rel=0.005)
        assert best.result.peak_reserved_gib <= cap_gib
        assert moesim.simulate(best.scenario).step_time_s == best.step_time_s


def test_a_layout_that_the_scenario_sets_stays():
    assert {each.plan["layout"] for each in moesim.search_plans(scenario(PIPELINE | {"layout": "auto"})).plans} == {
        "auto"
    }


@pytest.mark.parametrize(
    "more", [{"vp": 1}, {"pp": 2, "vp": 2, "schedule": "interleaved", "a2a_overlap": True, "global_batch": 64}]
)
def test_the_sketch_orders_layouts_as_the_simulation_does(more):
    given = scenario(PIPELINE | more, model__mtp_layers=0, model__layers=7)
    steps, space = list(every_layout(given, 4)), Space(given)
    sketch = Sketch(steps[0], Bounds(space).block_rates(space.groups[0], (0, 0, 0, 0)), 76)
    cuts = np.array([np.cumsum([0, *map(len, step.job.layout)]) for step in steps])
    assert np.corrcoef(sketch.cost(cuts), [step.seconds for step in steps])[0, 1] > 0.95


def test_switches_are_in_the_winner_and_their_gains_multiply_to_the_whole(cli, tmp_path):
    given = scenario(PIPELINE | {"layout": "auto", "release": "2024-06"})
    plain, best = (moesim.search_plans(given, keep_switches=keep).best for keep in (True, False))
    assert not plain.switches and {"permute_fusion=true", "loss_kernel=fused"} <= {each.name for each in best.switches}
    assert np.prod([each.speedup for each in best.switches]) == pytest.approx(plain.step_time_s / best.step_time_s)
    assert moesim.simulate(best.scenario).step_time_s == best.step_time_s
    assert not best.plan.keys() & {"cpu_binding", "master_weights", "precision"}
    (tmp_path / "run.yaml").write_text(given.to_yaml())
    out = " ".join(cli("search", tmp_path / "run.yaml").out.split())
    assert "permute_fusion=true (+" in out and "Best so far" not in out


def test_a_switch_that_the_scenario_sets_stays():
    best = moesim.search_plans(scenario(PIPELINE | {"permute_fusion": False, "unfused": "router"})).best
    assert best.plan["permute_fusion"] is False and list(best.plan["unfused"]) == ["router"]


@pytest.mark.parametrize(("lead", "first"), [(1.01, "alltoall"), (1.03, "deepep")])
def test_an_uncalibrated_plan_comes_first_only_by_a_clear_lead(monkeypatch, lead, first):
    found = moesim.search_plans(scenario(PIPELINE | {"dispatcher": None, "layout": "auto"}), keep_switches=True)
    by_name = {each.plan["dispatcher"]: each for each in found.plans}
    sure, unsure = by_name["alltoall"], by_name["deepep"]
    unsure = replace(unsure, result=replace(unsure.result, step_time_s=sure.step_time_s / lead))
    monkeypatch.setattr(preference, "unmeasured_of", lambda job: ([0.06] * (job.plan.dispatcher == "deepep"), []))
    assert plans._in_order([unsure, sure], "time")[0].plan["dispatcher"] == first


def test_a_limited_search_bounds_what_it_left_out_and_reports_each_new_lead(monkeypatch):
    given, leads = scenario({"layout": "auto", "cp": 1, "etp": 1, "zero": 1, "pp": 1}), []
    whole = moesim.search_plans(given, exhaustive=True, keep_switches=True)
    monkeypatch.setattr(plans, "DEFAULT_EFFORT", 60)
    short = moesim.search_plans(given, keep_switches=True, best_so_far=leads.append)
    assert whole.unexplored_s is None and not whole.how_far_from_best()
    assert short.unpriced_shapes and "% less" in short.how_far_from_best()
    listed = [each.plan for each in short.plans]
    assert 0 < short.unexplored_s <= min(each.step_time_s for each in whole.plans if each.plan not in listed)
    assert (short.preferred_to or short.best).summary in leads[-1]


def test_calendar_days_can_order_plans_otherwise_than_time():
    given = scenario(PIPELINE | {"layout": "auto"}, budget={"failures_per_1000_node_days": 50_000})
    by_time, by_days = (moesim.search_plans(given, gpus=[8, 32], rank_by=by) for by in ("time", "calendar_days"))
    assert (by_time.best.scenario.gpus, by_days.best.scenario.gpus) == (32, 8)
    assert by_days.best.result.calendar_days < by_time.best.result.calendar_days


def test_tp_is_searched_without_overlap_where_the_library_has_none():
    space = Space(scenario({"precision": "fp8-blockwise", "tp": 2, "cp": 1, "pp": 1}, model="qwen3-30b-a3b"))
    assert space.groups and not space.first_plan(space.groups[0]).tp_overlap


@pytest.mark.parametrize("changes", [{"gpus": 96, "model__experts": 96}, {"gpus": 32, "topology": "a100"}])
def test_every_plan_offered_passes_the_libraries_limits(changes):
    space = Space(scenario({"global_batch": 384, "recompute": "none", "tp": 1, "cp": 1, "zero": 1}, **changes))
    for group in space.groups:
        for dispatcher in np.flatnonzero(group.legal.any((0, 1, 3))):
            staging, overlap, recompute = np.argwhere(group.legal[:, :, dispatcher])[-1]
            assert not space.scenario.unsupported(
                space.plan(space.fields(group, (staging, overlap, dispatcher, recompute)))
            )


def test_a_list_is_filled_past_the_limit_on_effort_and_only_the_limit_met_is_named(monkeypatch):
    given = scenario({"layout": "auto", "cp": 1, "etp": 1, "zero": 1, "pp": 1})
    monkeypatch.setattr(plans, "DEFAULT_EFFORT", 60)
    found = moesim.search_plans(given, top=14, keep_switches=True)
    assert len(found.plans) == 14 and found.limits_met == ["effort"]
    assert "--exhaustive" in found.how_to_go_on() and "--max-simulations" not in found.how_to_go_on()
    found = moesim.search_plans(given, top=14, keep_switches=True, max_simulations=3)
    assert found.limits_met == ["simulations"] and "--exhaustive" not in found.how_to_go_on()
    assert f"with {len(found.plans)} of 14 plans" in found.how_far_from_best()


def test_bounds_are_held_against_the_fastest_plan_before_its_switches(monkeypatch):
    given = scenario({"layout": "auto", "cp": 1, "etp": 1, "zero": 1, "pp": 1, "release": "2024-06"})
    monkeypatch.setattr(plans, "DEFAULT_EFFORT", 60)
    plain, tuned = (moesim.search_plans(given, top=2, keep_switches=keep) for keep in (True, False))
    assert tuned.best.step_time_s < tuned.untuned_s == min(each.step_time_s for each in plain.plans)
    assert tuned.how_far_from_best() == plain.how_far_from_best() != ""


def test_a_layout_is_found_that_fits_where_the_first_sketch_just_misses():
    model = {"layers": 60, "hidden": 5120, "vocab": 160_000, "heads": 64, "kv_heads": 8, "head_dim": 128,
             "qk_norm": True, "dense_layers": 2, "dense_width": 14_336, "experts": 256, "top_k": 8,
             "expert_width": 1664, "shared_experts": 1, "score": "sigmoid", "mtp_layers": 1}  # fmt: skip
    plan = PIPELINE | {"global_batch": 8192, "pp": 8, "vp": 6, "ep": 32, "precision": "fp8-blockwise",
                       "recompute": "layernorm+mlp+moe_act", "dispatcher": "deepep", "a2a_overlap": True,
                       "seq_len": 4096, "unfused": "mla_rope"}  # fmt: skip
    given = moesim.load({"model": model, "topology": "h800", "gpus": 2048, "plan": plan})
    best = moesim.search_plans(given, keep_switches=True).best
    cap_gib = best.result.memory_limit_gib * (1 - plans.HEADROOM)
    assert not best.changes and best.result.peak_reserved_gib <= cap_gib < moesim.simulate(given).peak_reserved_gib


def test_shared_experts_are_recomputed_only_where_the_model_has_them():
    for shared in (0, 2):
        recomputes = Space(scenario(PIPELINE | {"recompute": None}, model__shared_experts=shared)).recomputes
        assert any("shared_experts" in each for each in recomputes) == bool(shared)


def test_cuda_graphs_are_tried_where_they_are_open_and_the_host_is_slow():
    def graphs(**plan):
        best = moesim.search_plans(scenario(PIPELINE | {"layout": "auto", "seq_len": 512} | plan)).best
        assert not best.objections and moesim.simulate(best.scenario).step_time_s == best.step_time_s
        return set(best.result.plan["cuda_graphs"])

    assert graphs() >= {"attn", "moe_router", "moe_preprocess"}
    assert "attn" not in graphs(packed=True)
    assert not graphs(cuda_graphs="none") and not graphs(recompute="full") and not graphs(seq_len=32_768)


def test_no_framework_has_hybridep_on_a100():
    space = Space(scenario(PIPELINE | {"dispatcher": None}, topology="a100"), any_framework=True)
    assert not space.groups[0].legal[:, :, space.dispatchers.index("hybridep")].any()


def test_an_empty_space_names_the_reason_that_every_plan_shares():
    given = scenario({"tp": 2, "pp": 2, "tp_overlap": True, "precision": "fp8-blockwise"}, model="qwen3-30b-a3b")
    _, reason, remedy = Space(given).why_empty().splitlines()
    assert "no tp_overlap in fp8-blockwise" in reason and remedy.startswith("Set plan.tp_overlap=false")


def test_the_smallest_plans_get_a_layout_before_it_is_said_that_none_fits(monkeypatch):
    smallest = min(every_layout(scenario(PIPELINE), 4), key=lambda step: step.peak_reserved_gib)
    memory_gib = 1.01 * smallest.peak_reserved_gib / (1 - plans.HEADROOM) + smallest.job.constants.runtime_reserve_gib
    monkeypatch.setattr(scout, "NEAR_MISS", 1)  # so that no plan is tuned for its promise
    best = moesim.search_plans(scenario(PIPELINE, topology__memory_gib=memory_gib), keep_switches=True).best
    assert not best.changes and best.result.peak_reserved_gib <= 1.01 * smallest.peak_reserved_gib
