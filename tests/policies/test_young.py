"""The young router, and a capacity on real skew."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import moesim
from moesim.routing.demand import Batch
from moesim.routing.pool import sample_demand
from moesim.routing.spec import Routing, load_routing
from moesim.train.step import prepare


@pytest.mark.parametrize("name", ["mixtral-8x7b", "deepseek-v2-lite", "deepseek-v3"])
@pytest.mark.parametrize("lasting_skew", [None, 0.1, 10])
def test_every_token_is_routed_and_no_expert_twice(name, lasting_skew):
    model = moesim.load_model(name)
    counts = sample_demand(Routing(policy="young", lasting_skew=lasting_skew), model, Batch(8, 1024, 1024)).counts
    assert counts.sum(-1) == pytest.approx(1024 * model.top_k, rel=1e-4)
    assert 0 <= counts.min() < counts.max() <= 1024
    assert len(set(counts[:, 0].reshape(len(counts), 8, -1).sum(-1).argmax(1))) > 4  # hot ranks differ by layer


def test_more_sequences_even_out_a_trained_router_but_not_a_young_one(small):
    def excess(routing):
        results = (moesim.simulate(small(routing=routing, plan__micro_batch=size)) for size in (1, 8))
        return [result.imbalance.rank_imbalance - 1 for result in results]

    natural, young = excess("natural"), excess("young")
    assert natural[1] < natural[0] / 2 < young[0] == pytest.approx(young[1])


def test_a_hot_rank_stays_hot_over_the_micro_batches_in_flight(small):
    def extra_gib(pp):
        """Over balanced routing, on a first stage of two MoE layers."""
        shape = {"model__layers": 2 * pp, "model__dense_layers": 0, "gpus": 16 * pp, "plan__pp": pp}
        young, even = (
            prepare(small(routing=routing, plan__schedule="1f1b", model__vocab=1024, **shape))
            for routing in ("young", "balanced")
        )
        return young.memory[0].gib - even.memory[0].gib

    one, two, four = map(extra_gib, (1, 2, 4))
    assert four - two == pytest.approx(2 * (two - one), rel=0.1)
    assert two > 1.3 * one > 0


def test_a_generated_trace_has_the_same_skew_as_the_policy():
    model = moesim.load_model("deepseek-v2-lite").replace(layers=3)
    generated = moesim.generate_trace(model, "young", tokens=8192).counts.sum(0)
    expected = sample_demand(Routing(policy="young"), model, Batch(1, 8192, 4096)).counts[:, 0]
    assert np.sort(generated) == pytest.approx(np.sort(expected), rel=0.1, abs=60)


@pytest.mark.parametrize("source", ["natural", "young", "trace"])
def test_a_larger_capacity_takes_more_time_and_memory_and_drops_less(small, source):
    routing = {"policy": source}
    if source == "trace":
        routing = {"trace": moesim.generate_trace(small().model, "young", tokens=4096, seq_len=512)}
    results = [
        moesim.simulate(small(routing=routing | {"capacity_factor": factor}, plan__seq_len=256, plan__micro_batch=1))
        for factor in (1, 2, 4)
    ]
    figures = [(each.all_to_all_s, each.peak_memory_gib, -each.imbalance.dropped_share) for each in results]
    assert (np.diff(figures, axis=0) > 0).all()
    assert results[0].step_time_s < results[1].step_time_s < results[2].step_time_s


@pytest.mark.parametrize(
    ("word", "policy", "factor", "padded"),
    [
        ("capacity-3.0", "natural", 3, False),
        ("capacity-1.0-padded", "natural", 1, True),
        (" Young_Capacity_1.25", "young", 1.25, False),
        ("balanced-capacity-1", "balanced", 1, False),
        ("deepseek-v3-capacity-2-padded", "deepseek-v3", 2, True),
    ],
)
def test_the_capacity_shorthand_takes_a_policy(word, policy, factor, padded):
    routing = load_routing(word)
    assert (routing.policy, routing.capacity_factor, routing.pad_to_capacity) == (policy, factor, padded)


@pytest.mark.parametrize(("word", "message"), [("yuong-capacity-2", "young"), ("base-capacity-2", "does not apply")])
def test_a_wrong_policy_in_the_shorthand_is_an_error(word, message):
    with pytest.raises(moesim.InputError, match=message):
        load_routing(word)


def test_untrained_routers_are_about_as_skewed_as_young(monkeypatch, capsys):
    pytest.importorskip("torch")
    monkeypatch.setattr(sys, "argv", ["young_router.py", "--steps", "0"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/young_router.py"), run_name="__main__")
    skews = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()[1:]]
    assert 0.7 < np.median(skews) < 1.7
