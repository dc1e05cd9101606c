"""The Serve page. Its figures are checked against the API and the command line."""

import csv
import sys
import zipfile
from pathlib import Path

import pytest
from playwright.sync_api import expect
from streamlit.testing.v1 import AppTest

import moesim
from moesim.base import units
from moesim.base.units import rounded
from moesim.dashboard.portable import bundle, served_document
from moesim.dashboard.serving_visit import ServingVisit
from moesim.dashboard.sidebar import files
from moesim.dashboard.sidebar import serving as sidebar
from moesim.dashboard.tasks.serving import SearchDeployments, SimulateService
from moesim.dashboard.tasks.task import Context
from moesim.dashboard.wording import in_page_words
from moesim.scenario.overrides import apply_changes

EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL = {
    "model": "deepseek-v2-lite",
    "topology": "h100",
    "gpus": 4,
    "serve": {"engine": "sglang", "dp": 4},
    "workload": {"input_len": 512, "output_len": 64, "concurrency": 16},
}
LINK = (
    "serve?model=deepseek-v2-lite&topology=h100&gpus=4&serve.engine=sglang&serve.dp=4"
    "&workload.input_len=512&workload.output_len=64&workload.concurrency=16"
)


def opened(folder, source, changes=()):
    visit = ServingVisit(folder, served_document(moesim.load(source, changes), folder))
    visit.refresh()
    return visit


def run(task, visit):
    with visit.work():
        return task.run(visit.scenario, Context(visit.folder, lambda done, total: None, lambda line: None))


def test_every_listed_value_is_accepted_and_is_the_one_simulated(tmp_path):
    visit = opened(tmp_path, EXAMPLES / "serve-deepseek-v3.yaml")
    for name in ("engine", "tp", "dp", "ep", "replicas", "prefill_tp", "dispatcher", "two_batch_overlap", "pp"):
        values = sidebar.offered(visit, name)
        assert len(values) > 1
        for value in values:
            changed = opened(tmp_path, EXAMPLES / "serve-deepseek-v3.yaml")
            changed.choose(name, value)
            changed.refresh()
            assert not changed.error and getattr(changed.service.serve, name) == value


def test_a_new_degree_keeps_the_replica_and_says_what_gave_way(tmp_path):
    visit = opened(tmp_path, EXAMPLES / "serve-deepseek-v3.yaml")
    visit.choose("tp", 4)
    visit.refresh()
    assert visit.service.decode_pool.degrees[:3] == (4, 8, 32)
    assert visit.message.text == "Changed to stay legal: dp 32 → 8."
    visit.choose("prefill_gpus", "16")
    assert not visit.message


def test_a_new_model_is_served_in_its_own_format(tmp_path):
    visit = opened(tmp_path, EXAMPLES / "serve-deepseek-v3.yaml")
    sidebar.change_scenario(visit, "model", "gpt-oss-120b", "model")
    visit.refresh()
    assert visit.service.serve.weights == "mxfp4"


def test_a_scenario_opens_with_its_trace_and_again_from_its_download(tmp_path):
    first, second = (opened(tmp_path / name, SMALL) for name in ("first", "second"))
    chosen = {name: (EXAMPLES / name).read_bytes() for name in ("serve-chat.yaml", "requests.csv")}
    with first.work():
        files.open_scenario(first, chosen)
    with second.work():
        files.open_scenario(second, {"scenario.zip": bundle(first.scenario)})
    assert second.scenario.document == first.scenario.document and second.scenario.gpus == 64
    assert second.scenario.workload.trace.read_bytes() == chosen["requests.csv"]


def test_figures_have_no_exponent():
    assert list(map(rounded, (16234.5, 244.2, 3.1, 0.04321, 0))) == ["16,234", "244", "3.10", "0.0432", "0"]


@pytest.mark.parametrize(
    ("field", "value"),
    [("model", "llama3-8b"), ("model", "gpt-oss-120b"), ("topology", "a100"), ("gpus", "8"), ("gpus", "72")],
)
def test_the_deployment_gives_way_to_any_model_cluster_or_size(tmp_path, field, value):
    visit = opened(tmp_path, EXAMPLES / "serve-deepseek-v3.yaml", {"placement": "eplb"})
    sidebar.change_scenario(visit, field, value, field)
    visit.refresh()
    assert str(visit.scenario.document[field]) == value and not visit.error


@pytest.mark.parametrize("held", [(), ("tp", "prefill_gpus", "placement")])
def test_an_opened_plan_gives_the_figures_that_the_search_showed(tmp_path, held):
    visit = opened(tmp_path, SMALL)
    found = run(SearchDeployments(held=held), visit)
    for plan in found.plans:
        visit.open(apply_changes(visit.scenario.document, plan.changes))
        result = moesim.simulate(visit.scenario)
        assert (result.tpot_ms, result.serve) == (plan.figures["tpot_ms"], plan.figures["serve"])
        assert not held or (result.serve["tp"], len(result.pools), visit.scenario.placement) == (1, 1, "contiguous")


def test_a_search_that_finds_nothing_names_the_pages_controls(tmp_path):
    found = run(SearchDeployments(tpot_ms=0.2), opened(tmp_path, SMALL))
    said = in_page_words(" ".join(found.why_none))
    assert not found.plans and found.offers and "TPOT limit of" in said and "--" not in said


def test_the_charts_show_what_the_figures_count(tmp_path):
    served = run(SimulateService(), opened(tmp_path, SMALL, {"workload.concurrency": None, "workload.rate_per_s": 40}))
    assert served.latencies["ttft_ms"].mean() == pytest.approx(served.figures["ttft_ms"])
    assert served.over_time["kv_share"].max() <= served.figures["pools"][0]["peak_kv_share"]
    decode_s = (served.figures["e2e_ms"] - served.figures["ttft_ms"]) / 1e3
    assert served.over_time["running"].mean() == pytest.approx(40 * decode_s, rel=0.25)  # Little's law


def service_page():
    import streamlit as st

    from moesim.dashboard.sidebar import serving
    from moesim.dashboard.views.serve import service

    for fold in ("More of the deployment", "Requests", "Routing and placement", "Change the cluster", "files"):
        st.session_state[fold] = True
    serving.show(st.session_state.visit, st.session_state.visit)
    service._served(st.session_state.served)


@pytest.mark.parametrize(
    "changes",
    [
        {"model": "llama3-8b", "serve.dp": None, "workload.concurrency": None, "workload.requests": 50},
        {"model": "llama3-70b", "gpus": 1, "serve.dp": None, "serve.weights": "bf16"},
        {"serve.prefill_gpus": 2, "serve.dp": 2, "workload.output_len": 1},
        {"serve.phase": "prefill"},
        {"serve.phase": "decode"},
        {"serve.max_batch": 1, "workload.concurrency": None, "workload.rate_per_s": 500},
        {"workload": {"trace": str(EXAMPLES / "requests.csv"), "requests": 40}},
    ],
    ids=["dense and offline", "too large", "one token", "prefill", "decode", "overloaded", "trace"],
)
def test_every_kind_of_service_draws(tmp_path, monkeypatch, changes):
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # Streamlit leaves its script there
    page = AppTest.from_function(service_page, default_timeout=60)
    page.session_state.visit = visit = opened(tmp_path, SMALL, changes)
    page.session_state.served = run(SimulateService(), visit)
    assert not page.run().exception
    assert page.metric[0].value == rounded(moesim.simulate(moesim.load(SMALL, changes)).tokens_per_s_per_gpu)


def test_a_service_is_sized_for_a_trace_and_outlasts_other_pages(visitor, cli, tmp_path):
    user = visitor().open(LINK)
    expect(user.metric("TPOT")).to_have_text(units.milliseconds(moesim.simulate(SMALL).tpot_ms))
    user.sees("KV cache over time").tab("Load")
    loads = user.sees("Latency against throughput").download("CSV", tmp_path).read_text("utf-8-sig")
    alone = moesim.simulate(moesim.load(SMALL, {"workload.concurrency": 1}))
    assert float(next(csv.DictReader(loads.splitlines()))["tpot_ms"]) == alone.tpot_ms

    user.tab("Search")
    user.sees("it finds the fewest GPUs").unfold("Requests")
    (trace := tmp_path / "day.csv").write_text("".join((EXAMPLES / "requests.csv").read_text().splitlines(True)[:60]))
    user.upload("requests", trace)
    user.sees("day.csv").choose("lengths", "mean lengths")
    expect(user.control("title")).not_to_contain_text("day.csv")
    user.settle().choose("lengths", "file day.csv")
    user.sees("day.csv").main.get_by_role("button", name="Search").click()
    user.sees("designs").control("open-1").get_by_role("button").click()
    user.sees("on 1 x h100")
    expect(user.main).not_to_contain_text("out of date")
    user.choose("serve.kv_cache", "fp8")
    user.sees("This search of deployments is out of date: serve.kv_cache was default and is now fp8").go("Plan")
    user.sees("Step time").reload().go("Serve")
    user.sees("deepseek-v2-lite on 1 x h100").sees("KV cache over time")
    zipfile.ZipFile(user.download("Scenario", tmp_path)).extractall(tmp_path)
    simulated = cli("simulate", tmp_path / "scenario.yaml", "--json").json
    expect(user.metric("TTFT")).to_have_text(units.milliseconds(simulated["ttft_ms"]))
    user.settle().tab("Launch")
    user.sees("--kv-cache-dtype")


def test_the_dashboard_opens_on_a_serving_scenario(driver, visitor):
    with driver.serving(EXAMPLES / "serve-chat.yaml") as address:
        visitor(address).open().sees("deepseek-v3 on 64 x h200").sees("requests.csv")


def test_a_plan_whose_users_were_chosen_opens_with_its_own_figures(tmp_path):
    visit = opened(tmp_path, SMALL)
    best = run(SearchDeployments(choose_users=True), visit).plans[0]
    assert moesim.simulate(visit.scenario.override(best.changes)).ttft_ms == best.figures["ttft_ms"]
