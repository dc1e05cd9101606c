import json
from itertools import pairwise

import pytest
import yaml

import moesim
from moesim.base.errors import InputError

SMALL = {"model": "qwen3-30b-a3b", "topology": "h100", "gpus": 2, "serve": {}}
LENGTHS = {"input_len": 8000, "output_len": 64}
LIMITS = {"ttft_ms": 900, "tpot_ms": 20}
HEADLINES = ("gpus", "tokens_per_s_per_gpu", "ttft_ms", "tpot_ms", "usd_per_million_tokens", "fits", "serve")


def saved(folder, **sections):
    (path := folder / "run.yaml").write_text(yaml.safe_dump(SMALL | {"workload": LENGTHS} | sections))
    return path


@pytest.fixture(scope="module")
def found():
    return moesim.search_plans(SMALL | {"workload": LENGTHS}, **LIMITS)


def test_plans_keep_the_limits_on_all_gpus_and_are_simulates_own(found):
    assert len(found.plans) > 1
    for plan in found.plans:
        result = plan.result
        assert result.fits and result.gpus == 2 and result.ttft_ms <= 900 and result.tpot_ms <= 20
        assert moesim.simulate(yaml.safe_load(plan.scenario.to_yaml())).to_dict() == result.to_dict()
    costs = [plan.result.usd_per_million_tokens for plan in found.plans[1:]]
    assert costs == sorted(costs)


def test_no_plain_deployment_on_a_grid_of_users_is_much_cheaper(found):
    grid = [
        moesim.simulate(SMALL | {"serve": serve, "workload": LENGTHS | {"concurrency": users}})
        for serve in ({"tp": 1}, {"tp": 2}, {"dp": 2}, {"prefill_gpus": 1})
        for users in (2, 3, 4, 6, 8, 12, 16)
    ]
    best = max(each.tokens_per_s_per_gpu for each in grid if each.ttft_ms <= 900 and each.tpot_ms <= 20)
    assert max(plan.result.tokens_per_s_per_gpu for plan in found.plans) >= 0.95 * best


def test_the_front_trades_a_gpus_speed_for_a_users(found):
    assert len(found.front) > 1
    for cheaper, faster in pairwise(plan.result for plan in found.front):
        assert cheaper.tokens_per_s_per_gpu >= faster.tokens_per_s_per_gpu
        assert cheaper.tokens_per_s_per_user < faster.tokens_per_s_per_user


def test_the_front_gains_no_speed_by_leaving_users_in_the_queue():
    found = moesim.search_plans(SMALL | {"workload": {"input_len": 64, "output_len": 64, "concurrency": 64}})
    waits_ms = [plan.result.e2e_ms for plan in found.front]
    assert waits_ms == sorted(waits_ms, reverse=True)


def test_an_open_loop_takes_the_fewest_gpus_and_its_file_finds_the_trace(cli, tmp_path):
    rows = [f"{at / 12:.3f},{6000 + 40 * (at % 50)},32" for at in range(300)]
    (tmp_path / "requests.csv").write_text("\n".join(["arrival_s,input_len,output_len", *rows]))
    path = saved(tmp_path, gpus=8, serve={"tp": 1, "dp": 1, "prefill_gpus": 0}, workload={"trace": "requests.csv"})
    (output := tmp_path / "out" / "best.yaml").parent.mkdir()
    plan = cli("search", path, "--ttft-ms", 600, "--p99", "-o", output, "--json").json["plans"][0]
    again = cli("simulate", output, "--json").json
    assert [plan[name] for name in HEADLINES] == [again[name] for name in HEADLINES]
    assert 1 < plan["gpus"] < 8 and plan["ttft_p99_ms"] <= 600
    fewer = moesim.simulate(moesim.load(output, {"gpus": plan["gpus"] - 1, "serve.replicas": None}))
    assert fewer.overloaded or fewer.ttft_p99_ms > 600


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_what_the_user_set_stays_and_every_plan_can_be_exported(engine):
    serve = {"engine": engine, "prefill_gpus": 2, "dp": 2, "max_batch": 6, "kv_cache": "fp8"}
    scenario = SMALL | {"gpus": 4, "serve": serve, "workload": LENGTHS | {"concurrency": 8}, "placement": "contiguous"}
    found = moesim.search_plans(scenario)
    assert found.plans
    for plan in found.plans + found.front:
        assert serve.items() <= plan.result.serve.items()
        assert plan.to_dict()["workload"] == scenario["workload"] and plan.scenario.placement == "contiguous"
        assert not plan.result.serve["draft_tokens"]  # the model has no MTP layer
        assert moesim.export_launch(plan.scenario)


def test_a_batch_is_capped_where_only_that_keeps_tpot():
    scenario = SMALL | {"gpus": 1, "workload": {"input_len": 16, "output_len": 256, "concurrency": 64}}
    limit_ms = 0.7 * moesim.simulate(scenario).tpot_ms
    best = moesim.search_plans(scenario, tpot_ms=limit_ms).best.result
    assert best.serve["max_batch"] < 64 and best.tpot_ms <= limit_ms


def test_a_large_cluster_without_a_stated_load_is_planned_as_equal_parts(monkeypatch):
    monkeypatch.setattr("moesim.search.serving.sizing.MOST_USERS_AT_ONCE", 8)
    scenario = SMALL | {"gpus": 16, "serve": {"tp": 1, "dp": 1, "prefill_gpus": 0}, "workload": LENGTHS}
    best = moesim.search_plans(scenario, **LIMITS).best
    assert best.copies > 1 and best.copies * best.result.gpus == 16 and f"{best.copies} copies" in best.summary


def test_a_limit_that_none_meets_is_named_with_one_that_would_do(cli, tmp_path):
    path = saved(tmp_path, gpus=1)
    output = cli("search", path, "--ttft-ms", 5000, "--tpot-ms", 0.5, "-o", tmp_path / "best.yaml", "--json")
    found = json.loads(output.out)
    assert (output.code, found["plans"]) == (1, []) and not (tmp_path / "best.yaml").exists()
    assert "reaches mean TPOT 500" in found["why_none"] and found["closest"]["tpot_ms"] > 0.5
    offered = found["why_none"].partition("--tpot-ms ")[2].split()[0]
    assert cli("search", path, "--ttft-ms", 5000, "--tpot-ms", offered).code == 0


def test_too_few_gpus_are_answered_with_enough():
    too_large = moesim.search_plans(SMALL | {"gpus": 1, "serve": {"weights": "bf16"}, "topology": "l40s"}, tpot_ms=15)
    with pytest.raises(InputError, match=r"No deployment fits in memory.* GPUs would do"):
        _ = too_large.best
    assert too_large.with_more_gpus.result.fits
    overloaded = moesim.search_plans(SMALL | {"gpus": 1, "workload": LENGTHS | {"rate_per_s": 12, "requests": 200}})
    assert overloaded.closest.result.overloaded and not overloaded.with_more_gpus.result.overloaded
    assert "keeps up with 12 requests" in overloaded.why_none()[0]


def test_what_an_engine_cannot_launch_needs_any_framework():
    scenario = SMALL | {"gpus": 1, "serve": {"draft_tokens": 1}, "workload": LENGTHS | {"concurrency": 2}}
    with pytest.raises(InputError, match=r"cannot launch.*--any-framework"):
        moesim.search_plans(scenario)
    assert moesim.search_plans(scenario, any_framework=True).best.to_dict()["objections"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--headroom", 0], "--headroom is for training"),
        (["--full-front"], "--full-front is for training"),
        (["--ttft-ms", 0], "above 0"),
        (["--tpot-ms", "nan"], "above 0"),
        (["--p99"], "Give --ttft-ms"),
        (["--open", "weights"], "not a field that a search chooses"),
        (["--open", "tp", "--set", "serve.tp=2"], "Keep one"),
        (["--set", "serve.tp=4"], "make no deployment of 2 GPUs"),
        (["--set", "serve.prefill_gpus=8"], "leaves none of gpus"),
        (["--set", "serve.phase=decode", "--set", "workload.output_len=1"], "nothing to do"),
        (["--set", "serve.phase=decode", "--ttft-ms", 100], "has no TTFT"),
    ],
)
def test_bad_options_name_the_remedy(cli, tmp_path, options, words):
    output = cli("search", saved(tmp_path), *options)
    assert output.code == 2 and words in " ".join(output.err.split())


def test_training_takes_no_limits_on_latency(small):
    for call in (moesim.search_plans, lambda scenario, **limits: moesim.sweep(scenario, {"gpus": [8]}, **limits)):
        with pytest.raises(InputError, match="--tpot-ms is for serving"):
            call(small(), tpot_ms=50)


SLOW_TO_START = SMALL | {"topology": {"base": "h100", "constants": {"first_call_us": 1e4}}}


def test_a_search_that_chooses_the_users_sizes_a_warm_server(found):
    best = moesim.search_plans(SLOW_TO_START | {"workload": LENGTHS}, **LIMITS).best
    assert best.scenario.workload.warmed_up
    assert best.result.tokens_per_s_per_gpu == pytest.approx(found.best.result.tokens_per_s_per_gpu)


@pytest.mark.parametrize("stated", [{"concurrency": 2}, {"warmed_up": False}])
def test_a_cold_start_that_breaks_the_limit_is_named(stated):
    failed = moesim.search_plans(SLOW_TO_START | {"workload": LENGTHS | stated}, ttft_ms=900, p99=True)
    assert not failed.plans and "for a cold server, unless workload.warmed_up" in " ".join(failed.why_none())
