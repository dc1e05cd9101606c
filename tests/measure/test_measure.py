import csv
import json
import runpy
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import moesim
from moesim.base.errors import InputError
from moesim.base.files import shipped
from moesim.cli.measuring import SUITES_HELP
from moesim.measure.hardware import draft_topology
from moesim.measure.run import measure
from moesim.measure.suites import SUITES

ON_CPU = ("measure", "--quick", "--device", "cpu")
FIXTURE = Path(__file__).parents[1] / "fixtures" / "measured-v1"


def rows_of(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def test_measure_calibrate_and_validate_on_two_processes(cli, tmp_path):
    folder, fitted, report = tmp_path / "measured", tmp_path / "cpu.yaml", tmp_path / "report.html"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", "-m", "moesim", *ON_CPU, "-o", folder, "--json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert len(result["rows"]) == len(SUITES) - 1  # two suites write collectives.csv
    assert (result["environment"]["backend"], result["out_of_memory"]) == ("gloo", [])
    assert all(
        row["device"].startswith("CPU") and row["spread"] for path in folder.glob("*.csv") for row in rows_of(path)
    )

    assert cli("calibrate", folder, "-o", fitted, "--json").json["constants"]
    assert (moesim.load_topology(fitted).generation, moesim.load_topology(fitted).gpus_per_node) == ("cpu", 2)
    validation = cli("validate", folder, "--topology", fitted, "--report", report, "--json").json
    assert len(validation["rows"]) == sum(result["rows"].values())
    for row in validation["rows"]:
        assert row["id"].startswith(row["table"]) and row["error"].keys() == row["measured"].keys() != set()
        assert abs(row["error"].get("saved_bytes", 0)) < 0.05
    assert "ep_layer" in report.read_text()


def test_it_resumes_and_measures_only_what_is_missing(cli, tmp_path):
    arguments = (*ON_CPU, "-o", tmp_path / "new" / "folder", "--only", "Launch, alltoall")
    first = cli(*arguments)
    assert "CPU timings" in first.out and "alltoall needs at least two ranks" in first.out
    table = tmp_path / "new" / "folder" / "launch.csv"
    kept = rows_of(table)[:2]
    table.write_text("\ufeff" + "\r\n".join(table.read_text().replace(",", ";").splitlines()[:3]), encoding="utf-8")
    assert cli(*arguments, "--json").json["resumed"] == 2
    assert rows_of(table)[:2] == kept and len(rows_of(table)) == 3
    assert cli(*arguments, "--overwrite", "--json").json["resumed"] == 0
    assert rows_of(table)[:2] != kept and len(rows_of(table)) == 3
    table.chmod(0o444)
    assert "read-only" in cli(*arguments, "--overwrite").err


def test_it_never_mixes_set_ups_or_replaces_other_files(cli, tmp_path):
    (tmp_path / "gemm.csv").write_text("mine")
    assert "was not written by" in cli(*ON_CPU, "-o", tmp_path).err
    (tmp_path / "environment.json").write_text((FIXTURE / "environment.json").read_text())
    failed = cli(*ON_CPU, "-o", tmp_path)
    assert failed.code == 2 and "ranks is 2 and 1" in failed.err
    assert (tmp_path / "gemm.csv").read_text() == "mine"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--only", "gem"), "Did you mean gemm"),
        (("--device", "tpu"), "cuda or cpu"),
        (("--timeout", "0"), "above 0"),
        (("--topology", "h100"), "generation hopper"),
        (("--topology", "missing.yaml"), "no such file"),
    ],
)
def test_bad_options(cli, tmp_path, options, cause):
    failed = cli(*ON_CPU, "-o", tmp_path / "out", *options)
    assert failed.code == 2 and cause in failed.err
    assert not (tmp_path / "out").exists()


def test_a_given_topology_replaces_the_draft(tmp_path):
    given = moesim.load_topology(FIXTURE / "topology.yaml").replace(nic_gbps=7)
    measure(tmp_path, True, ["alltoall"], "cpu", given)
    draft = moesim.load_topology(tmp_path / "topology.yaml")
    assert (draft.nic_gbps, draft.gpus_per_node) == (7, 1)
    with pytest.raises(InputError, match="differs from --topology"):
        measure(tmp_path, True, ["alltoall"], "cpu", given.replace(nic_gbps=8))


SHORT_OF_MEMORY = """
import os, sys, torch
from moesim.measure import layer, run

experts = layer.MoeLayer._experts

def greedy(self, rows, *rest):
    if os.environ["RANK"] == "1" and self.model.top_k == 6:
        torch.empty(2**60, dtype=torch.uint8)
    return experts(self, rows, *rest)

layer.MoeLayer._experts = greedy
print(len(run.measure(sys.argv[1], quick=True, only=["ep_layer"], device="cpu").out_of_memory))
"""


def test_one_rank_out_of_memory_between_two_all_to_alls_skips_the_shape_on_all(run_ranks, tmp_path):
    assert run_ranks(2, "-c", SHORT_OF_MEMORY, tmp_path).strip() == "3"
    outcomes = [(row["top_k"], row["note"], bool(row["fwd_us"])) for row in rows_of(tmp_path / "ep_layer.csv")]
    assert outcomes == [("6", "out of memory", False)] * 3 + [("8", "", True)] * 3
    assert not moesim.validate(tmp_path).unpredicted


@pytest.mark.parametrize(("fate", "cause"), [(signal.SIGKILL, "has died"), (signal.SIGSTOP, "died or hung")])
def test_a_lost_rank_ends_the_job_with_a_message(start_ranks, tmp_path, fate, cause):
    first, second = start_ranks(2, "-m", "moesim", *ON_CPU, "-o", tmp_path, "--timeout", 10)
    assert any("grouped_gemm" in line for line in first.stderr)
    second.send_signal(fate)
    message = first.stderr.read()
    assert first.wait() == 1 and cause in message and "Traceback" not in message
    assert len(rows_of(tmp_path / "gemm.csv")) == 20


@pytest.mark.parametrize(
    ("device", "sms", "memory_gib", "preset"),
    [
        ("NVIDIA H100 80GB HBM3", 132, 79.2, "h100"),
        ("NVIDIA A100-SXM4-80GB", 108, 79.3, "a100"),
        ("NVIDIA A100-SXM4-40GB", 108, 39.4, "a100-40gb"),
        ("NVIDIA A100-PG509-200", 108, 39.4, "a100-40gb"),
        ("gpu:a100-40:8", None, None, "a100-40gb"),
        ("NVIDIA H20", 78, 95.0, "h20"),
        ("NVIDIA H200", 132, 139.8, "h200"),
        ("NVIDIA GB200", 152, 184.0, "gb200-nvl72"),
        ("NVIDIA B200", 148, 178.4, "b200"),
        ("AMD Instinct MI300X", 304, 192.0, "mi300x"),
        ("NVIDIA H100 NVL", 132, 93.1, None),
        ("NVIDIA H200 NVL", 132, 139.8, None),
        ("NVIDIA H100 PCIe", 114, 79.2, None),
        ("NVIDIA H100", 132, 93.1, None),
        ("NVIDIA A100 80GB PCIe", 108, 79.3, None),
        ("NVIDIA A100-PCIE-40GB", 108, 39.4, None),
        ("NVIDIA H20-3e", 78, 139.8, None),
        ("NVIDIA H100 80GB HBM3 MIG 3g.40gb", 60, 39.4, None),
    ],
)
def test_a_gpu_gets_its_own_preset_or_none(device, sms, memory_gib, preset):
    found = {"device": device, "sms": sms, "memory_gib": memory_gib, "ranks_per_node": 4}
    bench = SimpleNamespace(on_gpu=True)
    if preset:
        assert f"base: {preset}\n" in draft_topology(bench, found, None)
    else:
        with pytest.raises(InputError, match="--topology"):
            draft_topology(bench, found, None)


def test_the_help_lists_every_suite():
    assert SUITES_HELP.endswith(", ".join(SUITES) + ".")


def test_measuring_imports_only_what_its_requirements_list():
    code = "import sys, moesim.cli, moesim.measure.run; print(*{name.partition('.')[0] for name in sys.modules})"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"scipy", "pandas", "simpy", "plotly", "streamlit", "pyarrow", "safetensors"}.intersection(loaded)
    assert "torch" in (shipped("validation") / "requirements.txt").read_text()


def test_the_example_trains_three_ways_and_prices_each_trace(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["example", "-o", str(tmp_path), "--steps", "60"])
    example = runpy.run_path(str(shipped("examples") / "train_tiny_moe.py"))
    example["main"].__globals__["RECORDED_SEQUENCES"] = 64
    example["main"]()
    step_s = {line.split()[0]: float(line.split()[5]) for line in capsys.readouterr().out.splitlines()[1:]}
    assert step_s["none"] > max(step_s["aux-loss"], step_s["bias"])
    assert [moesim.read_trace(path).tokens for path in tmp_path.iterdir()] == [64 * 64] * 3
