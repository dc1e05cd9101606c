import csv
import subprocess
import sys

import pandas as pd
import pytest

import moesim
from moesim.base.errors import InputError
from moesim.hardware.topology import _preset

GRID = {"plan.ep": [8, 12, 16], "topology.nic_gbps": [400, 100]}


@pytest.fixture
def even(small):
    return small(routing="balanced")


def test_rows_are_simulates_own_and_an_illegal_point_has_its_reason(even):
    table = moesim.sweep(even, GRID).table()
    assert table.step_time_s[5] == moesim.simulate(even.override({"topology.nic_gbps": 100})).step_time_s
    assert list(table.error.str.contains("does not divide")) == [False, False, True, True, False, False]


@pytest.mark.parametrize("name", ["rows.csv", "rows.parquet"])
def test_an_interrupted_sweep_resumes_and_another_is_refused(even, tmp_path, name):
    def stop(done, total):
        if done == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        moesim.sweep(even, GRID, output=tmp_path / name, progress=stop)
    resumed = moesim.sweep(even, GRID, output=tmp_path / name)
    assert (resumed.resumed, resumed.rows) == (3, moesim.sweep(even, GRID).rows)
    saved = (tmp_path / name).read_bytes()
    with pytest.raises(InputError, match="not from this sweep"):
        moesim.sweep(even.override({"gpus": 32}), GRID, output=tmp_path / name)
    assert (tmp_path / name).read_bytes() == saved


def test_cells_never_become_formulas(even, tmp_path):
    moesim.sweep(even, {"name": ["=1+1", "@x"]}, output=tmp_path / "rows.csv")
    assert [row["name"] for row in csv.DictReader((tmp_path / "rows.csv").read_text().splitlines())] == ["'=1+1", "'@x"]


def test_a_misspelt_field_and_a_huge_grid_are_refused_at_once(even):
    with pytest.raises(InputError, match="Did you mean"):
        moesim.sweep(even, {"plan.micro_bach": [1, 2]})
    with pytest.raises(InputError, match="over the limit"):
        moesim.sweep(even, {"gpus": range(10**9)})


def test_processes_work_from_a_script_without_a_main_guard(even, tmp_path):
    script = (
        f"import moesim\nmoesim.sweep({even.document!r}, {GRID!r}, workers=2, output='rows.parquet')\nprint('once')"
    )
    (tmp_path / "script.py").write_text(script)
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout == "once\n"
    assert pd.read_parquet(tmp_path / "rows.parquet").step_time_s.equals(moesim.sweep(even, GRID).table().step_time_s)


def test_a_dask_cluster_gives_the_same_rows(even):
    distributed = pytest.importorskip("distributed")
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as local:
        assert moesim.sweep(even, GRID, dask=local.scheduler_address).rows == moesim.sweep(even, GRID).rows


def test_what_if_ranks_changes_and_prices_those_asked_for(small):
    found = moesim.what_if(small(), [{"topology.nic_gbps": 200}])
    by_name = {change.name: change for change in found.changes}
    assert by_name["2x NIC rate"].step_time_s == moesim.simulate(small(topology__nic_gbps=800)).step_time_s
    assert by_name["perfect balance"].step_time_s == found.base.imbalance.balanced_step_time_s
    assert by_name["no host overhead"].speedup > 1
    assert found.changes[-1].asked
    assert found.changes[-1].extra_cost_usd > 0


def switches_offered(scenario):
    return {each.name: each for each in moesim.what_if(scenario).changes if "=" in each.name or "fuse" in each.name}


def test_what_if_offers_the_switches_that_gain_and_that_the_framework_has(small):
    given = small(
        plan__seq_len=8192, plan__attention_kernel="flash2", plan__loss_kernel="plain", plan__unfused="norm+router"
    )
    offered, base = switches_offered(given), moesim.simulate(given)
    assert {"attention_kernel=cudnn", "loss_kernel=fused", "fuse norm"} <= offered.keys()
    assert not any(word in name for name in offered for word in ("compile", "chunked", "master", "fp8", "flex"))
    fused = moesim.simulate(given.override({"plan.unfused": "router"}))
    assert offered["fuse norm"].step_time_s == fused.step_time_s
    assert offered["fuse norm"].peak_reserved_gib == fused.peak_reserved_gib < base.peak_reserved_gib
    assert all(each.speedup > 1 or each.peak_memory_gib < base.peak_memory_gib for each in offered.values())


def test_what_if_offers_no_kernel_that_the_gpu_lacks_and_keeps_the_numerics(small):
    given = small(topology="a100", plan__framework="torchtitan", plan__release="2025-10", plan__attention_kernel="flex")
    offered = switches_offered(given)
    assert "compile=true" in offered
    assert not any(word in name for name in offered for word in ("flash3", "flash4", "master", "permute_fusion"))


def test_what_if_lifts_a_power_cap(small):
    capped, free = (
        {each.name: each for each in moesim.what_if(small(topology__power_limit_w=watts)).changes} for watts in (400, 0)
    )
    assert capped["no power cap"].step_time_s == moesim.simulate(small()).step_time_s
    assert capped["no power cap"].speedup > 1
    assert "no power cap" not in free


@pytest.mark.parametrize("command", ["simulate", "compare", "sweep", "what-if"])
def test_a_plan_that_only_its_slack_puts_over_the_limit_shows_what_it_reserves(cli, even, tmp_path, command):
    step = moesim.simulate(even).step
    limit_gib = step.peak_memory_gib + 0.001
    tight = even.override({"topology.memory_gib": even.topology.memory_gib - step.memory_limit_gib + limit_gib})
    (path := tmp_path / "run.yaml").write_text(tight.to_yaml())
    arguments = (command, path, *{"compare": [path], "sweep": ["--vary", "plan.recompute=none"]}.get(command, []))
    shown = cli(*arguments).out
    assert "does not fit" in shown
    assert f"{moesim.simulate(tight).peak_reserved_gib:.1f}" in shown and f"{step.peak_memory_gib:.1f}" in shown
    assert '"peak_reserved_gib"' in cli(*arguments, "--json").out


def test_commands(cli, even, tmp_path):
    (tmp_path / "run.yaml").write_text(even.to_yaml())
    assert "illegal" in cli("sweep", tmp_path / "run.yaml", "--vary", "plan.ep=8,12").out
    assert len(cli("sweep", tmp_path / "run.yaml", "--vary", "plan.recompute=none,full", "--json").json["rows"]) == 2
    assert "2x FLOPS" in cli("what-if", tmp_path / "run.yaml", "--try", "topology.nic_gbps=200").out


def interrupted(scenario, path, after=3):
    def stop(done, total):
        if done == after:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        moesim.sweep(scenario, GRID, output=path, progress=stop, workers=1)


@pytest.mark.parametrize("style", [{}, {"sep": ";", "decimal": ","}, {"sep": "\t"}], ids=["comma", "semicolon", "tab"])
def test_resuming_leaves_the_users_text_as_it_was(even, tmp_path, style):
    interrupted(even, path := tmp_path / "rows.csv")
    edited = pd.read_csv(path).drop(index=1)
    edited.insert(0, "My Notes", ["=A1*2", 'Größe, "two"\nlines'])
    edited["Cost €"] = ["007", "1,154"] if not style else ["007", "x"]
    path.write_text("Runs for May\n" + edited.to_csv(index=False, **style) + "# checked", encoding="utf-8-sig")
    before = path.read_bytes().splitlines()
    fresh = moesim.sweep(even, GRID).table()
    assert moesim.sweep(even, GRID, output=path).resumed == 2
    assert [line for line in path.read_bytes().splitlines() if line in before] == before
    after = pd.read_csv(path, skiprows=1, comment="#", **style)
    assert (list(after.columns), list(after.point)) == (list(edited.columns), list(range(6)))
    assert list(after.step_time_s) == pytest.approx(list(fresh.step_time_s), nan_ok=True)
    assert moesim.sweep(even, GRID, output=path).resumed == 6


def test_resuming_keeps_the_users_parquet_columns(even, tmp_path):
    interrupted(even, path := tmp_path / "rows.parquet")
    pd.read_parquet(path).assign(Measured=[1.5, 2.5, 3.5]).to_parquet(path)
    moesim.sweep(even, GRID, output=path)
    assert list(pd.read_parquet(path).Measured.fillna(0)) == [1.5, 2.5, 3.5, 0, 0, 0]


@pytest.mark.parametrize("text", ["", "a,b\n1,2\n", "sweep_id,notes\n", "sweep_id,point\nmine,0\n"])
def test_a_foreign_file_is_not_taken_for_a_sweeps_own(even, tmp_path, text):
    (path := tmp_path / "rows.csv").write_text(text)
    with pytest.raises(InputError, match="--overwrite"):
        moesim.sweep(even, GRID, output=path)
    assert path.read_text() == text


def test_an_override_that_outlasts_a_swept_section_makes_another_sweep(small, tmp_path):
    grid, path = {"topology": ["a100"]}, tmp_path / "rows.csv"
    moesim.sweep(small(routing="balanced"), grid, output=path)
    with pytest.raises(InputError, match="not from this sweep"):
        moesim.sweep(small(routing="balanced", topology__nic_gbps=400), grid, output=path)


def test_a_sweep_resumes_whether_or_not_its_presets_were_read_before(even, tmp_path):
    _preset.cache_clear()
    sweeps = [moesim.sweep(even, {"topology": ["h100", "h200"]}, output=tmp_path / "rows.csv") for _ in range(2)]
    assert [each.resumed for each in sweeps] == [0, 2]
