import csv

import pytest

import moesim
from moesim.base.files import shipped

EXAMPLES = shipped("examples")


def rows_of(table, **where):
    with (shipped("validation") / f"{table}.csv").open() as file:
        return [row for row in csv.DictReader(file) if all(row[name] == value for name, value in where.items())]


def write(path, rows, **options):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], **options)
        writer.writeheader()
        writer.writerows(rows)
    return path


def predictions(path, **options):
    return [row["predicted"] for row in moesim.validate(path, **options).rows]


@pytest.mark.parametrize(
    "table",
    [
        "gemm",
        "grouped_gemm",
        "attention",
        "memory_ops",
        "moe_layer",
        "gemm_by_gpu",
        "prefill_attention",
        "fp8_casts",
        "scans",
        "collectives",
        "dispatch",
        "runs",
    ],
)
def test_a_prediction_sees_neither_the_id_nor_the_measurement(table, tmp_path):
    rows = [row for row in rows_of(table) if row.get("set") != "one-node"][-3:]  # those name a file beside the table
    known = predictions(write(tmp_path / "a.csv", rows))
    blind = [row | {"id": "x"} | dict.fromkeys(known[0], "") for row in rows]
    assert all(known)
    assert predictions(write(tmp_path / "b.csv", blind)) == known


def test_a_run_is_predicted_by_simulate_itself(tmp_path):
    row = moesim.validate(write(tmp_path / "runs.csv", rows_of("runs", id="deepseek-v3-h800-1"))).rows[0]
    assert row["predicted"]["step_time_s"] == moesim.simulate(EXAMPLES / "deepseek-v3.yaml").step_time_s
    assert any("micro_batch = 1" in note for note in row["assumptions"])


def test_a_row_that_cannot_be_predicted_is_reported_and_scored(cli, tmp_path):
    good = rows_of("runs", id="llama3-8b-h100-1")[0]
    printed = cli("validate", write(tmp_path / "runs.csv", [good, good | {"id": "odd", "tp": "3"}]), "--json").json
    assert "plan.tp = 3" in printed["rows"][1]["reason"]
    assert printed["summary"]["scores"][0]["mean_error"] >= 0.5


def test_a_table_as_a_spreadsheet_saves_it(tmp_path):
    rows = rows_of("attention")[:4]
    saved = [{name.upper(): cell.replace(".", ",").upper() for name, cell in row.items()} for row in rows]
    text = write(tmp_path / "saved.csv", saved, delimiter=";").read_text()
    (tmp_path / "saved.csv").write_text("\ufeffMy timings\n\n" + text + ";;;;;;;;;;\n")
    assert moesim.validate(tmp_path / "saved.csv").scores == moesim.validate(write(tmp_path / "clean.csv", rows)).scores


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("gpu,m,n,k,time_us\nh100,8,8,8,4\nh100,8,8", "cut short"),
        ("gpu,m,n,time_us\nh100,8,8,4\n", "lacks the column(s) k"),
        ("gpu,m,n,k,time_us\nh100,8,8,8,fast\n", "line 2"),
        ("gpu,m,n,k,time_us\n", "no rows"),
        ("a,b\n1,2\n", "neither"),
        ("gpu\tm\tn\tk\ttime_us\nh100\t8\t8\t8\t1,154\n", "fraction or a thousand"),
        ("gpu;m;n;k;time_us\nh100;8;8;8;20,5\nh100;8;8;8;1.154\n", "line 3"),
        ("model,topology,gpus,global_batch,seq_lne\nllama3-8b,h100,8,8,8192\n", "Rename it seq_len"),
        ("m,n,k,time_us\n8,8,8,4\n", "--topology"),
    ],
)
def test_a_bad_table_is_an_error_that_names_its_cause(cli, tmp_path, text, cause):
    (tmp_path / "bad.csv").write_text(text)
    code, _, err = cli("validate", tmp_path / "bad.csv")
    assert code == 2
    assert cause in err


def test_calibration_finds_a_quarter_speed_fabric_and_slows_deepep_too(cli, small, tmp_path):
    rows = [{"topology": "h100", "gpus": 16, "op": "all_reduce", "bytes_per_rank": 2**size} for size in range(22, 33)]
    truth = predictions(write(tmp_path / "t.csv", rows), topology={"base": "h100", "nic_gbps": 100})
    table = write(tmp_path / "t.csv", [row | cell for row, cell in zip(rows, truth, strict=True)])
    printed = cli("calibrate", table, "-o", tmp_path / "mine.yaml", "--json").json
    assert printed["after"][0]["mean_error"] < 0.05 < 0.3 < printed["before"][0]["mean_error"]
    found, real = (
        moesim.layer(small(plan__dispatcher="deepep", topology=topology)).dispatch_s
        for topology in (str(tmp_path / "mine.yaml"), {"base": "h100", "nic_gbps": 100})
    )
    assert found == pytest.approx(real, rel=0.15)


def test_one_step_time_is_matched_and_moves_no_constant(small, tmp_path):
    scenario = small()
    slower_s = 1.2 * moesim.simulate(scenario).step_time_s
    calibration = moesim.calibrate(output=tmp_path / "mine.yaml", steps=[(scenario, slower_s)])
    assert moesim.simulate(small(topology=str(tmp_path / "mine.yaml"))).step_time_s == pytest.approx(slower_s, rel=0.02)
    assert not calibration.changes


@pytest.mark.parametrize("slowdown", [0.85, 1.4, 2])
def test_one_step_that_is_bound_by_kernels_is_matched(slowdown):
    plan = {"global_batch": 16, "seq_len": 8192, "framework": "torchtitan", "recompute": "full"}
    scenario = {"model": {"base": "llama3-8b", "layers": 4}, "topology": "h100", "gpus": 8, "plan": plan}
    measured_s = slowdown * moesim.simulate(scenario).step_time_s
    calibrated = moesim.calibrate(steps=[(scenario, measured_s)]).topology
    assert moesim.simulate(scenario | {"topology": calibrated}).step_time_s == pytest.approx(measured_s, rel=0.02)


def test_calibrating_again_keeps_what_the_first_calibration_found(small, tmp_path):
    first = moesim.calibrate(EXAMPLES / "nccl-alltoall.log", tmp_path / "first.yaml")
    moesim.calibrate(write(tmp_path / "t.csv", rows_of("attention")), tmp_path / "second.yaml", tmp_path / "first.yaml")
    assert set(first.topology.constants) <= set(moesim.load_topology(tmp_path / "second.yaml").constants)


def test_calibrate_never_replaces_an_input(cli, tmp_path):
    table = write(tmp_path / "t.csv", rows_of("attention"))
    before = table.read_text()
    assert cli("calibrate", table, "-o", table).code == 2
    assert table.read_text() == before


def test_the_report_keeps_names_as_text(cli, tmp_path):
    table = write(tmp_path / "t.csv", [row | {"id": "<img src=x>"} for row in rows_of("attention")[:3]])
    assert cli("validate", table, "--report", tmp_path / "report.html").code == 0
    page = (tmp_path / "report.html").read_text()
    assert "&lt;img src=x&gt;" in page
    assert "<img src=x>" not in page


def test_the_interval_widens_with_its_reason_where_nothing_was_measured(small):
    usual, unusual = moesim.simulate(small()), moesim.simulate(small(topology="mi355x"))
    assert not usual.uncalibrated
    assert "mi355x" in unusual.uncalibrated[0]
    widths = [high / low for low, high in (usual.step_time_interval_s, unusual.step_time_interval_s)]
    assert 1.1 < widths[0] < widths[1] / 1.1


@pytest.mark.parametrize(
    ("run", "cells"),
    [
        ("gpt-oss-120b-h100-1", {"dispatcher": "", "a2a_overlap": ""}),
        ("llama3-8b-h200-1", {"recompute": "", "micro_batch": "4", "global_batch": "128"}),
        ("deepseek-v3-h100-1", {"layout": "Et*3|(tt|)*29|L", "mtp_layers": "", "vp": ""}),
        ("deepseek-v3-h100-2", {"global_batch": "384"}),
        ("qwen3-235b-a22b-gb200-2", {"pp": "2", "vp": "", "ep": "64"}),
        ("qwen3-30b-a3b-h100-2", {"ep": "", "dispatcher": "", "a2a_overlap": "", "recompute": "mla_up_proj"}),
    ],
)
def test_empty_cells_get_a_plan_that_fits_and_that_the_framework_runs(run, cells, tmp_path):
    row = moesim.validate(write(tmp_path / "runs.csv", [rows_of("runs", id=run)[0] | cells])).rows[0]
    assert row.get("fits"), row.get("reason")
    assert not [note for note in row["assumptions"] if "cannot run" in note]


def test_a_step_time_in_milliseconds_is_an_error(cli, tmp_path):
    code, _, err = cli("calibrate", "--step", f"{EXAMPLES / 'deepseek-v3.yaml'}=19926", "-o", tmp_path / "mine.yaml")
    assert (code, list(tmp_path.iterdir())) == (2, [])
    assert "milliseconds" in err


@pytest.mark.parametrize(("scale", "spoilt"), [(1e-3, slice(None)), (1e3, slice(None)), (1e-3, slice(1))])
def test_a_fit_that_fails_writes_nothing(cli, tmp_path, scale, spoilt):
    rows = rows_of("attention")[:8]
    good = write(tmp_path / "good.csv", rows)
    for row in rows[spoilt]:
        row |= {name: float(row[name]) * scale for name in ("fwd_us", "bwd_us")}
    code, _, err = cli("calibrate", good, write(tmp_path / "bad.csv", rows), "-o", tmp_path / "mine.yaml")
    assert (code, (tmp_path / "mine.yaml").exists()) == (2, False)
    assert "nothing was written" in " ".join(err.split())


def test_one_disturbed_row_does_not_stop_a_fit(tmp_path):
    rows = rows_of("attention")[:8]
    rows[0]["fwd_us"] = float(rows[0]["fwd_us"]) * 30
    assert moesim.calibrate(write(tmp_path / "t.csv", rows)).after[1].mean_error < 0.1
