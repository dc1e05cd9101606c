"""The server against queueing theory, and against a scheduler that steps every request."""

from math import ceil

import numpy as np
import pytest

import moesim
from moesim.serve.server import Server
from moesim.serve.service import Service

NO_FRONT_END = {"request_latency_us": 1, "tokenize_us": 0.001, "output_lag_steps": 0.01, "first_call_us": 0.01}


def scenario(workload, gpus=1, model="qwen3-30b-a3b", topology=None, **serve):
    hardware = {"base": "h200", "constants": NO_FRONT_END} | (topology or {})
    return moesim.load({"model": model, "topology": hardware, "gpus": gpus, "serve": serve, "workload": workload})


def run(loaded, **options):
    service = Service(loaded)
    return Server(service, **options).run(service.requests, loaded.workload.concurrency)


def one_at_a_time(**workload):
    return scenario({"input_len": 4096, "output_len": 1, **workload}, max_batch=1)


@pytest.mark.parametrize("load", [0.3, 0.6, 0.8])
def test_equal_prompts_one_at_a_time_wait_as_in_an_md1_queue(load):
    service_ms = moesim.simulate(one_at_a_time(concurrency=1)).ttft_ms
    result = moesim.simulate(one_at_a_time(rate_per_s=load / service_ms * 1e3, requests=20_000))
    assert not result.overloaded
    assert result.ttft_ms == pytest.approx(service_ms * (1 + load / (2 * (1 - load))), rel=0.06)


@pytest.mark.parametrize("engine", ["sglang", "vllm", "trtllm"])
def test_littles_law_holds_for_the_running_batch(engine):
    workload = {"input_len": 256, "output_len": 200, "length_spread": 0.5, "rate_per_s": 20, "requests": 1500}
    result = moesim.simulate(scenario(workload, engine=engine))
    steps, requests = result.steps(), result.latencies()
    mean_batch = (steps.running * (steps.end_s - steps.start_s)).sum() / result.duration_s
    decoding_s = (requests.e2e_ms - requests.ttft_ms).mean() / 1e3
    assert mean_batch == pytest.approx(result.requests_per_s * decoding_s, rel=1e-6)


def test_littles_law_holds_for_a_closed_loop():
    workload = {"input_len": 512, "output_len": 64, "length_spread": 0.5, "concurrency": 16, "requests": 1600}
    result = moesim.simulate(scenario(workload))
    assert result.requests_per_s * result.e2e_ms / 1e3 == pytest.approx(16, rel=0.01)


@pytest.mark.parametrize(("serve", "cold_s"), [({}, 0), ({"prefill_gpus": 1}, 3)], ids=["one pool", "two pools"])
def test_a_cold_server_delays_the_first_round_and_nothing_else(serve, cold_s):
    constants = {"constants": {"first_call_us": 1000, "first_connection_us": 3e6}}
    workload = {"input_len": 512, "output_len": 32, "length_spread": 0.5, "concurrency": 4, "requests": 20}
    loaded = [scenario(workload | {"warmed_up": each}, 2, topology=constants, **serve) for each in (False, True)]
    service = Service(loaded[0])
    cold_s += service.costs(service.pools[0]).prices.launches / 1e3
    cold, warm = map(moesim.simulate, loaded)
    assert cold.duration_s - warm.duration_s == pytest.approx(cold_s)
    assert (cold.latencies().ttft_ms - warm.latencies().ttft_ms).tolist() == pytest.approx(
        4 * [cold_s * 1e3] + 16 * [0], abs=1e-6
    )
    assert cold.tpot_ms == pytest.approx(warm.tpot_ms)
    assert [any("cold server" in note for note in each.assumptions) for each in (cold, warm)] == [True, False]


def test_arrivals_at_a_rate_find_a_warm_server():
    slow_start = {"constants": NO_FRONT_END | {"first_call_us": 1e5}}
    workload = {"input_len": 512, "output_len": 8, "rate_per_s": 1, "requests": 10}
    usual, slow = (moesim.simulate(scenario(workload, topology=each)) for each in (None, slow_start))
    assert slow.ttft_ms == usual.ttft_ms


def stepped(service):
    """vLLM's rules for an offline batch with room for all, one request and one step at a time."""
    costs, pool, requests = service.costs(service.decode_pool), service.decode_pool, service.requests
    done, made = np.zeros(len(requests), int), np.zeros(len(requests), int)
    first_s, last_s, now_s = np.zeros(len(requests)), np.zeros(len(requests)), 0.0
    while (made < requests.output_lens).any():
        running = np.flatnonzero((made > 0) & (made < requests.output_lens))
        context = (requests.input_lens + made)[running].mean() if len(running) else 0
        tokens, prompts, attention_s, gaining = len(running), 0, 0.0, list(running)
        for at in np.flatnonzero(made == 0):
            if tokens < pool.max_step_tokens and len(running) + prompts < pool.max_batch:
                size = int(min(requests.input_lens[at] - done[at], pool.max_step_tokens - tokens))
                attention_s += costs.chunk_attention_s(size, int(done[at]), prompts == 0)
                done[at], tokens, prompts = done[at] + size, tokens + size, prompts + 1
                gaining += [at] if done[at] == requests.input_lens[at] else []
        if prompts:
            attention_s += costs.decode_attention_s(len(running), context) if len(running) else 0
            now_s += sum(costs.time(tokens, tokens, len(running) + prompts, attention_s, False))
        else:
            now_s += sum(costs.time(*costs.decode_shape(len(running), len(running), context)))
        made[gaining] += 1
        first_s[[at for at in gaining if made[at] == 1]], last_s[gaining] = now_s, now_s
    return first_s, last_s


@pytest.mark.parametrize("seed", range(3))
def test_the_scheduler_agrees_with_one_that_steps_every_request(seed):
    workload = {"input_len": 900, "output_len": 150, "length_spread": 0.9, "requests": 40, "seed": seed}
    loaded = scenario(workload, engine="vllm", max_batch=12, max_step_tokens=1024)
    found, (first_s, last_s) = run(loaded), stepped(Service(loaded))
    assert found.first_token_s == pytest.approx(first_s, rel=2e-3)
    assert found.done_s == pytest.approx(last_s, rel=2e-3)


def random_scenario(seed):
    random = np.random.default_rng(seed)
    dp, two_pools = int(random.choice([1, 2, 4])), seed % 3 == 0
    load = [{"concurrency": 24}, {"rate_per_s": 15}, {}][seed // 3 % 3]
    workload = {"input_len": 1500, "output_len": 300, "length_spread": 0.8, "requests": 80, "seed": seed, **load}
    serve = {
        "engine": str(random.choice(["sglang", "vllm", "trtllm"])),
        "tp": 1,
        "dp": dp,
        "draft_tokens": int(random.choice([0, 2])),
        "prefill_gpus": 1 if two_pools else 0,
    }
    crowded = {"memory_gib": 36 if two_pools else 34 / dp + 3, "gpus_per_node": 1, "nics_per_node": 1, "constants": {}}
    return scenario(workload, 2 * dp + two_pools, topology=crowded, **serve)


@pytest.mark.parametrize("seed", range(18))
def test_skipping_decode_steps_changes_no_answer(seed):
    skipping, stepping = run(random_scenario(seed)), run(random_scenario(seed), most_skipped=1)
    assert np.isfinite(skipping.done_s).all()
    assert skipping.first_token_s == pytest.approx(stepping.first_token_s, rel=1e-7)
    assert skipping.done_s == pytest.approx(stepping.done_s, rel=1e-7)


@pytest.mark.parametrize(("engine", "preempts"), [("vllm", True), ("sglang", True), ("trtllm", False)])
def test_a_full_cache_caps_the_batch_and_only_some_engines_preempt(engine, preempts):
    workload = {"input_len": 500, "output_len": 4000, "length_spread": 0.2, "concurrency": 200, "requests": 400}
    loaded = scenario(workload, engine=engine, memory_share=0.35)
    result, roomy = moesim.simulate(loaded), moesim.simulate(loaded.override({"serve.memory_share": 0.95}))
    assert (result.pools[0].preemptions > 0) == preempts
    assert result.steps().kv_share.max() <= 1
    assert result.ttft_ms > 5 * roomy.ttft_ms
    assert "KV cache" in result.limit


@pytest.mark.parametrize(("output_len", "preempts"), [(400, False), (6000, True)])
def test_sglangs_decode_pool_keeps_room_to_grow_and_never_prefills(output_len, preempts):
    workload = {"input_len": 2000, "output_len": output_len, "concurrency": 200, "requests": 400}
    pool = moesim.simulate(scenario(workload, phase="decode", memory_share=0.35)).pools[0]
    assert pool.queued_for["cache"] and bool(pool.preemptions) == preempts and not pool.prefill_step


def test_no_interval_promises_more_than_arrives():
    result = moesim.simulate(scenario({"input_len": 256, "output_len": 100, "rate_per_s": 5}))
    low, high = result.intervals["tokens_per_s_per_gpu"]
    assert low < high == pytest.approx(5 * 100)


def test_an_overloaded_server_is_reported_alike_whatever_the_runs_length():
    results = [moesim.simulate(one_at_a_time(rate_per_s=100, requests=requests)) for requests in (300, 3000, None)]
    service_ms = moesim.simulate(one_at_a_time(concurrency=1)).ttft_ms
    for result in results:
        assert result.overloaded
        assert (result.ttft_ms, result.ttft_p99_ms, result.e2e_ms) == (None, None, None)
        assert result.capacity_per_s == pytest.approx(1e3 / service_ms, rel=0.01)
        assert result.limit.startswith("Overloaded")


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_the_verdict_turns_at_the_capacity(engine):
    def at(rate_per_s):
        workload = {"input_len": 1000, "output_len": 200, "length_spread": 0.5, "rate_per_s": rate_per_s}
        return moesim.simulate(scenario(workload, engine=engine, max_batch=64))

    capacity_per_s = at(1000).capacity_per_s
    assert at(1.05 * capacity_per_s).overloaded
    below = at(0.85 * capacity_per_s)
    assert not below.overloaded
    assert below.ttft_ms < 0.5 * below.e2e_ms


def test_prefill_steals_decode_time_unless_it_has_its_own_pool():
    def tpot_over_step(input_len, gpus=1, **serve):
        workload = {"input_len": input_len, "output_len": 256, "length_spread": 0.2, "concurrency": 32}
        result = moesim.simulate(scenario(workload, gpus, **serve))
        return result.tpot_ms / result.pools[-1].decode_step.time_ms

    assert tpot_over_step(8192) > tpot_over_step(1024) > 1.05
    assert tpot_over_step(8192, 3, prefill_gpus=2) == pytest.approx(1, abs=0.06)


def test_with_two_pools_the_slower_sets_the_throughput():
    workload = {"input_len": 8192, "output_len": 16, "concurrency": 32}
    two = moesim.simulate(scenario(workload, 2, prefill_gpus=1))
    alone = moesim.simulate(scenario({"input_len": 8192}, phase="prefill"))
    assert two.requests_per_s == pytest.approx(alone.requests_per_s, rel=0.03)
    assert "prefill pool" in two.limit


def test_a_prefill_pool_that_is_busy_with_small_steps_is_not_the_limit():
    result = moesim.simulate(scenario({"input_len": 256, "output_len": 8, "rate_per_s": 60}, 2, prefill_gpus=1))
    assert result.pools[0].prefill_step.share_of_time > 0.9
    assert "prefill pool" not in result.limit


def test_a_transfer_takes_its_bytes_over_the_nic():
    def ttft_s(nic_gbps):
        topology = {"gpus_per_node": 1, "nics_per_node": 1, "nic_gbps": nic_gbps}
        workload = {"input_len": 8192, "output_len": 2, "concurrency": 1}
        return moesim.simulate(scenario(workload, 2, topology=topology, prefill_gpus=1)).ttft_ms / 1e3

    cache_bytes = 8192 * 48 * 2 * 4 * 128 * 2  # layers, keys and values, heads, width, BF16
    assert 0.8 < cache_bytes * 8 * (1 / 10e9 - 1 / 20e9) / (ttft_s(10) - ttft_s(20)) <= 1


def test_transfers_slow_the_all_to_all_that_shares_their_nics():
    def slowdown(input_len):
        topology = {"gpus_per_node": 1, "nics_per_node": 1, "nic_gbps": 25}
        workload = {"input_len": input_len, "output_len": 100, "length_spread": 0.5, "concurrency": 128}
        loaded = scenario(workload, 12, topology=topology, prefill_gpus=8, dp=4, dispatcher="alltoall")
        result = moesim.simulate(loaded)
        steps = result.steps().query("pool == 'decode'")
        costs, spans = result.service.costs(result.service.decode_pool), run(loaded, records=True).replicas
        alone_s = sum(span.steps * sum(costs.time(*span.shape)) for span in spans[costs.pool][0].spans)
        return (steps.end_s - steps.start_s).sum() / alone_s

    assert slowdown(8) == pytest.approx(1, abs=0.01)
    assert slowdown(2000) > 1.05


def test_drafts_divide_the_steps_by_their_acceptance():
    workload = {"input_len": 100, "output_len": 1001, "concurrency": 1, "requests": 1}
    result = moesim.simulate(scenario(workload, draft_tokens=3, accepted_tokens=2.4))
    assert result.pools[0].decode_step.steps == ceil(1000 / 2.4)


def test_prefix_hits_skip_their_prefill():
    def computed_tokens(share):
        workload = {"input_len": 1000, "output_len": 1, "requests": 10, "prefix_hit_share": share}
        return moesim.simulate(scenario(workload)).steps().tokens.sum()

    assert (computed_tokens(0), computed_tokens(0.75)) == (10_000, 2500)


@pytest.mark.parametrize("engine", ["vllm", "trtllm"])
def test_requests_that_decode_beside_a_prompt_still_pay_for_their_drafts(engine):
    workload = {"input_len": 64, "output_len": 256, "length_spread": 0.5, "concurrency": 128, "requests": 384}
    loaded = scenario(workload, 8, "deepseek-v3", engine=engine, tp=8, draft_tokens=3)
    service = Service(loaded)
    ((replica,),) = Server(service, records=True).run(service.requests, 128).replicas.values()
    full = [span for span in replica.spans if span.running >= 124]
    mixed, alone = (
        [replica.costs.time(*span.shape) for span in full if span.shape.decodes == decodes] for decodes in (False, True)
    )
    assert min(each.drafts_s for each in mixed) > 0.9 * max(each.drafts_s for each in alone)
    assert min(map(sum, mixed)) > min(map(sum, alone))


@pytest.mark.parametrize(
    ("workload", "serve"),
    [({"rate_per_s": 5000}, {}), ({"concurrency": 4, "requests": 8}, {"phase": "prefill"})],
    ids=["overloaded", "one pool alone"],
)
def test_only_a_benchmarks_closed_loop_starts_cold(workload, serve):
    usual, slow = (
        moesim.simulate(scenario({"input_len": 512, "output_len": 4} | workload, topology=each, **serve))
        for each in (None, {"constants": NO_FRONT_END | {"first_call_us": 1e5}})
    )
    assert slow.pools == usual.pools
