"""Ordinary jobs: how their tables are read, what they reserve, and how far their times can be trusted."""

import csv

import numpy as np
import pytest

import moesim
from moesim.accuracy.intervals import fit_interval
from moesim.hardware.topology import load_topology
from moesim.train.plan.fields import SWITCHES

JOB = {"model": "qwen3-30b-a3b", "topology": "h100", "gpus": 16}
PLAN = {"global_batch": 64, "pp": 2, "ep": 8}


def simulate(job=JOB, **plan):
    return moesim.simulate(job | {"plan": PLAN | plan})


@pytest.fixture
def table(tmp_path):
    def write(*rows):
        with (path := tmp_path / "runs.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, list(dict.fromkeys([*JOB, *PLAN, *(name for row in rows for name in row)])))
            writer.writeheader()
            writer.writerows(JOB | PLAN | row for row in rows)
        return path

    return write


@pytest.mark.parametrize("label", ["", "field", "mine"])
@pytest.mark.parametrize("cells", [{}, {"seq_len": 32768}, {"framework": "torchtitan", "precision": "fp8"}])
def test_an_empty_cell_means_the_default_even_where_that_does_not_fit(table, label, cells):
    (row,), result = moesim.validate(table(cells | {"set": label})).rows, simulate(**cells)
    assert row["plan"] == result.plan
    assert (row["fits"], row["step_time_interval_s"]) == (result.fits, result.step_time_interval_s)
    assert list(row["predicted"].values()) == [result.step_time_s, result.peak_memory_gib, result.peak_reserved_gib]


def test_only_a_published_benchmark_is_tuned(table):
    ordinary, tuned = moesim.validate(table({"set": "field"}, {"set": "cluster"})).rows
    assert tuned["predicted"]["step_time_s"] < 0.8 * ordinary["predicted"]["step_time_s"]


def test_failures_and_false_alarms_are_counted(table):
    rows = [
        {"id": f"{size} {ran}", "seq_len": seq_len, "fits": ran}
        for size, seq_len in (("small", 1024), ("large", 65536))
        for ran in ("TRUE", "false")
    ]
    found = moesim.validate(table(*rows)).summary["runs"]
    assert (found["missed_failures"], found["false_alarms"]) == (["small false"], ["large TRUE"])
    with pytest.raises(moesim.InputError, match="line 2: fits is 'maybe'"):
        moesim.validate(table({"fits": "maybe"}))


def test_a_doubtful_run_is_scored_apart_and_not_fitted(table):
    seconds = 1.2 * simulate().step_time_s
    sound, doubtful = {"step_time_s": seconds}, {"step_time_s": 3 * seconds, "doubt": "a GPU was throttled"}
    assert [(each.section, each.rows) for each in moesim.validate(table(sound, doubtful)).scores] == [
        ("", 1),
        ("doubtful", 1),
    ]
    assert moesim.calibrate(table(sound, doubtful)).changes == moesim.calibrate(table(sound)).changes


def test_a_row_can_describe_a_fine_tune(table):
    cells = {"lora_rank": 16, "offload": "optimizer+activations", "packed": "TRUE", "mean_document_len": 344}
    (row,) = moesim.validate(table(cells)).rows
    assert row["predicted"]["step_time_s"] == simulate(**cells).step_time_s


def test_reserved_memory_decides_whether_a_plan_fits_and_warns_first():
    roomy, seen = simulate(JOB | {"topology": "h200"}), []
    for memory_gib in np.linspace(roomy.peak_memory_gib, 1.1 * roomy.peak_reserved_gib + 3, 30):
        result = simulate(JOB | {"topology": {"base": "h200", "memory_gib": memory_gib}})
        assert result.peak_memory_gib == roomy.peak_memory_gib < result.peak_reserved_gib <= roomy.peak_reserved_gib
        assert result.fits == (result.peak_reserved_gib <= result.memory_limit_gib)
        seen.append("close" if "close to the limit" in " ".join(result.caveats) else result.fits)
    assert list(dict.fromkeys(seen)) == [False, "close", True]


def test_the_interval_narrows_with_each_thing_that_is_known():
    def width(result):
        low, high = result.step_time_interval_s
        return high / low

    open_ = simulate()
    stated = {name: open_.plan[name] for name in SWITCHES}
    calibrated = moesim.calibrate(steps=[(open_.scenario, open_.step_time_s * 1.05)]).topology
    assert width(open_) > width(simulate(**stated)) > width(simulate(JOB | {"topology": calibrated}, **stated))


def test_an_interval_is_recovered_from_errors_of_known_widths():
    rng = np.random.default_rng(0)
    exposures = rng.uniform(size=2000)
    misses = rng.normal(scale=np.hypot(0.1, 0.3 * exposures))
    runs = [
        {"document": "one", "exposures": {"always": 1, "host": exposure}, "error": {"step_time_s": np.expm1(-miss)}}
        for exposure, miss in zip(exposures, misses, strict=True)
    ]
    for side in fit_interval(runs).values():
        assert side == pytest.approx({"always": 1.645 * 0.1, "host": 1.645 * 0.3}, rel=0.15)


@pytest.mark.parametrize(
    ("constants", "part", "slowdown"),
    [  # twice what was shipped under each retired name
        ({"megatron-2026.elementwise_passes": 1.8, "megatron-2026.permute_passes": 3.3}, "elementwise", (1.4, 2)),
        ({"megatron.attention_speed": 0.5}, "attention", (1.99, 2.01)),
    ],
)
def test_a_stored_calibration_keeps_its_slowdown(constants, part, slowdown):
    stored = load_topology({"version": 1, "base": "h100", "constants": constants})
    ratio = simulate(JOB | {"topology": stored}).breakdown_s[part] / simulate().breakdown_s[part]
    assert slowdown[0] < ratio < slowdown[1]
    assert load_topology(stored.model_dump()) == stored


def test_a_stored_calibration_that_changed_nothing_still_changes_nothing():
    shipped = {"torchtitan.attention_speed": 0.5145, "torchtitan.elementwise_passes": 1.5, "torchtitan.cast_passes": 3}
    stored, plan = {"base": "h100", "constants": shipped}, {"framework": "torchtitan", "precision": "fp8"}
    assert simulate(JOB | {"topology": stored}, **plan).step_time_s == pytest.approx(simulate(**plan).step_time_s)


def test_dtensor_keeps_the_inputs_that_megatron_gathers_again():
    job, plan = JOB | {"model": "qwen3-8b", "gpus": 8}, {"tp": 8, "pp": 1, "ep": 1, "tp_overlap": False}
    own, dtensor = (simulate(job, framework=name, **plan) for name in ("megatron", "torchtitan"))
    gathered_gib = 36 * 2 * 4096 * 4096 * 2 * 7 / 8 / 2**30  # two inputs in each layer, less this rank's own share
    assert dtensor.memory_gib["activations"] - own.memory_gib["activations"] > 0.8 * gathered_gib


def test_deepep_is_not_chosen_across_efa_and_hybridep_beats_nccl_in_a_rack():
    plan = {"global_batch": 256, "micro_batch": 4, "tp": 4, "cp": 1, "pp": 2, "ep": 32, "etp": 1}
    efa = moesim.search_plans(JOB | {"topology": "aws-p5", "gpus": 64, "plan": plan}, top=1)
    assert efa.best.plan["dispatcher"] != "deepep"
    rack = {"model": "deepseek-v3", "topology": "gb200-nvl72", "gpus": 256, "routing": "balanced"}
    hybridep, nccl = (
        simulate(rack, global_batch=2048, pp=4, vp=4, ep=64, dispatcher=name) for name in ("hybridep", "alltoall")
    )
    assert hybridep.step_time_s < nccl.step_time_s
