import json
from dataclasses import replace

import pytest
from typer.testing import CliRunner

import moesim
from moesim import InputError
from moesim.accuracy.fit import with_constants
from moesim.accuracy.report import html_report
from moesim.accuracy.validate import Validation
from moesim.base.files import shipped
from moesim.cli import app

DEPLOYED = {"model": "qwen3-30b-a3b", "topology": "h100", "gpus": 2, "serve": {"engine": "vllm", "tp": 2}}
LENGTHS = {"input_len": 300, "output_len": 40}
HEADER = "id,model,topology,gpus,engine,tp,input_len,output_len"
CELLS = "qwen3-30b-a3b,h100,2,vllm,2,300,40"
SLOW = {"vllm.engine_kernel_speed": 0.7}


def simulated(constants=None, **workload):
    scenario = moesim.load(DEPLOYED | {"workload": LENGTHS | workload})
    return moesim.simulate(replace(scenario, topology=with_constants(scenario.topology, constants or {})))


def record(concurrency, constants=None, **fields):
    """What `vllm bench serve` would save of the simulated server."""
    result = simulated(constants, concurrency=concurrency, requests=3 * concurrency)
    return {
        "backend": "openai",
        "request_rate": "inf",
        "max_concurrency": concurrency,
        "completed": result.requests,
        "duration": result.duration_s,
        "total_input_tokens": 300 * result.requests,
        "total_output_tokens": 40 * result.requests,
        "mean_ttft_ms": result.ttft_ms,
        "mean_tpot_ms": result.tpot_ms,
    } | fields


@pytest.fixture
def write(tmp_path):
    def run(name, *lines):
        (path := tmp_path / name).write_text("\n".join(x if isinstance(x, str) else json.dumps(x) for x in lines))
        return path

    return run


def test_a_scenario_or_options_say_what_a_benchmark_ran_on(write):
    bench = write("bench.json", record(4))
    file = write("deployed.yaml", DEPLOYED | {"workload": {"rate_per_s": 1, "input_len": 9000}})
    options = ["--topology", "h100", "--gpus", "2", "--set", "model=qwen3-30b-a3b", "--set", "serve.tp=2", "--json"]
    typed = json.loads(CliRunner().invoke(app, ["validate", str(bench), *options]).stdout)["rows"]
    for (row,) in (typed, moesim.validate([file, bench]).rows, moesim.validate([bench, moesim.load(file)]).rows):
        assert row["error"] == pytest.approx({"tokens_per_s_per_gpu": 0, "ttft_ms": 0, "tpot_ms": 0}, abs=1e-9)
        assert row["fits"]
        assert row["intervals"]["tpot_ms"][0] < row["predicted"]["tpot_ms"] < row["intervals"]["tpot_ms"][1]


def test_what_is_missing_is_asked_for(write):
    bench = write("bench.json", record(4, model_id="Qwen/Qwen3-30B-A3B"))
    with pytest.raises(InputError, match=r"or give the number of GPUs \(--gpus N\)\.$"):
        moesim.validate(bench, "h100")
    with pytest.raises(InputError, match=r"--set model=.*--topology.*--gpus.*--set serve\.engine="):
        moesim.validate(write("other.json", record(4, backend="lmdeploy")))
    with pytest.raises(InputError, match=r"--set serve\.draft_tokens="):
        moesim.validate([write("drafts.json", record(4, accept_length=1.7)), write("deployed.yaml", DEPLOYED)])


def test_a_scenario_replaces_guesses_but_must_agree_with_the_server(write):
    scenario = write("deployed.yaml", DEPLOYED | {"serve": {"engine": "sglang", "weights": "fp8", "draft_tokens": 2}})
    guessed = moesim.validate([write("a.json", record(4, model_id="Qwen/Qwen3-30B-A3B", accept_length=1.7)), scenario])
    serve = guessed.rows[0]["serve"]
    assert (serve["engine"], serve["weights"], serve["accepted_tokens"]) == ("sglang", "fp8", 1.7)
    assert not any("taken to be vllm" in note for note in guessed.notes)
    with pytest.raises(InputError, match="ran with model = mixtral-8x7b, but the scenario has qwen3-30b-a3b"):
        moesim.validate([write("b.json", record(4, model_id="mistralai/Mixtral-8x7B-v0.1")), scenario])
    described = write("c.json", record(4, server_info={"tp_size": 4, "model_path": "Qwen/Qwen3-30B-A3B"}))
    with pytest.raises(InputError, match="ran with gpus = 4, but the scenario has 2"):
        moesim.validate([described, scenario])
    assert moesim.validate(described, "h100").rows[0]["serve"]["tp"] == 4


def test_scenarios_that_say_nothing_of_a_measurement_are_refused(write):
    scenario, bench = write("deployed.yaml", DEPLOYED), write("bench.json", record(4))
    with pytest.raises(InputError, match="holds no measurement"):
        moesim.validate(scenario)
    with pytest.raises(InputError, match="two scenarios"):
        moesim.validate([scenario, bench, write("second.yaml", DEPLOYED)])
    with pytest.raises(InputError, match=r"is a serving scenario\. Name it among the files"):
        moesim.calibrate(steps=[(scenario, 1.5)])
    with pytest.raises(InputError, match="is an input"):
        moesim.calibrate([scenario, bench], scenario)


def test_a_folder_holds_a_sweep_whose_notes_are_given_once(write, tmp_path):
    for concurrency in (1, 2, 4):
        write(f"c{concurrency}.json", record(concurrency))
    validation = moesim.validate([tmp_path, write("deployed.yaml", DEPLOYED)])
    assert [row["id"] for row in validation.rows] == ["c1", "c2", "c4"]
    assert [note[:19] for note in validation.notes] == ["c1.json and 2 more:"]


def test_a_table_counts_runs_inside_their_intervals(write):
    result = simulated(concurrency=2)
    rows = [f"near,{CELLS},2,{result.tpot_ms},900", f"far,{CELLS},2,{9 * result.tpot_ms},", f"blank,{CELLS},2,,"]
    table = write("runs.csv", f"{HEADER},concurrency,tpot_ms,tokens_per_s_per_gpu", *rows)
    validation = moesim.validate(table)
    assert [row["predicted"]["tpot_ms"] for row in validation.rows] == [result.tpot_ms] * 3
    served = validation.summary["serving_runs"]
    assert (served["inside_interval"]["tpot_ms"], served["measured"]["tpot_ms"]) == (1, 2)
    assert "runs" not in validation.summary
    assert "1 of 2 for tpot_ms" in " ".join(CliRunner().invoke(app, ["validate", str(table)]).stdout.split())
    assert "Measured (tokens/s per GPU)" in html_report(validation).replace("\\u002f", "/")


def test_a_benchmarks_column_names_are_read_or_refused(write):
    table = write("runs.csv", "model,gpu,num_gpus,engine,tp,ISL,OSL,max_concurrency,mean_tpot_ms", f"{CELLS},2,5")
    assert moesim.validate(table).rows[0]["error"] == {"tpot_ms": simulated(concurrency=2).tpot_ms / 5 - 1}
    with pytest.raises(InputError, match="speculative_num_steps"):
        moesim.validate(write("runs.csv", f"{HEADER},speculative_num_steps", f"a,{CELLS},3"))


def test_a_median_ttft_is_scored_beside_the_mean(write):
    result = simulated(concurrency=8)
    table = write("runs.csv", f"{HEADER},concurrency,mean_ttft_ms,median_ttft_ms", f"a,{CELLS},8,50,20")
    errors = {"ttft_ms": result.ttft_ms / 50 - 1, "ttft_median_ms": result.ttft_median_ms / 20 - 1}
    assert moesim.validate(table).rows[0]["error"] == errors


def test_only_a_published_launch_is_taken_to_have_a_tuned_step(write):
    cells = f"{CELLS.replace('vllm', 'trtllm')},4"
    rows = [f"own,{cells},,", f"published,{cells},blog,", f"stated,{cells},blog,4096"]
    validation = moesim.validate(write("runs.csv", f"{HEADER},concurrency,suite,max_step_tokens", *rows))
    usual = moesim.simulate(DEPLOYED | {"serve": {"engine": "trtllm", "tp": 2}, "workload": LENGTHS}).serve
    assert [row["serve"]["max_step_tokens"] for row in validation.rows] == [usual["max_step_tokens"], 1804, 4096]


def test_an_overloaded_row_has_a_ttft_only_if_it_says_how_long_it_ran(write):
    rows = [f"{name},{CELLS},4,500,{requests},900,5" for name, requests in (("a", 100), ("b", 200), ("endless", ""))]
    validation = moesim.validate(write("runs.csv", f"{HEADER},max_batch,rate_per_s,requests,ttft_ms,tpot_ms", *rows))
    short, long, endless = (row["predicted"] for row in validation.rows)
    assert long["ttft_ms"] / short["ttft_ms"] == pytest.approx(2, rel=0.1)  # a queue that grows steadily
    assert "ttft_ms" not in endless
    assert validation.summary["serving_runs"]["overloaded"] == ["a", "b", "endless"]
    assert [score.unpredicted for score in validation.scores] == [1, 0]
    json.dumps(validation.to_dict(), allow_nan=False)


def test_caveats_that_differ_only_in_figures_take_one_line():
    rows = [{"id": f"run{n}", "caveats": [f"the KV cache ran out {n * 700:,} times"]} for n in range(1, 30)]
    assert Validation(rows, [], []).caveat_lines() == [
        "Caveat for run1, and with other figures for 28 more: the KV cache ran out 700 times"
    ]


@pytest.mark.parametrize(
    ("command", "rows", "cells"),
    [("validate", 2001, "1,1"), ("validate", 11, "8,2000000"), ("validate", 21, "100000,"), ("calibrate", 501, "1,1")],
)
def test_too_much_work_is_refused(write, command, rows, cells):
    table = write("runs.csv", f"{HEADER},concurrency,requests,tpot_ms", *[f"a,{CELLS},{cells},5"] * rows)
    with pytest.raises(InputError, match=r"over the limit of .* runs or .* requests"):
        getattr(moesim, command)(table)


def test_calibration_finds_a_slow_engine_and_leaves_the_rest(write, tmp_path):
    sweep = write("sweep.jsonl", *(record(concurrency, SLOW) for concurrency in (1, 8, 64)))
    calibration = moesim.calibrate([sweep, write("deployed.yaml", DEPLOYED)], tmp_path / "cluster.yaml")
    assert all(key.startswith("vllm.") for key in calibration.changes)
    untold = ("kv_handshake_us", "draft_gap_us", "small_kernel_slowdown", "old_release_overhead")
    assert not [key for key in calibration.changes if key.endswith(untold)]
    changed = {"topology": tmp_path / "cluster.yaml"}
    unseen = moesim.load(DEPLOYED | {"workload": LENGTHS | {"concurrency": 24}})
    assert moesim.simulate(unseen.override(changed)).tpot_ms == pytest.approx(
        simulated(SLOW, concurrency=24).tpot_ms, rel=0.05
    )
    other = unseen.override({"serve.engine": "sglang"})
    assert moesim.simulate(other.override(changed)).tpot_ms == moesim.simulate(other).tpot_ms
    training = moesim.load(shipped("examples") / "mixtral.yaml", {"topology": "h100"})
    before, after = moesim.simulate(training), moesim.simulate(training.override(changed))
    assert (after.step_time_s, after.step_time_interval_s) == (before.step_time_s, before.step_time_interval_s)


def test_a_training_step_changes_no_serving_prediction():
    training = moesim.load(shipped("examples") / "mixtral.yaml", {"topology": "h100"})
    calibration = moesim.calibrate(steps=[(training, 1.3 * moesim.simulate(training).step_time_s)])
    served = moesim.load(DEPLOYED | {"topology": calibration.topology, "workload": LENGTHS | {"concurrency": 2}})
    assert moesim.simulate(served).tpot_ms == simulated(concurrency=2).tpot_ms


def test_seconds_given_as_milliseconds_are_not_fitted(write):
    with pytest.raises(InputError, match="times faster than predicted"):
        moesim.calibrate(write("runs.csv", f"{HEADER},concurrency,tpot_ms", f"a,{CELLS},2,0.006"))


@pytest.mark.parametrize("kind", ["fused_moe", "decode_attention", "serving_collectives"])
def test_kernel_tables_calibrate(write, kind):
    import pandas as pd

    table = pd.read_csv(shipped("validation") / f"{kind}.csv", dtype=str, keep_default_na=False)
    table = table[table["gpu" if "gpu" in table else "topology"] == "h200"].sample(20, random_state=0)
    path = write("kernels.csv", table.to_csv(index=False))
    table["time_us"] = [1.3 * row["predicted"]["time_us"] for row in moesim.validate(path).rows]
    calibration = moesim.calibrate(write("kernels.csv", table.to_csv(index=False)))
    assert calibration.after[0].mean_error < calibration.before[0].mean_error / 3


def test_a_scenario_says_that_its_benchmark_found_the_server_warm(write):
    bench = write("bench.json", record(4, mean_ttft_ms=simulated(concurrency=4, requests=12, warmed_up=True).ttft_ms))
    cold, warm = (write(f"{each}.yaml", DEPLOYED | {"workload": {"warmed_up": each}}) for each in (False, True))
    for given, overrides in ((warm, ()), (moesim.load(warm), ()), (cold, ["workload.warmed_up=true"])):
        assert moesim.validate([bench, given], overrides=overrides).rows[0]["error"]["ttft_ms"] == pytest.approx(0)
    assert moesim.validate([bench, cold]).rows[0]["error"]["ttft_ms"] > 0.2


def test_a_median_alone_calibrates_the_front_end(write, tmp_path):
    truth = {users: simulated({"request_latency_us": 60_000}, concurrency=users).ttft_median_ms for users in (1, 2, 4)}
    table = write(
        "runs.csv", f"{HEADER},concurrency,ttft_median_ms", *(f"c{n},{CELLS},{n},{ms}" for n, ms in truth.items())
    )
    moesim.calibrate([table], fitted := tmp_path / "fitted.yaml")
    before, after = (moesim.validate(table, each).rows[0]["error"]["ttft_median_ms"] for each in (None, fitted))
    assert abs(after) < abs(before) / 2


def test_a_tuned_step_counts_open_replicas_and_spares_an_offline_batch(write):
    cells = "qwen3-30b-a3b,h100,2,trtllm,1,300,40,blog,64"
    rows = [f"open,{cells},,", f"stated,{cells},2,", f"offline,{cells},2,64"]
    validation = moesim.validate(write("runs.csv", f"{HEADER},suite,concurrency,replicas,requests", *rows))
    opened, stated, offline = (row["serve"]["max_step_tokens"] for row in validation.rows)
    assert opened == stated == 32 + 300 + 1500 < offline
