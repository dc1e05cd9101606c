"""Plan, Timeline and Network say what the command line says."""

import json
import sys
from math import inf
from urllib.parse import urlencode

import pandas as pd
import pytest
from playwright.sync_api import expect
from streamlit.testing.v1 import AppTest

import moesim
from moesim.base import units
from moesim.dashboard.charts import schedule, step
from moesim.dashboard.link import to_link
from moesim.dashboard.visit import Visit
from moesim.results import timeline
from moesim.results.exposed import exposed_spans
from moesim.results.loads import link_loads_of, savings_by_doubling

GRANITE = {"model": "granite-3.1-1b-a400m", "topology": "h100", "gpus": 16, "plan": {"global_batch": 64, "ep": 16}}
CONFIG = {"num_hidden_layers": 2, "hidden_size": 512, "num_attention_heads": 8, "intermediate_size": 512}


def simulate(**changes):
    return moesim.simulate(moesim.load(GRANITE, {key.replace("__", "."): value for key, value in changes.items()}))


def test_tp_and_cp_traffic_is_exposed_in_the_timeline_as_in_the_breakdown():
    model = {"base": "llama3-70b", "layers": 4}
    result = simulate(model=model, plan={"global_batch": 4, "tp": 8, "cp": 2, "tp_overlap": False, "zero": 0})
    actions = [result.tasks(0, action) for action in result.actions()["action"]]
    exposed_s = sum(exposed_spans(tasks[tasks["part"] != "dp"])["duration_s"].sum() for tasks in actions)
    assert exposed_s == pytest.approx(result.breakdown_s["tp"] + result.breakdown_s["cp"], rel=0.02)
    bars = {each.name: set(each.y) for each in schedule.inside(actions[0], exposed_spans(actions[0])).data}
    assert bars["other traffic"] >= {"tp", "cp"}


def test_a_long_step_is_drawn_whole_with_the_time_of_every_kind():
    result = simulate(plan={"global_batch": 1024, "pp": 4, "ep": 4, "schedule": "zb1p"})
    actions = result.actions()
    bars = schedule.merged(actions, (0, result.step_time_s), 200)

    def busy_s(rows):
        return (rows["end_s"] - rows["start_s"]).groupby([rows["pipeline_rank"], rows["kind"]]).sum().to_numpy()

    assert len(bars) <= 200 < len(actions) / 10
    assert busy_s(bars) == pytest.approx(busy_s(actions))
    assert bars["end_s"].max() == pytest.approx(actions["end_s"].max(), rel=0.01)


def test_a_trace_that_meets_its_limit_says_so_and_another_holds_the_rest(tmp_path, monkeypatch):
    result = simulate(model={"base": GRANITE["model"], "layers": 2}, plan={"global_batch": 64, "pp": 2, "ep": 4})

    def written(from_s=0.0):
        timeline.write_timeline(result.step, tmp_path / "step.json", [], [], from_s)
        trace = json.loads((tmp_path / "step.json").read_text())
        return {json.dumps(each) for each in trace["traceEvents"] if each["ph"] == "X"}, trace["otherData"]["caveats"]

    whole, caveats = written()
    assert not caveats
    monkeypatch.setattr(timeline, "MAX_KERNEL_EVENTS", len(whole) * 2 // 3)
    until_s = timeline.kernels_until_s(result.step)
    first, (caveat,) = written()
    assert f"to {units.seconds(until_s)} of the step" in caveat
    assert timeline.kernels_until_s(result.step, until_s) == inf
    assert first < whole == first | written(until_s)[0]


@pytest.mark.parametrize(
    ("changes", "limit"),
    [
        ({}, "NIC"),
        ({"topology__nvlink_gb_per_s": 20, "routing": "zipf"}, "NVLink"),
        ({"topology": "gb200-nvl72", "plan__dispatcher": "deepep"}, "SMs"),
    ],
)
def test_the_network_marks_the_busiest_link_and_blames_only_what_would_help(changes, limit):
    result = simulate(**changes)
    busiest, savings = link_loads_of(result.step).links[0], savings_by_doubling(result.step.job)
    assert f"{busiest['from']} to {busiest['to']}" == result.bottleneck_link.name
    assert max(savings, key=savings.get) == limit
    faster = simulate(**changes | {"topology__nvlink_gb_per_s": 2 * result.scenario.topology.nvlink_gb_per_s})
    assert savings["NVLink"] == pytest.approx(1 - faster.all_to_all_s / result.all_to_all_s, abs=0.05)


@pytest.mark.parametrize("ratio", [0.9, 1.3])
def test_what_is_unexplained_is_drawn_as_that(ratio):
    job = GRANITE | {"model": {"base": "llama3-8b", "layers": 2}, "plan": {"global_batch": 16}}
    measured_s = ratio * moesim.simulate(job).step_time_s
    result = moesim.simulate(job | {"topology": moesim.calibrate(steps=[(moesim.load(job), measured_s)]).topology})
    drawn = step.breakdown(result, 300)
    (unexplained,) = (bars for bars in drawn.data if "unexplained" in bars.y)
    assert unexplained.name == "unexplained"
    assert unexplained.x[0] == pytest.approx(measured_s * (1 - 1 / ratio), rel=0.02)
    assert drawn.layout.xaxis.range[0] < unexplained.x[0]


def test_a_meeting_from_the_opening_screen(visitor, tmp_path):
    user = visitor().open()
    user.choose("model", "qwen3-30b-a3b")
    user.sees("qwen3-30b-a3b on 2,048").type("gpus", 32)
    user.sees("qwen3-30b-a3b on 32").sees("✓ fits")
    expect(user.control("plan.framework").locator("input")).to_have_value("megatron")

    user.unfold("Budget")
    user.type("budget.spare_nodes", 2)
    scenario = moesim.load(user.sees("spares").download("Scenario", tmp_path))
    run = moesim.budget(scenario)
    expect(user.metric("Calendar")).to_have_text(units.days(run.calendar_days))
    with user.page.expect_download() as started:
        user.control("csv-budget").get_by_role("button").click()
    assert pd.read_csv(started.value.path())["calendar_cost_usd"].iloc[-1] == pytest.approx(run.calendar_cost_usd)

    user.go("Network")
    user.sees(f"Busiest link: {moesim.simulate(scenario).bottleneck_link.name} is busy")
    expect(user.control("by-ep")).to_contain_text("does not fit")


def test_caveats_show_and_uploads_stay_in_their_list(visitor, tmp_path):
    user = visitor().open(f"routing?{urlencode(to_link(GRANITE | {'routing': 'capacity-0.5'}))}")
    user.choose("routing", "switch")
    user.sees("switch routing makes top_k 1").sees("of routed tokens are dropped").go("Plan")
    user.sees("Where the time goes").unfold("Upload or edit")
    for layers, title in ((2, "uploaded model on"), (4, "uploaded model (2) on")):
        config = CONFIG | {"vocab_size": 1024, "model_type": "unheard_of", "num_hidden_layers": layers}
        (tmp_path / "config.json").write_text(json.dumps(config))
        user.upload("model", tmp_path / "config.json")
        user.sees(title)
    user.choose("model", "uploaded model")
    user.sees("uploaded model on").sees("unheard_of is not known")


def timeline_view():
    import streamlit as st

    from moesim.dashboard.views import timeline

    timeline.show(st.session_state.visit, st.session_state.visit.result)


def test_a_long_step_says_what_its_chart_and_its_trace_hold(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # Streamlit leaves its script there
    monkeypatch.setattr("moesim.dashboard.views.timeline.MAX_DRAWN", 50)
    monkeypatch.setattr(timeline, "MAX_KERNEL_EVENTS", 5000)
    page = AppTest.from_function(timeline_view, default_timeout=120)
    page.session_state.visit = visit = Visit(tmp_path, GRANITE | {"plan": {"global_batch": 64, "pp": 4, "ep": 4}})
    visit.refresh()

    def said():
        return " ".join(caption.value for caption in page.caption)

    page.run()
    assert "among these 128 actions" in said()
    assert "kernels are written from 0 s to" in said()
    drawn_s = json.loads(page.get("plotly_chart")[0].proto.spec)["layout"]["xaxis"]["range"]
    assert drawn_s == pytest.approx([0, visit.result.step_time_s])
    page.slider[0].set_range(50, 100).run()
    assert f"written from {units.seconds(visit.result.step_time_s / 2)}" in said().replace("\\", "")
