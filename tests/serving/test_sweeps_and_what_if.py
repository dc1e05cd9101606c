import pytest
import yaml

import moesim
from moesim.base.errors import InputError

SERVED = {
    "model": "qwen3-30b-a3b",
    "topology": "h100",
    "gpus": 2,
    "serve": {"dp": 2},
    "workload": {"input_len": 4000, "output_len": 64, "concurrency": 8},
}
GRID = {"serve.phase": ["both", "decode"], "gpus": [2, 3]}


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "run.yaml").write_text(yaml.safe_dump(SERVED))
    return path


def test_rows_are_simulates_own_with_gaps_where_a_figure_has_no_meaning():
    table = moesim.sweep(SERVED, GRID).table()
    assert table.ttft_ms[0] == moesim.simulate(SERVED).ttft_ms
    assert list(table.ttft_ms.isna()) == [False, True, True, True]
    assert list(table.error != "") == [False, True, False, True]


@pytest.mark.parametrize("name", ["rows.csv", "rows.parquet"])
def test_an_interrupted_sweep_resumes_and_one_of_another_workload_is_refused(tmp_path, name):
    def stop(done, total):
        if done == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        moesim.sweep(SERVED, GRID, output=tmp_path / name, progress=stop)
    resumed = moesim.sweep(SERVED, GRID, output=tmp_path / name)
    assert (resumed.resumed, resumed.rows) == (3, moesim.sweep(SERVED, GRID).rows)
    with pytest.raises(InputError, match="not from this sweep"):
        moesim.sweep(moesim.load(SERVED, {"workload.concurrency": 9}), GRID, output=tmp_path / name)


def test_a_sweep_searches_each_point_within_the_limits(cli, path):
    options = ["--vary", "workload.input_len=4000,1000000", "--ttft-ms", 1500]
    found, none = cli("sweep", path, *options, "--open", "dp", "--json").json["rows"]
    assert found["ttft_ms"] <= 1500 and none["error"].startswith("No deployment")
    assert "Add --search" in " ".join(cli("sweep", path, *options).err.split())
    assert "unknown key 'plan'" in cli("sweep", path, "--vary", "plan.ep=2").err


def test_each_change_is_what_simulate_gives_and_faster_parts_help():
    found = moesim.what_if(SERVED, {"workload.concurrency": 16})
    changes = {change.name: change for change in found.changes}
    assert {"FP8 KV cache", "the engine's balancer", "balanced routing", "2x GPUs, as replicas"} < changes.keys()
    assert changes["2x HBM rate"].speedup > 1 and changes["workload.concurrency=16"].asked
    for change in found.changes:
        assert moesim.simulate(moesim.load(SERVED, change.changes)).tpot_ms == change.tpot_ms


def test_a_usual_change_that_is_asked_for_is_listed_once():
    names = {change.name for change in moesim.what_if(SERVED, {"routing": "balanced"}).changes}
    assert "routing=balanced" in names and "balanced routing" not in names


def test_under_an_open_loop_the_gain_is_in_latency():
    found = moesim.what_if(SERVED | {"workload": {"output_len": 32, "rate_per_s": 2, "requests": 100}})
    best = found.changes[0]
    assert found.speedup_of == "e2e_ms" and best.speedup == found.base.e2e_ms / best.e2e_ms > 1


def test_the_commands_report(cli, path):
    assert "serve.weights=bf16" in cli("what-if", path, "--try", "serve.weights=bf16").out
    assert "with serve.dp=3:" in cli("what-if", path, "--try", "serve.dp=3").err
    assert "TPOT" in cli("sweep", path, "--vary", "workload.concurrency=2,4").out
    assert "mean TPOT 90.00 ms" in " ".join(cli("search", path, "--tpot-ms", 90).out.split())
