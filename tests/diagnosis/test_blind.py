import random

import pytest

import moesim


def test_the_planted_cause_comes_first_in_nine_of_ten(planting, tmp_path_factory):
    outcomes = []
    for at, job in enumerate(planting.JOBS):
        for cause in planting.PLANTED:
            folder, document = tmp_path_factory.mktemp("job"), planting.scenario_of(job)
            if found := planting.diagnose_planted(document, cause, f"{at} {cause}", folder, model_error=0.1):
                outcomes.append((cause, found.cause))
    assert len(outcomes) >= 20 and {cause for cause, _ in outcomes} == set(planting.PLANTED)
    assert sum(cause == found for cause, found in outcomes) >= 0.9 * len(outcomes), outcomes


@pytest.mark.parametrize("job", [1, 3], ids=["pipeline", "recomputation"])
def test_a_healthy_job_is_as_predicted_in_every_part(planting, tmp_path, job):
    found = planting.diagnose_planted(planting.scenario_of(planting.JOBS[job]), None, 0, tmp_path)
    assert (found.findings, found.cause) == ([], None) and "as fast as predicted" in found.verdict
    step_s = found.predicted.step_time_s
    assert all(abs(part.gap_s) < 0.05 * step_s for part in found.parts), found.parts
    assert sum(part.predicted_s for part in found.parts) == pytest.approx(step_s)
    assert sum(part.measured_s for part in found.parts) == pytest.approx(found.measured.step_time_s)


def test_a_straggler_is_named_by_all_ranks_and_not_guessed_from_one(planting, tmp_path):
    document, rng = planting.scenario_of(planting.JOBS[0]), random.Random(0)
    case = planting.plant(document, "straggler", rng)
    planting.write_profiles(case, tmp_path, rng)
    (slow,) = case.step.job.topology.slow
    for files in ([tmp_path], [tmp_path, document]):
        found = moesim.diagnose(files)
        assert found.cause == "straggler" and f"rank {slow.rank} runs" in found.findings[0].detail
    for rank in (slow.rank, (slow.rank + 1) % 16):
        found = moesim.diagnose([tmp_path / f"worker{rank}.pt.trace.json", document])
        assert found.cause is None and "straggler" in [finding.cause for finding in found.findings]


def test_cuda_graphs_gain_more_under_a_slow_host_than_under_a_slow_gpu(planting, tmp_path_factory):
    def gain_s(cause):
        found = planting.diagnose_planted(
            planting.scenario_of(planting.JOBS[0]), cause, 1, tmp_path_factory.mktemp("job")
        )
        return next(switch.gain_s for switch in found.switches if "cuda_graphs" in switch.name)

    assert gain_s("host") > 3 * gain_s("straggler")
