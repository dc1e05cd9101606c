"""Arrivals that do not wait for answers: steady states, capacity, and large clusters."""

import pytest

import moesim

SMALL = {"model": "qwen3-30b-a3b", "topology": "h200", "gpus": 1, "serve": {"tp": 1, "max_batch": 64}}
LENGTHS = {"input_len": 500, "output_len": 200, "length_spread": 0.5}


def simulate(workload, **changes):
    return moesim.simulate(moesim.load(SMALL | {"workload": workload}, changes))


def trace(folder, copies):
    """Five seconds a copy, in which an answer takes about two."""
    rows = [f"{at / 10},{300 + 8 * (at % 50)},{100 + 4 * (at % 50)}" for at in range(50 * copies)]
    (path := folder / f"{copies}.csv").write_text("\n".join(["arrival_s,input_len,output_len", *rows]))
    return str(path)


def test_a_short_trace_at_a_rate_gives_the_figures_of_a_long_one(tmp_path):
    short, long = simulate({"trace": trace(tmp_path, 1), "rate_per_s": 10}), simulate({"trace": trace(tmp_path, 40)})
    assert short.tokens_per_s == pytest.approx(10 * 198)
    assert (short.tpot_ms, short.ttft_ms) == pytest.approx((long.tpot_ms, long.ttft_ms), rel=0.03)
    assert not short.caveats and not long.caveats


def test_a_short_trace_at_its_own_times_is_replayed_once_and_says_so(tmp_path):
    result = simulate({"trace": trace(tmp_path, 1)})
    assert result.requests == 50
    assert "workload.rate_per_s = 10 repeats" in result.caveats[0]


def test_capacity_grows_with_the_replicas_and_takes_no_more_requests_to_find():
    one, many = (simulate(LENGTHS | {"rate_per_s": 1e6}, gpus=gpus) for gpus in (1, 2048))
    assert many.capacity_per_s == pytest.approx(2048 * one.capacity_per_s)
    assert many.requests == one.requests
    assert many.pools[0].decode_step.share_of_time == one.pools[0].decode_step.share_of_time
    assert many.steps().equals(one.steps())


def test_a_part_of_a_large_cluster_serves_poisson_arrivals_as_all_of_it_does():
    part = simulate(LENGTHS | {"rate_per_s": 240}, gpus=24)
    whole = simulate(LENGTHS | {"rate_per_s": 240, "requests": 15_000}, gpus=24)
    assert (part.outcome.run.parts, whole.outcome.run.parts, part.requests_per_s) == (3, 1, pytest.approx(240))
    assert (part.tpot_ms, part.ttft_ms) == pytest.approx((whole.tpot_ms, whole.ttft_ms), rel=0.05)


def test_a_queue_that_grows_is_overload_even_below_what_a_closed_loop_serves():
    service = {"model": "deepseek-v3", "gpus": 8, "serve": {}}
    lengths = {"input_len": 1024, "output_len": 512, "length_spread": 0.3}
    rate_per_s = 0.99 * simulate(lengths | {"rate_per_s": 100}, **service).capacity_per_s
    result = simulate(lengths | {"rate_per_s": rate_per_s}, **service)
    assert result.overloaded and result.ttft_ms is None
    assert 0.9 * rate_per_s < result.capacity_per_s < rate_per_s


def test_a_measured_run_of_a_trace_is_predicted_as_one_pass(tmp_path):
    path, table = trace(tmp_path, 1), tmp_path / "serving_runs.csv"
    table.write_text(f"model,topology,gpus,engine,trace,rate_per_s,tpot_ms\nqwen3-30b-a3b,h200,1,sglang,{path},9,10\n")
    once = simulate({"trace": path, "rate_per_s": 9, "requests": 50}, serve={})
    assert moesim.validate([table]).to_dict()["rows"][0]["predicted"]["tpot_ms"] == pytest.approx(once.tpot_ms)
