"""A calibration on step times keeps what they leave open."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import moesim
from moesim.accuracy.causes import CAUSES, explanations
from moesim.accuracy.rows import read_rows
from moesim.accuracy.steps import timed_step
from moesim.accuracy.transfer import START, fit_priors, from_the_first_run
from moesim.base.files import shipped
from moesim.hardware.unexplained import RunTraits
from moesim.results.unexplained import assured_seconds
from moesim.search.explore import Explorer
from moesim.search.space import Space
from moesim.train.likeness import PARTS, Pairs, shipped_priors
from moesim.train.step import prepare

EXAMPLES = shipped("examples")
JOB = {
    "model": {"base": "qwen3-30b-a3b", "layers": 6},
    "topology": "h100",
    "gpus": 16,
    "plan": {"global_batch": 64, "ep": 8, "tp": 1, "pp": 1},
}
GRAPHS = {"plan.cuda_graphs": "attn+moe_preprocess+moe_router"}
ACROSS_NODES = {"plan.ep": 16}
# By hand, so that no test passes only because `causes` agrees with itself.
TRUTHS = {
    "straggler": {"topology.slow": {"part": "gpu", "rank": 3, "speed": 0.4}},
    "host": {"topology.constants": {"host_slowdown": 1.6}},
    "fabric": {"topology.nic_gbps": 50},
}


def seconds(changes):
    return prepare(moesim.load(JOB, changes)).seconds


def calibrated(truth, *plans):
    steps = [(moesim.load(JOB, plan), seconds(truth | plan)) for plan in ({}, *plans)]
    return {"topology": moesim.calibrate(steps=steps).topology}


def simulate(changes):
    return moesim.simulate(moesim.load(JOB, changes))


def width(result):
    low, high = result.step_time_interval_s
    return high / low


@pytest.fixture(scope="module")
def one_run():
    return {name: calibrated(truth) for name, truth in TRUTHS.items()}


@pytest.mark.parametrize(
    ("cause", "size", "words"), [("straggler", 2.5, "40%"), ("host", 1.6, "times as long"), ("fabric", 8, "5.7")]
)
def test_the_solver_finds_a_planted_size(cause, size, words):
    scenario, measured_s = moesim.load(JOB), seconds(TRUTHS[cause])
    found = {each.cause: each for each in explanations(scenario, measured_s)}
    assert found[cause].size == pytest.approx(size, rel=0.03)
    assert words in found[cause].words
    for each in filter(lambda each: each.explains, found.values()):
        assert prepare(CAUSES[each.cause].apply(scenario, each.size)).seconds == pytest.approx(measured_s, rel=0.005)


def test_a_cause_that_cannot_apply_says_why():
    scenario = moesim.load(JOB, {"routing": "balanced"})
    usual_s = prepare(scenario).seconds
    slower, faster = ({each.cause: each for each in explanations(scenario, ratio * usual_s)} for ratio in (1.3, 0.9))
    assert "forced to be even" in slower["skew"].words
    assert "reserves only" in slower["memory"].words
    assert [name for name, each in faster.items() if each.explains] == ["host"]


@pytest.mark.parametrize("cause", TRUTHS)
def test_the_interval_is_narrow_at_the_run_and_holds_the_truth_elsewhere(one_run, cause):
    same = simulate(one_run[cause])
    assert same.step_time_s == pytest.approx(seconds(TRUTHS[cause]), rel=0.001)
    assert width(same) < 1.06
    for plan in (GRAPHS, ACROSS_NODES):
        low, high = (other := simulate(one_run[cause] | plan)).step_time_interval_s
        assert 0.97 * low <= seconds(TRUTHS[cause] | plan) <= 1.03 * high
        assert width(other) > 1.3


def test_no_cause_is_stated_as_a_fact(one_run):
    plain, result = simulate({}), simulate(one_run["straggler"])
    assert result.breakdown_s == plain.breakdown_s | {"unexplained": result.step_time_s - plain.step_time_s}
    assert sum(result.schedule_s.values()) == pytest.approx(result.step_time_s)
    assert result.imbalance.cost_s == pytest.approx(plain.imbalance.cost_s)
    assert "cannot tell" not in plain.limit
    assert result.limit.startswith("A step time cannot tell")
    assert "limited by" not in result.limit
    assert all(words in result.limit for words in ("unexplained", "a straggler", "a slow host"))


def test_a_gain_that_only_a_slow_host_would_give_is_not_assured(one_run):
    base, graphed = (simulate(one_run["host"] | plan).step for plan in ({}, GRAPHS))
    assert graphed.estimate.by_cause_s["host"] < 0.95 * base.seconds
    assert assured_seconds(graphed, base) > 0.98 * base.seconds
    offered = [moesim.advise(moesim.load(JOB, cluster)) for cluster in ({}, one_run["host"])]
    assert [any("plan.cuda_graphs" in advice.changes for advice in own) for own in offered] == [True, False]


def test_a_switch_that_does_nothing_gains_nothing(one_run):
    changed_s = seconds(one_run["host"] | {"plan.release": "2030-01", "plan.schedule": "gpipe"})
    assert changed_s == pytest.approx(seconds(one_run["host"]), rel=0.02)


@pytest.mark.parametrize("change", [{"plan.attention_kernel": "flash2"}, {"plan.ep": 4}, {"plan.recompute": "full"}])
def test_a_change_that_every_cause_makes_slower_is_no_gain(one_run, change):
    base_s, changed = seconds(one_run["straggler"]), simulate(one_run["straggler"] | change)
    by_cause_s = changed.step_time_by_cause_s.values()
    assert 0.999 * base_s <= min(by_cause_s) <= changed.step_time_s <= max(by_cause_s)


def test_the_score_after_one_run_is_what_calibrate_and_validate_give(tmp_path):
    head = "model,topology,gpus,global_batch,tp,pp,ep,step_time_s\n"
    runs = [f"deepseek-v2-lite,{gpu},8,32,1,1,{ep},2.5\n" for gpu, ep in (("h100", 8), ("h100", 4), ("b200", 8))]
    (first := tmp_path / "first.csv").write_text(head + runs[0])
    (others := tmp_path / "others.csv").write_text(head + "".join(runs[1:]))
    moesim.calibrate(first, tmp_path / "cluster.yaml")
    errors = [row["error"]["step_time_s"] for row in moesim.validate(others, topology=tmp_path / "cluster.yaml").rows]
    timed = [timed_step(row, row.topology) for row in read_rows([first, others])[0]]
    same_gpu, other_gpu = from_the_first_run(timed, shipped_priors())
    assert [same_gpu["calibrated"], other_gpu["calibrated"]] == pytest.approx(errors, abs=1e-3)
    assert same_gpu["calibrated"] != pytest.approx(same_gpu["uncalibrated"], abs=0.01)


@pytest.mark.parametrize("cause", TRUTHS)
def test_more_runs_narrow_the_causes_and_predict_another_plan(cause):
    cluster, unseen = calibrated(TRUTHS[cause], GRAPHS, ACROSS_NODES), {"plan.micro_batch": 2}
    assert cluster["topology"].unexplained.candidates[0].cause == cause
    assert len(cluster["topology"].unexplained.candidates) <= 2
    assert seconds(cluster | unseen) == pytest.approx(seconds(TRUTHS[cause] | unseen), rel=0.05)
    assert seconds(cluster | GRAPHS) == pytest.approx(seconds(TRUTHS[cause] | GRAPHS), rel=0.005)


def test_a_later_table_keeps_the_stored_step_and_rules_its_cause_out(one_run, tmp_path):
    first = moesim.calibrate(output=tmp_path / "a.yaml", steps=[(JOB, measured_s := seconds(TRUTHS["host"]))])
    assert moesim.load_topology(tmp_path / "a.yaml").unexplained == first.topology.unexplained
    second = moesim.calibrate(EXAMPLES / "nccl-alltoall.log", topology=tmp_path / "a.yaml").topology
    causes = [{each.cause for each in own.unexplained.candidates} for own in (first.topology, second)]
    assert causes[0] - causes[1] == {"fabric"}
    assert seconds({"topology": second}) == pytest.approx(measured_s, rel=0.001)
    retimed = moesim.calibrate(topology=second, steps=[(JOB, 1.1 * measured_s)]).topology
    assert [run.step_time_s for run in retimed.unexplained.runs] == [1.1 * measured_s]


def test_a_searchs_bounds_hold_where_the_step_was_faster_than_simulated():
    fixed = {"plan": {"global_batch": 64, "tp": 1, "cp": 1, "pp": 1, "ep": 8, "etp": 1, "micro_batch": 4}}
    usual = moesim.load(JOB | fixed)
    cluster = moesim.calibrate(steps=[(usual, 0.6 * prepare(usual).seconds)]).topology
    explorer = Explorer(Space(replace(usual, topology=cluster)), 0)
    group = explorer.space.groups[0]
    for at in map(tuple, np.argwhere(group.legal)[::7][:5].tolist()):
        step_s = explorer.simulate(group, at, 1)
        assert max(explorer.bounds.of(group)[0][at], explorer.closer_bound_s(group, at, True)) <= step_s


def test_a_log_calibrates_and_takes_overrides(cli, tmp_path):
    printed = cli(
        "calibrate", EXAMPLES / "train.log", "--set", "topology=h200", "-o", tmp_path / "a.yaml", "--json"
    ).json
    assert printed["after"][0]["mean_error"] < 0.001 < printed["before"][0]["mean_error"]
    assert len(printed["unexplained"]["candidates"]) > 1
    assert moesim.load_topology(tmp_path / "a.yaml").preset == "h200"
    assert (
        cli("validate", EXAMPLES / "train.log", "--set", "topology=h200", "--json").json["rows"][0]["topology"]
        == "h200"
    )


def test_an_edited_section_is_refused_with_its_reason(one_run):
    section = json.loads(one_run["host"]["topology"].unexplained.model_dump_json())
    section["candidates"][0]["size"] = 0
    with pytest.raises(moesim.InputError, match="the size of"):
        moesim.load_topology({"base": "h100", "unexplained": section})


def test_priors_are_recovered_from_clusters_of_known_spread():
    rng, documents = np.random.default_rng(0), []
    for _ in range(40):
        shares = rng.dirichlet(np.full(len(PARTS), 0.2), 6)
        runs = [
            RunTraits(job="", settings=f"ep={at}", shares=dict(zip(PARTS, own.tolist(), strict=True)))
            for at, own in enumerate(shares)
        ]
        documents.append(
            (Pairs.of(runs, [10] * 6), shares[:, PARTS.index("host")] * rng.normal(0, 1) + rng.normal(0, 0.02, 6))
        )
    parts = fit_priors(documents).parts
    assert parts.pop("host") > 2 * START.parts["host"] > 4 * max(parts.values())


def test_a_stored_file_still_opens_with_all_its_causes():
    plan = {"global_batch": 256, "ep": 8, "pp": 1, "tp": 1}
    stored = Path(__file__).parents[1] / "fixtures/unexplained-v1.yaml"
    result = moesim.simulate({"model": "qwen3-30b-a3b", "topology": str(stored), "gpus": 32, "plan": plan})
    assert result.step_time_s == pytest.approx(7.5, rel=0.1)
    assert list(result.step_time_by_cause_s) == ["fabric", "straggler", "host", "memory", "kernels"]
