"""What users do, in a real browser. Figures are checked against the API and the command line."""

import json
import zipfile
from pathlib import Path
from urllib.parse import parse_qsl, urlencode, urlsplit

import pytest
from playwright.sync_api import expect

import moesim
from moesim.base import units
from moesim.dashboard.link import from_link, to_link

EXAMPLES = Path(__file__).parents[2] / "examples"
GRANITE = {
    "model": "granite-3.1-1b-a400m",
    "topology": "h100",
    "gpus": 16,
    "plan": {"global_batch": 256, "seq_len": 4096, "ep": 16},
}
CONFIG = {
    "model_type": "mixtral",
    "num_hidden_layers": 4,
    "hidden_size": 1024,
    "vocab_size": 32000,
    "num_attention_heads": 16,
    "intermediate_size": 2048,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}


def link(document, page=""):
    return f"{page}?{urlencode(to_link(document))}"


def step_time(source, **changes):
    scenario = moesim.load(source, {key.replace("__", "."): value for key, value in changes.items()})
    return units.seconds(moesim.simulate(scenario).step_time_s)


def test_a_change_survives_pages_a_reload_and_a_download(visitor, cli, tmp_path):
    example, user = EXAMPLES / "deepseek-v3.yaml", visitor().open()
    expect(user.metric("Step time")).to_have_text(step_time(example))
    user.control("plan.ep").locator("input").click()
    expect(user.page.get_by_role("option")).to_have_text([str(2**n) for n in range(8)])
    user.page.get_by_role("option", name="32", exact=True).click()
    changed = step_time(example, plan__ep=32)
    expect(user.metric("Step time")).to_have_text(changed)

    user.settle().page.go_back()
    user.sees("EP64").page.go_forward()
    user.sees("EP32").go("Network")
    user.sees("NVLink against NIC").sees("deepep-low-latency").sees("EP32")
    assert "plan.ep=32" in user.page.url
    user.page.reload()
    user.sees("Rank-to-rank traffic").sees("EP32").go("Plan")
    expect(user.metric("Step time")).to_have_text(changed)

    user.settle().type("plan.global_batch", 15000)
    expect(user.sidebar).to_contain_text("Nearest legal")
    expect(user.sees("This plan cannot run").metric("Step time")).to_have_text(changed)
    expect(user.reload().metric("Step time")).to_have_text(changed)
    user.press("Make it legal")
    user.sees("global_batch 15000 → 15104")
    expect(user.metric("Step time")).to_have_text(step_time(example, plan__ep=32, plan__global_batch=15104))
    downloaded = user.settle().download("Scenario", tmp_path)
    expect(user.metric("Step time")).to_have_text(
        units.seconds(cli("simulate", downloaded, "--json").json["step_time_s"])
    )


def test_an_uploaded_model_travels_in_the_link_and_its_name_stays_text(visitor, tmp_path):
    user = visitor().open(link(GRANITE))
    user.unfold("Upload or edit")
    (tmp_path / "cut.json").write_text(json.dumps(CONFIG)[:50])
    user.upload("model", tmp_path / "cut.json")
    expect(user.control("upload-model")).to_contain_text("not valid JSON")
    user.sees("granite-3.1-1b-a400m on 16")
    (config := tmp_path / "mine.json").write_text(json.dumps(CONFIG))
    user.settle().upload("model", config)
    user.sees("mine on 16")
    linked = from_link(dict(parse_qsl(urlsplit(user.page.url).query)), {})
    expected = step_time(linked | {"model": str(config)})
    expect(user.metric("Step time")).to_have_text(expected)

    name = "![x](x.png) <img src=y.png> **b** :red[c] www.d.test"
    other = visitor().open(user.page.url.replace("model.name=mine", urlencode({"model.name": json.dumps(name)})))
    expect(other.metric("Step time")).to_have_text(expected)
    title = other.control("title")
    assert name in title.inner_text().replace("\u2060", "")
    expect(title.locator("img, a, strong")).to_have_count(0)


def test_the_timeline_zooms_into_an_action_and_downloads(visitor, tmp_path):
    plan = {"global_batch": 64, "pp": 4, "ep": 4, "schedule": "dualpipe"}
    user = visitor().open(link(GRANITE | {"plan": plan}, "timeline")).sees("& BW")
    first = user.control("pipeline").locator(".trace.bars").nth(1).locator(".point path").first
    first.hover(force=True)
    expect(user.control("pipeline")).to_contain_text("action 0 of rank 0")
    first.click(force=True)
    user.sees("Inside F0:")
    events = json.loads(user.download("For Perfetto", tmp_path).read_text())["traceEvents"]
    assert {event["pid"] for event in events} == {0, 1, 2, 3}


def test_a_trace_is_placed_and_stays_with_its_visitor(visitor, cli, tmp_path):
    user, trace = visitor().open(link(GRANITE, "routing")), EXAMPLES / "granite-trace.npz"
    (tmp_path / "cut.npz").write_bytes(trace.read_bytes()[:999])
    user.upload("trace", tmp_path / "cut.npz")
    expect(user.control("upload-trace")).to_contain_text("cut.npz is damaged")
    user.sees("natural routing").upload("trace", trace)
    user.sees("trace granite-trace.npz")
    expect(user.metric("With this routing")).to_have_text(step_time(GRANITE, routing=str(trace)))

    user.press("Optimise placement")
    user.sees("EP rank, after")
    assert "physical_to_logical_map" in json.loads(user.download("For sglang", tmp_path).read_text())
    promised = user.metric("Step with this placement").inner_text()
    user.press("Use this placement")
    user.sees("placement placement.yaml").page.reload()
    user.sees("placement placement.yaml").sees("trace granite-trace.npz")
    zipfile.ZipFile(user.download("Scenario", tmp_path)).extractall(tmp_path)
    here = cli("simulate", tmp_path / "scenario.yaml", "--json").json["step_time_s"]
    expect(user.metric("With this routing")).to_have_text(units.seconds(here))
    assert promised == units.seconds(here) and "out of date" not in user.main.inner_text()
    user.choose("routing", "zipf")
    user.sees("This placement is out of date").press("Open its scenario")
    user.sees("trace granite-trace.npz")

    visitor().open(user.page.url).sees("not uploaded in this browser").sees("natural routing")


def test_search_open_pin_sweep_and_launch(visitor):
    best = moesim.search_plans(GRANITE, reopen="all").best
    user = visitor().open(link(GRANITE, "search"))
    user.press("Pin")
    user.sees("push_pinPinned").press("Search")
    user.sees("Pareto front").control("open-1").get_by_role("button").click()
    expect(user.control("title")).to_contain_text(best.summary)

    user.settle().tab("Pinned plans")
    user.sees("Unpin A")
    expect(user.main.locator("tr.bold td")).to_have_text(
        ["Step time", step_time(GRANITE), units.seconds(best.step_time_s)]
    )
    user.tab("Sweep")
    user.sees("Run sweep").choose("sweep-And", "topology.nic_gbps")
    expect(user.control("sweep-And-topology.nic_gbps").locator("input")).to_have_value("100, 200, 400, 800, 1600")
    user.settle().press("Run sweep")
    user.sees("An empty cell cannot run").tab("What would help")
    user.sees("2x NIC rate").tab("Launch")
    user.sees("--global-batch-size 256")


def test_measurements_add_up_and_their_calibration_keeps_the_clusters_edits(visitor, tmp_path):
    slower_s = 1.2 * moesim.simulate(GRANITE).step_time_s
    header = "model,topology,gpus,global_batch,micro_batch,ep,step_time_s\n"
    (table := tmp_path / "runs.csv").write_text(f"{header}{GRANITE['model']},h100,16,256,1,16,{slower_s}\n")
    (unknown := tmp_path / "more.csv").write_text(f"{header}unheard-of,h100,16,256,1,16,1\n")
    edits = {"nic_gbps": 200, "usd_per_gpu_hour": 7}
    user = visitor().open(link(GRANITE | {"topology": {"base": "h100", **edits}}, "validation"))
    user.sees("in-sample").sees("Largest misses").sees("and 0 rows not predicted").tab("Your measurements")
    user.sees("Upload measurements").upload("tables", table)
    user.sees("runs:2").press("Calibrate")
    calibrated = user.sees("Left unexplained").download("Topology file", tmp_path)
    user.upload("tables", unknown)
    user.sees("1 rows not predicted").sees("runs:2").sees("This calibration is out of date: files changed")
    user.press("Use this cluster")
    user.sees("h100 (calibrated)").sees("usd_per_gpu_hour 7").go("Plan")
    expected = step_time(GRANITE, topology={"base": str(calibrated), **edits})
    expect(user.metric("Step time")).to_have_text(expected)
    assert expected != step_time(GRANITE, topology={"base": "h100", **edits})

    user.settle().press("Pin")
    user.sees("push_pinPinned").choose("topology", "h100")
    user.sees("push_pinPinundo").go("Search")
    user.tab("Pinned plans")
    figures = user.sees("measured steps: 1").main.locator(".figures")
    assert figures.evaluate("box => box.scrollWidth <= box.clientWidth")


@pytest.mark.parametrize("way", ["streamlit", "moesim"])
def test_both_ways_of_starting_listen_on_loopback_only(driver, visitor, way):
    scenario = EXAMPLES / "granite-trace.yaml"
    checkout = ("streamlit", "run", "app.py", "--server.headless=true", "--server.port")
    with driver.serving(command=checkout) if way == "streamlit" else driver.serving(scenario) as address:
        expected = step_time(EXAMPLES / "deepseek-v3.yaml" if way == "streamlit" else scenario)
        expect(visitor(address).open().metric("Step time")).to_have_text(expected)
        port = urlsplit(address).port
        if (sockets := Path("/proc/net/tcp")).exists():
            listening = [line.split()[1] for line in sockets.read_text().splitlines() if line.split()[3] == "0A"]
            assert [each for each in listening if each.endswith(f":{port:04X}")] == [f"0100007F:{port:04X}"]
