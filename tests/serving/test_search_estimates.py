"""The search ranks by shared prices and a steady state, which must keep following the simulation."""

import pytest

import moesim
from moesim.search.serving.demand import Demand
from moesim.search.serving.limits import Limits
from moesim.search.serving.pursuit import Pursuit
from moesim.search.serving.sizing import Correction, Sizer
from moesim.search.serving.space import Space
from moesim.search.serving.trials import Trials, scenario_of

MODEL = {"base": "deepseek-v3", "layers": 6}


def space_of(serve, workload, gpus=8):
    scenario = moesim.load({"model": MODEL, "topology": "h200", "gpus": gpus, "serve": serve, "workload": workload})
    return Space(scenario, Demand(scenario.workload), any_framework=False)


def test_shared_prices_are_each_designs_own():
    space = space_of({"replicas": 1}, {"concurrency": 8})
    starts = [design for design in space.starts("both") if design.last.gpus == 8]
    designs = [*starts, *space.neighbours(starts[3])]
    assert len({design.last.pool.dispatcher for design in designs}) > 3
    for design in designs:
        shared, own = design.last.costs, design.service.costs(design.last.pool)
        for costs in (shared, own):
            costs.shapes = [
                costs.decode_shape(16, 64, 1024),
                (512, 1024, 1, costs.chunk_attention_s(512, 0, True), False),
            ]
        assert [shared.time(*shape) for shape in shared.shapes] == [own.time(*shape) for shape in own.shapes]


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
@pytest.mark.parametrize("load", [{"concurrency": 64}, {"rate_per_s": 60, "requests": 600}], ids=["closed", "open"])
@pytest.mark.parametrize("prefill", [{}, {"prefill_tp": 4, "prefill_dp": 1}], ids=["one pool", "two pools"])
def test_the_steady_state_is_close_to_the_simulation(engine, load, prefill):
    space = space_of({"engine": engine}, {"output_len": 256, "length_spread": 0.5} | load)
    guess = Sizer(space, space.design({"tp": 1, "dp": 4, "ep": 4} | prefill), Limits(), Correction()).best()
    result = moesim.simulate(scenario_of(space, guess))
    assert guess.state.tpot_s * 1e3 == pytest.approx(result.tpot_ms, rel=0.25)
    assert guess.state.ttft_s * 1e3 == pytest.approx(result.ttft_ms, rel=0.5)
    assert guess.state.requests_per_s == pytest.approx(result.requests_per_s, rel=0.25)


def test_the_cheaper_design_that_is_nearest_to_its_limit_is_tried_next():
    space = space_of({}, {"input_len": 4096, "output_len": 64, "concurrency": 64})
    designs = [space.design({"tp": 8 // dp, "dp": dp, "ep": 8, "max_step_tokens": 4096}) for dp in (1, 2, 4, 8)]
    waits_s = [Sizer(space, each, Limits(), Correction()).best().state.ttft_s for each in designs]

    def nearest(share):
        return Pursuit(Trials(space), Limits(ttft_ms=share * 1e3 * min(waits_s)), designs).nearest_miss()

    assert nearest(0.95).state.ttft_s == min(waits_s) and nearest(0.5) is None


def test_an_overloaded_size_corrects_the_estimate_by_what_it_served():
    space = space_of({"max_batch": 16}, {"output_len": 256, "length_spread": 0.5, "rate_per_s": 450}, gpus=64)
    design = space.design({"tp": 1, "dp": 1, "ep": 1})
    pursuit = Pursuit(Trials(space), Limits(), [design])
    too_few = pursuit.run(Sizer(space, design, Limits(), Correction(caution=0.5)).best())
    assert too_few.overloaded
    assert next(pursuit.promising()).gpus == pytest.approx(450 / too_few.capacity_per_s * too_few.gpus, rel=0.12)


@pytest.mark.parametrize("dp", [1, 4])
@pytest.mark.parametrize("step_tokens", [4096, 16_384])
def test_whole_prompts_leave_steps_partly_empty(dp, step_tokens):
    serve = {"engine": "trtllm", "phase": "prefill", "tp": 1, "dp": dp, "max_step_tokens": step_tokens}
    space = space_of(serve, {"input_len": 4096, "length_spread": 0.5}, gpus=dp)
    served_per_s = moesim.simulate(space.scenario).requests_per_s
    assert space.design({}).last.prefills_per_s == pytest.approx(served_per_s, rel=0.12)


@pytest.mark.parametrize(("p99", "share"), [(True, 1), (False, 0.1)])
def test_the_estimate_counts_a_cold_start_for_one_round_of_ten(p99, share):
    spaces = [space_of({}, {"concurrency": 8, "warmed_up": each}) for each in (False, True)]
    cold, warm = (Sizer(each, each.design({"tp": 8, "dp": 1}), Limits(p99=p99), Correction()).best() for each in spaces)
    assert cold.state.ttft_s - warm.state.ttft_s == pytest.approx(share * cold.design.service.cold_start_s())
