"""The rank load at which `what_if` says that a plan stops fitting."""

from dataclasses import replace

import numpy as np
import pytest

import moesim
from moesim.routing.placement import Placement
from moesim.routing.trace import Trace
from moesim.search.skew_limit import skew_limit
from moesim.train.step import prepare

EXPERTS, EP, TOP_K, MOE_LAYERS = 64, 16, 6, 7


def hot_rank(load):
    """A trace in which the last rank gets `load` times the mean."""
    by_rank = np.append(np.full(EP - 1, (EP - load) / (EP - 1)), load)
    return Trace("hot rank", np.tile(1e6 * by_rank.repeat(EXPERTS // EP), (1, MOE_LAYERS, 1)), top_k=TOP_K)


def tight(scenario):
    """With the least memory that takes a rank load of 3."""
    low, high = 1.0, 80.0
    while high - low > 0.01:
        middle = (low + high) / 2
        fits = prepare(scenario.override({"routing.trace": hot_rank(3), "topology.memory_gib": middle})).fits
        low, high = (low, middle) if fits else (middle, high)
    return scenario.override({"topology.memory_gib": high})


@pytest.mark.parametrize("changes", [{}, {"plan__pp": 2, "gpus": 32}, {"routing__capacity_factor": 6}])
def test_a_simulation_fits_at_the_limit_and_not_above_it(small, changes):
    scenario = tight(small(**changes))
    limit = skew_limit(prepare(scenario).job)
    at, above = (
        moesim.simulate(scenario.override({"routing.trace": hot_rank(limit.rank_imbalance + more)}))
        for more in (0, 0.02)
    )
    assert (limit.verdict, at.fits, above.fits) == ("limited", True, False)
    assert limit.rank_imbalance == pytest.approx(3, abs=0.05)
    assert at.imbalance.rank_imbalance == pytest.approx(limit.rank_imbalance, abs=0.005)
    assert at.peak_memory_gib == pytest.approx(limit.peak_memory_gib, rel=1e-3)


@pytest.mark.parametrize(
    ("memory_gib", "verdict", "load", "fits_young"),
    [(500, "always fits", 4 * EP / TOP_K, True), (6, "never fits", 1, False)],
)
def test_the_ends_of_the_range(small, memory_gib, verdict, load, fits_young):
    """A token chooses each of a rank's four experts at most once."""
    limit = skew_limit(prepare(small(topology__memory_gib=memory_gib)).job)
    young = moesim.simulate(small(topology__memory_gib=memory_gib, routing="young"))
    assert (limit.verdict, limit.fits_young, young.fits) == (verdict, fits_young, fits_young)
    assert limit.rank_imbalance == pytest.approx(load, abs=0.01)
    assert limit.young_peak_memory_gib == young.peak_memory_gib


def test_a_rank_load_takes_the_same_memory_under_any_placement(small):
    random = np.random.default_rng(0)
    shuffled = Placement(random.permuted(np.tile(np.arange(EXPERTS), (MOE_LAYERS, 1)), axis=1))
    scenario = tight(small())
    usual, moved = (skew_limit(prepare(each).job) for each in (scenario, replace(scenario, placement=shuffled)))
    assert (usual.verdict, moved.rank_imbalance) == ("limited", usual.rank_imbalance)


def test_the_command_gives_the_load_in_words_and_in_json(small, cli, tmp_path):
    (path := tmp_path / "run.yaml").write_text(tight(small()).to_yaml())
    limit, text = cli("what-if", path, "--json").json["skew_limit"], " ".join(cli("what-if", path).out.split())
    assert f"until one rank gets {limit['rank_imbalance']:.2f} times the mean load" in text
    assert f"With a young router it {'fits' if limit['fits_young'] else 'does not fit'}" in text
