from itertools import permutations, product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moesim.placement.evidence import Tokens
from moesim.placement.locality import anneal
from moesim.placement.moves import Origin, relieve, spend
from moesim.routing.balancer import balance, eplb_style, imbalance, relative

SEEDS = st.integers(0, 2**16)


def skewed(seed, layers=4, experts=32):
    random = np.random.default_rng(seed)
    return relative(random.lognormal(0, 1, (layers, experts)) * (random.random((layers, experts)) > 0.1))


def test_the_baseline_on_a_case_worked_on_paper():
    # Expert 0 is split into 6 + 6 and expert 1 into 4 + 4; heaviest first gives 6 + 4 + 3 and 6 + 4 + 1.
    loads = np.array([[12.0, 8, 3, 1]])
    slots = eplb_style(loads, 6, 2)
    assert slots.tolist() == [[0, 1, 2, 0, 1, 3]]
    assert imbalance(loads, slots, 2) == pytest.approx(13 / 12)


@given(SEEDS, st.sampled_from([(32, 1), (32, 8), (40, 8), (48, 16), (32, 32), (36, 12)]), st.booleans())
def test_balance_holds_every_expert_and_never_loses_to_the_baseline(seed, shape, by_node):
    loads, (slots, ranks) = skewed(seed), shape
    grouping = (8, 2) if by_node and ranks > 1 else ()
    found = balance(loads, slots, ranks, *grouping)
    assert found.shape == (4, slots) and all(set(row) == set(range(32)) for row in found)
    baseline = imbalance(loads, eplb_style(loads, slots, ranks, *grouping), ranks)
    assert (imbalance(loads, found, ranks) <= baseline + 1e-6).all()
    for one, other in found.reshape(4, 2, -1) // 4 if grouping else ():
        assert not set(one) & set(other)


def test_balance_is_close_to_the_exhaustive_optimum():
    loads, orders = skewed(0, 50, 8), np.array(list(permutations(range(8))))
    optimum = loads[:, orders[:, :4]].sum(-1)
    optimum = 2 * np.maximum(optimum, 1 - optimum).min(1)
    assert imbalance(loads, balance(loads, 8, 2), 2).mean() < optimum.mean() * 1.005


@pytest.mark.parametrize("ranks", [72, 144])
def test_ranks_need_only_divide_the_slots(ranks):
    loads = relative(np.random.default_rng(0).lognormal(0, 0.5, (3, 256)))
    assert imbalance(loads, balance(loads, 288, ranks), ranks).max() < 1.15


def test_annealing_finds_planted_communities():
    random = np.random.default_rng(0)
    communities = random.permutation(32).reshape(4, 8)
    ids = random.permuted(communities[random.integers(4, size=1024)], axis=1)[None, :, :3]
    loads = relative(np.bincount(ids.ravel())[None].astype(float))
    slots = anneal(np.arange(32)[None], Tokens(ids, loads[..., None]), np.arange(8) // 2, np.array([0.5]))
    assert set(map(frozenset, slots.reshape(4, 8))) == set(map(frozenset, communities))


@given(SEEDS)
def test_the_moves_that_a_swap_adds_are_counted_exactly(seed):
    origin = Origin(balance(skewed(seed, 1, 8), 12, 4), 8, 4)
    slots = balance(skewed(seed + 1, 1, 8), 12, 4)
    added = origin.added_by_swaps(slots, np.arange(12)[None])
    for one, other in product(range(12), repeat=2):
        swapped = slots.copy()
        swapped[0, [one, other]] = slots[0, [other, one]]
        assert added[0, one, other] == origin.moves(swapped)[0] - origin.moves(slots)[0]


def test_renumbering_ranks_and_nodes_costs_no_move():
    slots = balance(skewed(0), 32, 8)
    origin = Origin(slots, 32, 8)
    renumbered = slots.reshape(4, 8, 4)[:, [6, 4, 7, 5, 1, 0, 3, 2]].reshape(4, 32)
    assert origin.moves(renumbered).all()
    assert not origin.moves(origin.align(renumbered, np.arange(8) // 4)).any()


@given(SEEDS, st.sampled_from([32, 48]))
def test_relief_keeps_every_expert_and_evens_the_load(seed, slots):
    loads, origin = skewed(seed), Origin(np.tile(np.arange(32), (4, 1)), 32, 8)
    start = origin.widened(slots)
    assert not origin.moves(start).any()
    path = list(relieve(start, loads, origin, np.zeros(8, int)))
    for step, found in enumerate(path, 1):
        assert all(set(row) == set(range(32)) for row in found)
        assert origin.moves(found).max() <= 2 * step
    assert imbalance(loads, path[-1], 8).mean() < imbalance(loads, start, 8).mean()


def test_a_budget_goes_where_it_saves_most():
    costs, moves = np.array([[9.0, 9, 9], [8, 3, 7], [7.5, 2, 1]]), np.array([[0, 0, 0], [2, 2, 2], [4, 4, 4]])
    assert [spend(costs, moves, budget).tolist() for budget in (0, 2, 6, 99)] == [
        [0, 0, 0],
        [0, 1, 0],
        [0, 1, 2],
        [2, 2, 2],
    ]


@pytest.mark.parametrize("domains", [[0, 0, 1, 1], [0, 1, 1, 2], [0, 0, 0, 0]])
def test_annealing_keeps_every_slot_on_any_cut_into_domains(domains):
    random = np.random.default_rng(0)
    ids, loads = random.integers(-1, 8, (2, 128, 2)), skewed(0, 2, 8)
    start = balance(loads, 12, 4)
    slots = anneal(start, Tokens(ids, loads[..., None]), np.array(domains), np.full(2, 0.01), effort=0.3)
    assert (np.sort(slots) == np.sort(start)).all()
    assert (imbalance(loads, slots, 4) < 1.05 * imbalance(loads, start, 4)).all()
