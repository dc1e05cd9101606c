import json
import sys

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from streamlit.testing.v1 import AppTest

import moesim
from moesim.base.files import shipped
from moesim.dashboard.link import from_link, to_link
from moesim.dashboard.portable import portable_document
from moesim.dashboard.visit import Visit
from moesim.train.budget.fields import Budget
from moesim.train.budget.simulation import simulate_runs

LLAMA = shipped("examples") / "llama3-405b-budget.yaml"
DENSE = {"model": {"base": "llama3-8b", "layers": 4}, "topology": "h100", "gpus": 8, "plan": {"global_batch": 64}}
PHASES = [{"name": "short"}, {"tokens": 1e9, "plan": {"seq_len": 16384, "cp": 2}, "set": {"gpus": 16}}]
WHOLE = DENSE | {
    "train_tokens": 1e10,
    "budget": {"spare_nodes": 1, "ramp": {"start_batch": 16, "tokens": 3e9}, "phases": PHASES},
}


def simulate(**changes):
    return moesim.simulate(moesim.load(DENSE, {key.replace("__", "."): value for key, value in changes.items()}))


def test_llama_3_stops_as_often_as_published():
    scenario = moesim.load(LLAMA, {"budget": None})
    whole = moesim.simulate(scenario)
    result = moesim.simulate(scenario.override({"train_tokens": whole.train_tokens * 54 / whole.calendar_days}))
    runs = simulate_runs([result.leg], 40, seed=0)
    assert result.fits
    assert runs.failures.mean() == pytest.approx(419, rel=0.03)
    assert result.leg.work_s / runs.calendar_s.mean() == pytest.approx(0.9, abs=0.01)
    assert result.goodput == pytest.approx(0.9, abs=0.01)
    assert (result.leg.checkpoint.save_s, result.leg.checkpoint.load_s) == pytest.approx((51, 129), rel=0.01)


@pytest.mark.parametrize(
    ("changes", "bytes_each"),
    [
        ({}, 14),
        ({"plan__tp": 2, "plan__pp": 2}, 14),
        ({"plan__optimizer_precision": "bf16"}, 10),
        ({"plan__master_weights": False}, 10),
        ({"plan__framework": "torchtitan"}, 12),
        ({"plan__lora_rank": 8}, 14),
        ({"plan__lora_rank": 8, "plan__optimizer": "muon"}, 10),
    ],
)
def test_a_checkpoint_holds_what_is_trained(changes, bytes_each):
    result = simulate(**changes)
    assert result.checkpoint_bytes == bytes_each * result.trainable_parameters


def test_muon_leaves_two_moments_only_to_the_embedding_and_the_head():
    result = simulate(plan__optimizer="muon")
    assert result.checkpoint_bytes == pytest.approx(10 * result.trainable_parameters + 4 * 2 * 128_256 * 4096, rel=1e-3)


def test_an_hour_on_one_node_takes_little_more():
    changes = {"model": "llama3-8b", "plan__lora_rank": 16}
    result = simulate(**changes, train_tokens=simulate(**changes).tokens_per_s * 3600)
    assert result.days == pytest.approx(1 / 24)
    assert 0.998 < result.goodput < 1
    assert result.ranges.failures_interval == (0, 0)
    scales = [days / result.calendar_days for days in result.ranges.calendar_days_interval]
    assert scales == pytest.approx([s / result.step_time_s for s in result.step_time_interval_s], rel=0.005)


def test_downtime_leaves_days_and_cost_alone():
    usual, bad = simulate(), simulate(budget__failures_per_1000_node_days=500, budget__spare_nodes=2)
    assert (bad.days, bad.gpu_hours, bad.cost_usd) == (usual.days, usual.gpu_hours, usual.cost_usd)
    assert bad.calendar_days == pytest.approx(bad.days / bad.goodput)
    assert bad.calendar_cost_usd == pytest.approx(3 * bad.cost_usd / bad.goodput)
    assert bad.goodput < usual.goodput


def test_every_default_is_an_assumption_until_it_is_given():
    notes = " ".join(simulate().assumptions + simulate(budget__spare_nodes=1).assumptions)
    assert [name for name in Budget.model_fields if name not in notes] == ["ramp", "phases"]
    assert "restart_s" not in " ".join(simulate(budget__restart_s=600).assumptions)


def test_the_parts_add_up_to_what_each_takes_alone():
    run = moesim.budget(WHOLE)
    alone = [simulate(plan__global_batch=batch, train_tokens=1e9) for batch in (16, 32, 48)]
    alone += [simulate(train_tokens=6e9), simulate(train_tokens=1e9, plan__seq_len=16384, plan__cp=2, gpus=16)]
    assert [part.days for part in run.parts] == pytest.approx([each.days for each in alone])
    assert run.calendar_days == pytest.approx(sum(each.calendar_days for each in alone) + 600 / 86400, rel=1e-3)
    assert run.spares_cost_usd == pytest.approx(
        run.calendar_days * 24 * 8 * moesim.load_topology("h100").usd_per_gpu_hour
    )
    table = run.table().set_index("name")
    assert [*table.index[-4:]] == ["short", "phase 1", "spares", "total"]
    for column in ("train_tokens", "calendar_days", "calendar_cost_usd"):
        assert table[column][:-1].sum() == pytest.approx(table[column]["total"])
    low, high = run.ranges.calendar_cost_interval_usd
    assert low < run.calendar_cost_usd < high
    assert any("moesim budget" in caveat for caveat in moesim.simulate(WHOLE).caveats)


def test_one_plan_has_the_same_budget_from_both_functions():
    scenario = moesim.load(DENSE, {"budget.spare_nodes": 1})
    run, result = moesim.budget(scenario), moesim.simulate(scenario)
    assert (run.calendar_days, run.calendar_cost_usd) == pytest.approx((result.calendar_days, result.calendar_cost_usd))
    assert run.ranges == result.ranges != moesim.budget(scenario.override({"budget.seed": 1})).ranges


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "run.yaml").write_text(yaml.safe_dump(WHOLE))
    return path


def test_the_command_prints_the_table_and_takes_overrides(cli, file):
    assert cli("budget", file, "--json").json == json.loads(json.dumps(moesim.budget(file).to_dict()))
    rows = [line.split()[0] for line in cli("budget", file).out.splitlines()[1:8]]
    assert rows == ["ramp", "ramp", "ramp", "short", "phase", "spares", "total"]
    changes = ("budget.phases.1.tokens=2e9", "budget.phases.1.plan.seq_len=8192", "budget.ramp.increment=32")
    parts = cli("budget", file, *(f"--set={change}" for change in changes), "--json").json["parts"]
    found = [(part["global_batch"], part["seq_len"], part["train_tokens"]) for part in parts]
    assert found == [(16, 4096, 1.5e9), (48, 4096, 1.5e9), (64, 4096, 5e9), (64, 8192, 2e9)]


@pytest.mark.parametrize(
    ("assignment", "words"),
    [
        ("budget.restart=3", "restart_s"),
        ("budget={repair_hours: 3}", "spare_nodes"),
        ("budget.phases=3", "should be a list"),
        ("budget.phases.2.tokens=1", "numbered from 0"),
        ("budget.phases.0.tokens=1e9", "Leave out train_tokens"),
        ("budget.phases.1.tokens=null", "all but one"),
        ("train_tokens=1e9", "Raise train_tokens"),
        ("budget.phases.1.plan.cp=3", "budget.phases.1: "),
        ("budget.phases.1.plan.seqlen=3", "seq_len"),
        ("budget.phases.1.set={train_tokens: 5}", "whole run's"),
        ("budget.ramp.start_batch=64", "Lower it"),
        ("budget.ramp.start_batch=12", "budget.ramp at 12"),
        ("budget.ramp.tokens=9e9", "must end within"),
        ("budget.failures_per_1000_node_days=1e6", "hardly advance"),
    ],
)
def test_bad_input_names_the_remedy(cli, file, assignment, words):
    code, _, err = cli("budget", file, "--set", assignment)
    assert code == 2
    assert words in err


def test_a_run_that_cannot_checkpoint_in_time_still_has_a_step(cli, file):
    arguments = ("simulate", file, "--set", "budget.failures_per_1000_node_days=1e9")
    assert "never finishes" in cli(*arguments).out
    found = cli(*arguments, "--json").json
    assert found["goodput"] < 1e-9
    assert found["calendar_days_interval"] is None
    assert any("hardly advance" in caveat for caveat in found["caveats"])


@given(
    st.fixed_dictionaries(
        {},
        optional={
            "failures_per_1000_node_days": st.sampled_from([0, 1e-300, 1e-9, 50, 1e5, 1e9]),
            "restart_s": st.sampled_from([0, 1e7]),
            "checkpoint_interval_s": st.sampled_from([1e-6, 1e18]),
            "checkpoint_stall_s": st.sampled_from([0, 1e7]),
            "save_gb_per_s": st.sampled_from([1e-6, 1e18]),
            "async_save": st.booleans(),
            "spare_nodes": st.sampled_from([0, 65536]),
        },
    ),
    st.sampled_from([1, 1e9, 1e18]),
)
def test_any_legal_budget_gives_finite_figures(budget, tokens):
    result = simulate(budget=budget, train_tokens=tokens)
    assert 0 < result.goodput <= 1 + 1e-12
    json.dumps(result.to_dict(), allow_nan=False)


def test_a_link_and_a_download_keep_the_budget():
    scenario = moesim.load(WHOLE)
    document = portable_document(scenario)
    for copy in (from_link(to_link(document), {}), yaml.safe_load(moesim.load(document).to_yaml())):
        assert moesim.load(copy).budget == scenario.budget


def plan_page():
    import streamlit as st

    from moesim.dashboard.views import plan

    plan.show(st.session_state.visit, st.session_state.visit.result)


@pytest.mark.parametrize("gpus", [16, 2**18])
def test_the_dashboard_shows_the_whole_run_within_its_limits(tmp_path, monkeypatch, gpus):
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # Streamlit leaves its script there
    page = AppTest.from_function(plan_page, default_timeout=60)
    page.session_state.visit = Visit(tmp_path, moesim.load(WHOLE, {"budget.phases.1.set.gpus": gpus}).document)
    page.session_state.visit.refresh()
    page.run()
    assert not page.exception
    assert sum("own interval" in caption.value for caption in page.caption) == (gpus == 16)
    assert any("limit of" in error.value for error in page.error) == (gpus != 16)
