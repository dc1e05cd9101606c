"""Each policy by what defines it, through `generate_trace`."""

import numpy as np
import pytest

import moesim
from moesim.routing.capacity import count_routed
from moesim.routing.demand import Batch, natural_demand
from moesim.routing.policies.logits import Logits
from moesim.routing.policies.router import Router
from moesim.routing.policies.select import softmax
from moesim.routing.spec import POLICIES, Routing

MODEL = moesim.load_model({"base": "deepseek-v3", "layers": 4, "experts": 64})


def trace_of(policy, tokens=8192, seq_len=1024, model=MODEL, **fields):
    return moesim.generate_trace(model, {"policy": policy, **fields}, tokens, seq_len)


def spread(counts):
    return float(np.sqrt((counts.var(-1) / counts.mean(-1) ** 2).mean()))


def groups_reached(trace, groups=8):
    return (np.diff(np.sort(trace.ids // (64 // groups)), prepend=-1) > 0).sum(-1)


@pytest.mark.parametrize("policy", POLICIES)
def test_traces_are_well_formed_and_seeded(policy):
    model = MODEL.replace(layers=5, experts=16, top_k=4)
    trace, again, other = (trace_of(policy, 300, 128, model, seed=seed) for seed in (0, 0, 1))
    ordered = np.sort(trace.ids)
    assert trace.ids.shape[:2] == (300, 2) and trace.seq_lens.tolist() == [128, 128, 44]
    assert ((np.diff(ordered) > 0) | (ordered[..., :-1] < 0)).all()
    assert (trace.counts[:, 1].sum(0) == count_routed(trace.ids[:, 1], 16)).all()
    assert np.array_equal(trace.ids, again.ids) and not np.array_equal(trace.ids, other.ids)


@pytest.mark.parametrize("policy", ["natural", "softmax"])
@pytest.mark.parametrize("skew", [1, 2])
def test_sequences_are_as_skewed_as_in_natural_demand_and_even_together(policy, skew):
    trace = trace_of(policy, 65536, skew=skew, **({"lasting_skew": 0} if policy == "softmax" else {}))
    wanted = natural_demand(MODEL, Routing(skew=skew), Batch(8, 1024, 1024), by_layer=False).counts
    assert spread(trace.counts) == pytest.approx(spread(wanted), rel=0.1)
    assert spread(trace.counts.sum(0)) < spread(wanted) / 5


@pytest.mark.parametrize("policy", ["natural", "balanced", "zipf", "collapsed", "deepseek-v2", "deepseek-v3"])
def test_the_group_limit_holds(policy):
    assert groups_reached(trace_of(policy, 2048)).max() == 4


def test_the_group_limit_can_be_set_and_plain_top_k_says_that_it_lifts_it():
    assert groups_reached(trace_of("deepseek-v2", 2048, groups=4, top_groups=2), 4).max() == 2
    assert groups_reached(trace_of("deepseek-v2", 2048, model=MODEL.replace(groups=1, top_groups=1))).max() == 3
    plain = trace_of("sigmoid", 2048)
    assert groups_reached(plain).max() > 4 and "lifts the model's limit" in plain.notes[1]


@pytest.mark.parametrize("policy", ["balanced", "base", "expert-choice"])
def test_every_sequence_is_exactly_even(policy):
    assert (trace_of(policy, 2048).counts == 1024 * 8 / 64).all()


def test_sinkhorn_nearly_evens_every_sequence():
    assert spread(trace_of("sinkhorn").counts) < 0.1 * spread(trace_of("softmax").counts)


def test_the_bias_evens_the_global_batch_but_not_each_sequence():
    biased, plain = (trace_of(policy, 65536, 64, lasting_skew=1) for policy in ("deepseek-v3", "sigmoid"))
    assert spread(biased.counts.sum(0)) < 0.04 < 0.4 < spread(plain.counts.sum(0))
    assert spread(biased.counts) > 0.4


def test_noise_flattens_the_load_and_none_is_plain_top_k():
    quiet, usual, loud = (spread(trace_of("noisy", 32768, noise=noise).counts) for noise in (0, 1, 4))
    assert quiet > 1.2 * usual > 2 * loud
    assert (trace_of("noisy", 1024, noise=0).ids == trace_of("softmax", 1024).ids).all()


@pytest.mark.parametrize("temperature", [0.5, 2])
def test_sampled_experts_follow_the_routers_distribution(monkeypatch, temperature):
    logits = np.linspace(-1, 1, 8, dtype=np.float32)
    monkeypatch.setattr(Logits, "of_tokens", lambda self, random, means: np.tile(logits, (len(means), 1)))
    router = Router(Routing(policy="sampled", temperature=temperature), moesim.load_model("mixtral-8x7b"))
    first = next(router.route(router.random(), 50000, 50000)).ids[:, 0]
    assert count_routed(first, 8) / 50000 == pytest.approx(softmax(logits / temperature), abs=0.006)


def test_random_loads_are_binomial():
    assert spread(trace_of("random", 32768).counts) == pytest.approx(np.sqrt((1 - 1 / 8) / 128), rel=0.05)


def test_hash_gives_a_token_id_the_same_experts_every_time():
    ids = trace_of("hash", model=MODEL.replace(vocab=50, layers=5)).ids
    assert len(np.unique(ids[:, 0], axis=0)) == len(np.unique(ids, axis=0)) == 50


@pytest.mark.parametrize("model", [MODEL, MODEL.replace(groups=1, top_groups=1, top_k=1)])
def test_zipf_loads_fall_as_a_power_of_rank(model):
    loads = np.sort(trace_of("zipf", 32768, model=model, exponent=0.6).counts.sum(0)[0])[::-1]
    assert np.polyfit(np.log(np.arange(1, 65)), np.log(loads), 1)[0] == pytest.approx(-0.6, abs=0.03)


def test_collapsed_experts_take_their_share():
    loads = np.sort(trace_of("collapsed", hot_experts=12, hot_share=0.8).counts.sum(0)[0])
    assert loads[-12:].sum() / loads.sum() == pytest.approx(0.8, abs=0.02)


@pytest.mark.parametrize(("policy", "top_k"), [("switch", 1), ("gshard", 2)])
def test_a_fixed_number_of_experts_replaces_the_models_and_says_so(policy, top_k):
    trace = trace_of(policy, 1024)
    assert trace.ids.shape[2] == trace.top_k == top_k
    assert (trace.ids[..., 0] >= 0).all() and (trace.ids < 0).any() == (policy == "gshard")
    assert any(f"top_k {top_k}, not 8" in note for note in trace.notes)
