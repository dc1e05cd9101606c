import json

import pytest

import moesim

JOB = {
    "model": {"base": "deepseek-v2-lite", "layers": 4},
    "topology": "h100",
    "gpus": 16,
    "plan": {"global_batch": 64, "seq_len": 2048, "ep": 16},
}
GEMM, ATTENTION, ALL_TO_ALL = "nvjet_tst_128x256", "flash_fwd_kernel", "ncclDevKernel_SendRecv(ncclWork*)"
RETRIES = "[titan] WARNING - 7 CUDA memory allocation retries.\n"


@pytest.fixture(scope="module")
def predicted_s():
    return moesim.simulate(JOB).step_time_s


@pytest.fixture
def job(tmp_path):
    (path := tmp_path / "job.json").write_text(json.dumps(JOB))
    return path


def write_log(path, step_s, more=""):
    lines = [
        f" iteration {at:8d}/ 100 | consumed samples: {64 * at} | elapsed time per iteration (ms): {1e3 * step_s:.1f} "
        "| global batch size: 64 | lm loss: 7.0E+00 |\n"
        for at in range(1, 12)
    ]
    path.write_text("".join(lines) + more)
    return path


def test_a_step_time_alone_lists_every_cause_and_picks_none(cli, job, predicted_s):
    found = cli("diagnose", job, "--step", 1.4 * predicted_s, "--json").json
    listed = {finding["cause"]: finding for finding in found["findings"]}
    assert found["cause"] is None and not any(finding["has_evidence"] for finding in listed.values())
    assert {"fabric", "straggler", "host"} <= listed.keys() and "memory" in found["ruled_out"]
    assert {"fabric", "straggler", "skew", "host", "memory"} <= listed.keys() | found["ruled_out"].keys()
    assert all(finding["seconds"] == pytest.approx(0.4 * predicted_s) for finding in listed.values())
    assert "of its speed" in listed["straggler"]["detail"] and "profile" in found["missing"][0]
    assert found["scenario"] == JOB and found["profile"] is None


def test_retries_in_a_log_are_evidence(job, predicted_s, tmp_path):
    assert moesim.diagnose([job, write_log(tmp_path / "calm.log", 1.5 * predicted_s)]).cause is None
    found = moesim.diagnose([job, write_log(tmp_path / "full.log", 1.5 * predicted_s, RETRIES)])
    assert found.cause == "memory" and found.measured.step_time_s == pytest.approx(1.5 * predicted_s, abs=1e-4)
    assert not any(finding.has_evidence for finding in found.findings[1:])
    assert "recompute=full" in [switch.name for switch in found.switches]


@pytest.mark.parametrize(
    ("timer", "share", "cause"),
    [("batch-generator", 0.4, "data_loader"), ("all-grads-sync", 0.5, "fabric"), ("all-grads-sync", 0.01, None)],
)
def test_megatrons_timers_are_evidence(job, predicted_s, tmp_path, timer, share, cause):
    report = f"(min, max) time across ranks (ms):\n    {timer} ..........: (1.00, {1e3 * share * predicted_s:.2f})\n"
    found = moesim.diagnose([job, write_log(tmp_path / "train.log", 1.5 * predicted_s, report)])
    assert found.cause == cause and found.measured.timers_s.keys() == {timer}
    assert sum(finding.cause == "fabric" for finding in found.findings) == 1


@pytest.mark.parametrize("ratio", [1, 1.4])
def test_a_step_time_alone_promises_no_gain_that_a_straggler_would_take_away(predicted_s, ratio):
    found = moesim.diagnose(JOB, step_time_s=ratio * predicted_s)
    graphs = next(switch for switch in found.switches if "cuda_graphs" in switch.name)
    assert graphs.gain_s <= graphs.gain_by_cause_s["straggler"] < 0.9 * graphs.gain_by_cause_s["host"]
    assert graphs.most_gain_s >= graphs.gain_by_cause_s["host"]


def test_milliseconds_typed_as_seconds_are_questioned():
    found = moesim.diagnose(JOB, step_time_s=5000)
    assert "in seconds" in found.verdict and found.missing == []


@pytest.mark.parametrize(
    ("ratio", "words"), [(1.02, "as fast as predicted"), (0.8, "faster than"), (0.1, "whole step")]
)
def test_a_job_that_is_not_slow_is_said_to_be_so(predicted_s, ratio, words):
    found = moesim.diagnose(JOB, step_time_s=ratio * predicted_s)
    assert words in found.verdict and found.findings == []


def test_each_switch_gains_what_it_promises_when_it_is_typed(predicted_s):
    switches = moesim.diagnose(JOB).switches
    assert {"a2a_overlap=true", "dispatcher=hybridep"} <= {switch.name for switch in switches}
    for switch in switches:
        changed = moesim.simulate(moesim.load(JOB, [switch.setting]))
        assert predicted_s - changed.step_time_s == pytest.approx(switch.gain_s, abs=1e-9)
        assert not any("cannot run" in caveat for caveat in changed.caveats)


def test_advised_graphs_are_exported():
    packed = moesim.load(JOB, {"plan.packed": True, "plan.mean_document_len": 500, "plan.seq_len": 1024})
    offers = [advice for advice in moesim.advise(packed) if "plan.cuda_graphs" in advice.changes]
    assert offers and all("cuda-graph" in moesim.export_launch(packed.override(each.changes)).text for each in offers)


def test_an_incomplete_log_gives_what_it_has_and_asks_for_the_rest(cli, tmp_path):
    log = write_log(tmp_path / "train.log", 2.5)
    found = cli("diagnose", log, "--json").json
    assert (found["measured"]["step_time_s"], found["predicted"]) == (2.5, None)
    assert any("topology" in request for request in found["missing"])
    assert "2.50 s" in cli("diagnose", log).out


def test_a_profile_alone_shows_the_data_loader(cli, trace):
    loader = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"
    calls = [("ProfilerStep#1", 0, 100), (loader, 0, 38), ("ProfilerStep#2", 100, 100), (loader, 100, 38)]
    path = trace([(GEMM, 40, 60), (GEMM, 140, 60)], calls, ranks=8)
    found = cli("diagnose", path, "--json").json
    assert (found["predicted"], found["scenario"]) == (None, {"topology": "h100", "gpus": 8}) and found["missing"]
    assert (found["profile"]["span_s"], found["profile"]["idle_s"]) == pytest.approx((0.16, 0.04))
    assert [(each["cause"], round(each["seconds"], 6)) for each in found["findings"]] == [("data_loader", 0.04)]
    assert "█" in cli("diagnose", path).out


@pytest.mark.parametrize(("calls", "cause"), [(True, "memory"), (False, "host")])
def test_one_stalled_rank_is_found_though_the_others_wait_in_collectives(trace, tmp_path, calls, cause):
    for rank in range(4):
        stall_ms, kernels = 6 if rank == 2 else 0, []
        for at in range(0, 180, 18):
            kernels += [
                (ATTENTION, at, 4),
                (GEMM, at + 4 + stall_ms, 6),
                (ALL_TO_ALL, at + 10 + stall_ms, 8 - stall_ms),
            ]
        trace(kernels, [("cudaFree", at + 4, 5) for at in range(0, 180, 18) if calls and stall_ms], rank, ranks=4)
    (finding,) = [each for each in moesim.diagnose(tmp_path).findings if each.has_evidence]
    assert (finding.cause, finding.seconds) == (cause, pytest.approx(0.06)) and "rank 2" in finding.detail


def test_a_launch_script_takes_its_gpu_from_the_profile(trace, tmp_path):
    (script := tmp_path / "launch.sh").write_text(moesim.export_launch(JOB).text)
    found = moesim.diagnose([script, trace([(GEMM, 0, 100)], ranks=16, gpu="NVIDIA H200")])
    assert (found.scenario["topology"], found.result.plan["ep"]) == ("h200", 16)


def test_a_profile_of_another_job_puts_the_verdict_in_doubt(trace, job):
    found = moesim.diagnose([trace([(GEMM, 0, 100)], ranks=8, gpu="NVIDIA A100-SXM4-80GB"), job])
    assert "8 ranks" in found.verdict and "A100" in found.verdict


def test_a_sliver_of_a_step_is_not_scaled_up_into_evidence(trace):
    path = trace([(GEMM, 0, 1), (GEMM, 9, 1)], [("ProfilerStep#1", 0, 10)], ranks=16)
    assert moesim.diagnose([path, JOB], step_time_s=0.01).cause == "host"
    found = moesim.diagnose([path, JOB], step_time_s=0.5)
    assert found.cause is None and sum(part.measured_s for part in found.parts) == pytest.approx(0.01)


def test_the_plot_holds_both_sides_and_replaces_nothing(cli, job, tmp_path):
    assert [bar.name for bar in moesim.diagnose(job, step_time_s=0.1).figure().data] == ["measured", "predicted"]
    arguments = ("diagnose", job, "--topology", "h200", "--plot", tmp_path / "plot.html")
    assert "H200" in cli(*arguments).out.upper() and "Plotly.newPlot" in (tmp_path / "plot.html").read_text()
    assert "already exists" in cli(*arguments).err
    assert "web page" in cli("diagnose", job, "--plot", tmp_path / "plot.png").err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["job.json", "--step", "0"], "seconds of one step"),
        (["job.json", "--step", "nan"], "seconds of one step"),
        (["job.json", "job.json"], "one scenario"),
        (["job.json", "--topology", "h200", "--set", "topology=a100"], "twice"),
        (["a.log", "b.log"], "both logs"),
        (["a.log", "--set", "plan.epp=2"], "unknown key"),
        (["notes.txt"], "is not a training log"),
        (["cluster.yaml"], "as --topology"),
        (["absent.log"], "no such file"),
    ],
)
def test_bad_input_is_refused_with_its_cause(cli, job, monkeypatch, arguments, cause):
    monkeypatch.chdir(job.parent)
    for name in ("a.log", "b.log"):
        write_log(job.parent / name, 1)
    (job.parent / "notes.txt").write_text("the job was slow\n")
    (job.parent / "cluster.yaml").write_text("base: h100\n")
    refused = cli("diagnose", *arguments)
    assert refused.code == 2 and cause in refused.err
