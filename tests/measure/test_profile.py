import json

import pytest

# A profile needs the operators, and not their length or a steady timing.
SMALLER = """
import moesim.cli
from moesim.measure import bench
from moesim.measure.suites import layers
bench.SHRINK_ON_CPU, bench.SAMPLES, layers.STEP_LAYERS = 32, 1, 1
moesim.cli.main()
"""


def test_a_real_step_on_two_processes_is_profiled_and_diagnosed(cli, run_ranks, tmp_path):
    measure = ("measure", "--quick", "--device=cpu", "--only=step", "--profile", "-o", tmp_path, "--json")
    (folder,) = json.loads(run_ranks(2, "-c", SMALLER, *measure))["profiles"]
    found = cli("diagnose", folder, f"{folder}/scenario.yaml", "--json").json
    profile, parts_s = found["profile"], found["profile"]["breakdown_s"]
    assert (profile["gpu"], profile["steps"], [rank["rank"] for rank in profile["ranks"]]) == ("CPU", 2, [0, 1])
    assert all(parts_s[part] > 0 for part in ("attention", "dense_gemm", "expert_gemm", "all_to_all", "waiting"))
    assert sum(parts_s.values()) == pytest.approx(profile["span_s"]) and profile["unsorted"] == []
    assert profile["transfer_s"] + profile["waiting_s"] == pytest.approx(profile["exposed_communication_s"])
    assert found["measured"]["step_time_s"] == pytest.approx(profile["span_s"] / 2, rel=0.2)
    assert found["predicted"]["step_time_s"] > 0 and found["scenario"]["plan"]["ep"] == 2


def test_a_profile_needs_the_step(cli, tmp_path):
    refused = cli("measure", "-o", tmp_path, "--only", "gemm", "--profile")
    assert refused.code == 2 and "Add step to --only" in refused.err
