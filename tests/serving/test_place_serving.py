import shlex
from dataclasses import replace

import numpy as np
import pytest
import yaml

import moesim
from moesim.base.errors import InputError
from moesim.placement.serving.candidates import by_weights_read
from moesim.routing.balancer import balance, relative, slot_loads
from moesim.routing.trace import Trace

LAYERS, EXPERTS, TOP_K = 3, 64, 6
FIGURES = ("tokens_per_s_per_gpu", "tpot_ms", "ttft_ms", "e2e_ms")
DOCUMENT = {
    "model": {"base": "deepseek-v2-lite", "layers": LAYERS + 1},
    "topology": {"base": "h100", "nic_gbps": 100},
    "gpus": 16,
    "serve": {"dp": 16, "ep": 16, "dispatcher": "deepep-low-latency"},
    "workload": {"input_len": 16, "output_len": 256, "concurrency": 512, "requests": 512},
}
TWO_POOLS = {"gpus": 24, "serve.prefill_gpus": 8, "serve.prefill_dp": 8, "serve.prefill_ep": 8}
LONG_PROMPTS = {"workload.input_len": 8192, "workload.output_len": 4, "workload.requests": 128}


def loads(seed=0, steps=1, spread=0.8):
    logits = np.random.default_rng(seed).normal(0, spread, (1, LAYERS, EXPERTS))
    return Trace("loads", np.round(1e5 * np.exp(logits)).repeat(steps, 0), (1, 2, 3), TOP_K)


def scenario(trace=None, changes=()):
    loaded = moesim.load(DOCUMENT, dict(changes))
    return replace(loaded, routing=loaded.routing.replace(trace=trace)) if trace else loaded


def figures(result):
    return [getattr(result, name) for name in FIGURES]


@pytest.mark.parametrize(
    ("changes", "options", "field", "format"),
    [
        ({}, ["--redundant", 16], "placement", "moesim"),
        ({"serve.redundant_experts": 16}, ["--redundant", 32], "placement", "trtllm"),
        (TWO_POOLS | {"placement": "eplb"}, ["--phase", "Decode", "--redundant", 16], "placement", "sglang"),
        (TWO_POOLS | LONG_PROMPTS, ["--phase", "prefill", "--redundant", 8], "prefill_placement", "moesim"),
    ],
)
def test_the_written_file_gives_the_promised_figures(cli, tmp_path, changes, options, field, format):
    moesim.write_trace(loads(steps=4), tmp_path / "trace.npz")
    run, file = tmp_path / "run.yaml", tmp_path / ("new one.json" if format == "sglang" else "new one.yaml")
    run.write_text(yaml.safe_dump(moesim.load(DOCUMENT, changes).document | {"routing": "trace.npz"}))
    placed = cli("place", run, "-o", file, "--format", format, "--json", *options)
    promise, settings = placed.json, shlex.split(placed.err.split("Simulate it with ")[1].splitlines()[0])
    assert (promise["field"], promise["recommended"], promise["unseen"]) == (field, "optimised", True)
    for name, given in (("before", []), ("after", settings)):
        simulated = cli("simulate", run, "--json", *given).json
        assert [simulated[each] for each in FIGURES] == [promise[name][each] for each in FIGURES]
    assert promise["after"]["step_time_ms"] < promise["before"]["step_time_ms"]


def test_it_beats_contiguous_and_matches_the_engines_balancer():
    calls, given = [], scenario(loads())
    result = moesim.place(given, progress=lambda *call: calls.append(call))
    before, eplb, ours, even = result.scores
    assert [each.placement for each in result.scores] == ["contiguous", "eplb", "optimised", "balanced routing"]
    assert ours.tokens_per_s_per_gpu > 1.02 * before.tokens_per_s_per_gpu
    assert ours.step_time_ms <= eplb.step_time_ms
    assert even.rank_imbalance == pytest.approx(1)
    assert figures(eplb) == figures(moesim.simulate(replace(given, placement="eplb")))
    assert figures(result.after) == figures(moesim.simulate(result.scenario))
    assert calls[-1][0] == calls[-1][1]
    assert len(result.table()) == 4


def test_the_pause_is_won_back_when_the_tokens_lost_in_it_are():
    result = moesim.place(scenario(loads()))
    old, new = result.before.tokens_per_s_per_gpu, result.after.tokens_per_s_per_gpu
    pauses_s = (result.pause.wire_s, result.pause.estimate_s, result.pause.high_s)
    soonest_s, latest_s = result.break_even_range_s
    for pause_s, serving_s in zip(pauses_s, (soonest_s, result.break_even_s, latest_s), strict=True):
        assert new * serving_s == pytest.approx(old * (pause_s + serving_s))
    assert pauses_s[0] < pauses_s[1] < pauses_s[2] == 42


def test_under_poisson_arrivals_the_gain_is_in_latency():
    result = moesim.place(
        scenario(
            loads(),
            {"workload.concurrency": None, "workload.rate_per_s": 500, "serve.max_batch": 32, "serve.phase": "decode"},
        )
    )
    assert result.speedup == pytest.approx(result.before.tpot_ms / result.after.tpot_ms)
    assert result.speedup > 1


@pytest.mark.parametrize("pools", [{}, TWO_POOLS])
def test_the_default_phase_takes_more_time(pools):
    assert moesim.place(scenario(loads(), pools)).phase == "decode"
    assert moesim.place(scenario(loads(), pools | LONG_PROMPTS | {"serve.max_step_tokens": 8192})).phase == "prefill"


def test_the_other_pool_keeps_its_balancer():
    result = moesim.place(scenario(loads(), TWO_POOLS | {"placement": "eplb"}), phase="decode", redundant=16)
    assert result.settings == {"prefill_placement": "eplb"}
    assert result.scenario.prefill_placement == "eplb"


@pytest.mark.parametrize(
    ("changes", "why"),
    [({"routing": "balanced"}, "stays busier"), ({"serve": {"tp": 8, "ep": 1}}, "every GPU holds every expert")],
)
def test_nothing_to_gain_is_said(changes, why):
    result = moesim.place(scenario(None, changes))
    assert "nothing to gain" in result.verdict
    assert why in result.verdict
    assert (result.recommended, result.moves, result.pause, result.break_even_s) == ("contiguous", 0, None, None)
    assert figures(moesim.simulate(result.scenario)) == figures(result.before)


def test_a_placement_that_loses_on_other_routing_is_not_recommended():
    running = moesim.place(scenario(loads(1))).placement
    result = moesim.place(replace(scenario(loads()), placement=running), test=loads(1))
    assert result.gain < 0
    assert result.verdict.startswith("Keep the current placement")
    assert np.array_equal(result.placement.slots, running.slots)


def test_the_engines_balancer_has_not_seen_the_test_either():
    result = moesim.place(scenario(loads(), {"placement": "eplb"}), test=loads(1))
    assert result.score("eplb").rank_imbalance > 1.3 > result.before.rank_imbalance


def test_redundant_experts_that_crowd_out_the_kv_cache_are_left_out():
    roomy = moesim.place(scenario(loads(spread=1.5), {"serve.memory_share": 0.9}), redundant=16)
    lost_gib = roomy.before.kv_cache_gib - roomy.after.kv_cache_gib
    assert lost_gib * 2**30 == pytest.approx(LAYERS * 3 * 2048 * 1408, rel=0.01)
    used_gib = 0.9 * roomy.scenario.topology.memory_gib - roomy.before.kv_cache_gib
    tight = {"serve.memory_share": 0.5, "topology.memory_gib": 2 * (used_gib + lost_gib + 0.005)}
    result = moesim.place(scenario(loads(spread=1.5), tight), redundant=16)
    assert (result.redundant, result.recommended) == (0, "optimised")
    assert any("left out" in note for note in result.notes)


def test_a_balancer_that_serves_faster_is_pointed_out():
    result = moesim.place(scenario(loads()), max_moved=0)
    assert result.recommended == "contiguous"
    assert any("balancer makes the service" in note for note in result.notes)


def test_a_budget_of_moves_shortens_the_pause():
    free, budgeted = (moesim.place(scenario(loads()), max_moved=share) for share in (None, 0.2))
    assert 0 < budgeted.moved_share <= 0.2 < free.moved_share
    assert budgeted.pause.wire_s < free.pause.wire_s
    assert budgeted.gain > 0


def test_tokens_that_choose_together_are_placed_together_for_prefill():
    random = np.random.default_rng(0)
    favoured = random.permuted(np.tile(np.arange(EXPERTS) % 2, (LAYERS, 1)), axis=1)
    logits = 6 * (favoured == random.integers(2, size=(2000, 1, 1))) + random.gumbel(size=(2000, LAYERS, EXPERTS))
    ids = np.argsort(-logits)[..., :TOP_K].astype(np.uint8)
    counts = np.array([[np.bincount(ids[:, layer].ravel(), minlength=EXPERTS) for layer in range(LAYERS)]], float)
    changes = LONG_PROMPTS | {"serve.max_step_tokens": 8192}
    result = moesim.place(scenario(Trace("topics", counts, (1, 2, 3), TOP_K, ids), changes))
    assert result.score().step_time_ms < 0.95 * result.score("eplb").step_time_ms


def test_a_small_batch_evens_out_the_weights_that_are_read():
    shares, rows = relative(loads().counts[0]), 100

    def most_read(slots):
        return (1 - (1 - slot_loads(shares, slots)) ** rows).reshape(LAYERS, 8, -1).sum(-1).max(1).sum()

    candidates = list(by_weights_read(shares, EXPERTS + 16, 8, rows))
    assert min(map(most_read, candidates)) < 0.95 * most_read(balance(shares, EXPERTS + 16, 8))
    assert all(set(row) == set(range(EXPERTS)) for slots in candidates for row in slots)
    assert not list(by_weights_read(shares, EXPERTS, 8, 1e6))


def test_the_report_says_what_is_made_up_and_uncalibrated(cli, tmp_path):
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(DOCUMENT))
    report = " ".join(cli("place", tmp_path / "run.yaml").out.split())
    for words in ("balanced routing", "uncalibrated", "42 s", "won back", "Do not deploy", "A decode step gets"):
        assert words in report


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"phase": "both"}, "decode"),
        ({"serve.phase": "decode"}, {"phase": "prefill"}, "runs no prefill step"),
        ({"workload.output_len": 1}, {"phase": "decode"}, "runs no decode step"),
        ({}, {"redundant": 3}, "Set redundant to 0, 16"),
        ({"serve": {"tp": 8, "ep": 1}}, {"redundant": 8}, "ep = 1"),
        ({}, {"holdout": 0.2}, "need a trace"),
    ],
)
def test_bad_input(changes, options, message):
    with pytest.raises(InputError, match=message):
        moesim.place(scenario(None, changes), **options)


def test_training_has_no_phase(small):
    with pytest.raises(InputError, match="phase is for serving"):
        moesim.place(small(), phase="decode")


def test_the_guides_service_loses_by_skew_and_a_placement_wins_most_of_it_back():
    best = moesim.search_plans("examples/serve-chat.yaml", ttft_ms=2000, tpot_ms=20, top=1).best
    assert best.result.service.decode_pool.ep > 8 and best.result.requests_per_s == pytest.approx(40)
    placed = moesim.place(best.scenario, phase="decode")
    loss = placed.before.e2e_ms / placed.scores[-1].e2e_ms - 1
    assert placed.speedup - 1 > loss / 2 > 0.02 and placed.break_even_s
