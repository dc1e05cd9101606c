from math import comb

import numpy as np
import pytest

import moesim
from moesim.routing.demand import Batch, Demand, balanced_demand
from moesim.routing.placement import resolve_placement
from moesim.routing.traffic import route

TOKENS, HIDDEN_BYTES = 2048, 4096


def test_nccl_sends_a_copy_for_each_pick(small):
    result = moesim.layer(small(routing="balanced"))
    np.testing.assert_allclose(result.traffic_bytes, TOKENS * 6 / 16 * HIDDEN_BYTES)
    assert result.nic_bytes == pytest.approx(16 * TOKENS * 6 / 2 * HIDDEN_BYTES)


def test_deepep_sends_one_copy_to_each_other_node(small):
    reaches_other_node = 1 - comb(32, 6) / comb(64, 6)
    result = moesim.layer(small(routing="balanced", plan__dispatcher="deepep"))
    assert result.nic_bytes == pytest.approx(16 * TOKENS * reaches_other_node * HIDDEN_BYTES, rel=1e-4)


def test_allgather_sends_everything_everywhere(small):
    ranks = moesim.layer(small(plan__dispatcher="allgather")).table()
    np.testing.assert_allclose(ranks["received_bytes"], 15 * TOKENS * HIDDEN_BYTES)


@pytest.mark.parametrize("dispatcher", ["alltoall", "allgather", "deepep", "deepep-low-latency", "hybridep"])
def test_bytes_sent_equal_bytes_received(small, dispatcher):
    result = moesim.layer(small(plan__dispatcher=dispatcher))
    ranks = result.table()
    assert ranks["sent_bytes"].sum() == pytest.approx(ranks["received_bytes"].sum())
    assert ranks["rows"].sum() == pytest.approx(16 * TOKENS * 6, rel=1e-5)
    into_leaves = sum(link["bytes"] for link in result.links if link["to"].startswith("leaf"))
    assert into_leaves == pytest.approx(sum(link["bytes"] for link in result.links if link["from"].startswith("leaf")))
    assert max(link["use"] for link in result.links) <= 1


@pytest.mark.parametrize("skew", [0, 0.7])
@pytest.mark.parametrize("name", ["deepseek-v3", "qwen3-30b-a3b", "mixtral-8x7b"])
def test_copies_expected_from_counts_match_those_of_real_tokens(name, skew):
    from moesim.routing.policies.select import top_k_experts

    model, random = moesim.load_model(name), np.random.default_rng(0)
    logits = random.standard_normal((8 * 1024, model.experts)) + skew / 2 * random.standard_normal(model.experts)
    ids = top_k_experts(logits, model.top_k, groups=model.groups, top_groups=model.top_groups).reshape(8, 1024, -1)
    counts = np.array([[np.bincount(each.ravel(), minlength=model.experts) for each in ids]], np.float32)
    sample_of, placement = np.zeros((1, 1), int), resolve_placement("contiguous", model, 8)
    exact, expected = (
        route(demand, placement, model, np.arange(8) // 4, 1024).copies
        for demand in (Demand(sample_of, ids=lambda draw: ids), Demand(sample_of, counts))
    )
    for real, modelled in zip(exact, expected, strict=True):
        assert modelled.sum() == pytest.approx(real.sum(), rel=0.03)


def test_a_node_limit_is_honoured():
    model = moesim.load_model("deepseek-v3")
    demand = balanced_demand(model, Batch(64, 4096, 4096))
    copies = route(demand, resolve_placement("contiguous", model, 64), model, np.arange(64) // 8, 4096).copies
    assert copies.domains.sum(-1).max() <= 4 * 4096 + 1


def test_natural_skew_falls_as_a_group_holds_more_sequences(small):
    few, many = (moesim.layer(small(plan__micro_batch=size)).rank_imbalance for size in (1, 8))
    assert few > many > 1
