import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import moesim
from moesim.routing.capacity import count_routed, drop_overflow, spill_overflow
from moesim.routing.demand import Batch
from moesim.routing.policies.select import best
from moesim.routing.pool import sample_demand
from moesim.routing.spec import POLICIES, load_routing, routed_model
from moesim.routing.trace import Trace

MODEL = moesim.load_model({"base": "deepseek-v2-lite", "layers": 3, "experts": 16, "top_k": 4})
BATCH = Batch(4, 256, 256)


def test_drop_keeps_the_first_tokens_and_ignores_padding():
    ids = np.array([[0, 1], [1, 0], [0, 255], [2, 1]], np.uint8)
    assert drop_overflow(ids, 3, 2).tolist() == [[0, 1], [1, 0], [-1, -1], [2, -1]]


def test_spill_goes_to_the_next_choice_with_room():
    scores = np.array([[3, 1, 2], [3, 1, 2], [3, -np.inf, 2], [3, 1, 2]])
    assert spill_overflow(best(scores, 1), scores, 1).ravel().tolist() == [0, 2, -1, 1]


@given(st.integers(1, 60), st.integers(1, 4), st.integers(1, 40), st.integers(0, 99))
def test_spill_drops_only_when_every_other_expert_is_full(tokens, top_k, capacity, seed):
    scores = np.random.default_rng(seed).normal(np.arange(6), size=(tokens, 6))
    ids = best(scores, top_k)
    kept, first = spill_overflow(ids, scores, capacity), drop_overflow(ids, 6, capacity)
    load = count_routed(kept, 6)
    assert load.max() <= capacity
    assert (kept[first >= 0] == first[first >= 0]).all()
    for row in kept:
        assert len(set(row[row >= 0])) == (row >= 0).sum()
        assert (row >= 0).all() or set(np.flatnonzero(load < capacity)) <= set(row)


def counts_of(**fields):
    routing = load_routing(fields)
    demand = sample_demand(routing, routed_model(routing, MODEL), BATCH)
    if demand.ids is None:
        return demand.counts, demand.dropped_share
    samples = np.unique(demand.sample_of)
    return np.array([[count_routed(ids, 16) for ids in demand.ids(sample)] for sample in samples]), demand.dropped_share


def source_of(name):
    if name in POLICIES:
        return {"policy": name}
    trace = moesim.generate_trace(MODEL, "zipf", 2048, 256)
    return {"trace": trace if name == "token trace" else Trace("counts", trace.counts, trace.layer_ids)}


@pytest.mark.parametrize("name", [*sorted(set(POLICIES) - {"base", "expert-choice"}), "token trace", "count trace"])
def test_capacity_holds_and_the_share_dropped_is_what_went_missing(name):
    source = source_of(name)
    free, nothing = counts_of(**source)
    kept, dropped = counts_of(**source, capacity_factor=0.75)
    assert nothing == 0
    assert kept.max() == 0.75 * 256 * {"switch": 1, "gshard": 2}.get(name, 4) / 16
    assert dropped == pytest.approx(1 - kept.sum() / free.sum(), abs=0.005)
    if name not in ("hash", "balanced"):
        spilled, still_dropped = counts_of(**source, capacity_factor=1, overflow="spill")
        assert spilled.max() == pytest.approx(kept.max() / 0.75)
        assert still_dropped < counts_of(**source, capacity_factor=1)[1]
        assert still_dropped == pytest.approx(1 - spilled.sum() / free.sum(), abs=0.005)


def test_collapsed_drops_match_the_closed_form(small):
    result = moesim.simulate(small(routing={"policy": "collapsed", "hot_experts": 8, "capacity_factor": 2}))
    assert result.imbalance.dropped_share == pytest.approx(0.9 - 8 * 2 / 64, abs=1e-4)
