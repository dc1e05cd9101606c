"""The closed form and the simulation, against each other and against the textbooks."""

from dataclasses import replace
from math import exp, expm1, factorial, sqrt

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moesim.results.ranges import PricedLeg, ranges_of
from moesim.train.budget.checkpoint import Checkpoint
from moesim.train.budget.fields import Budget
from moesim.train.budget.leg import DAY_S, Leg, leg_of
from moesim.train.budget.simulation import simulate_runs

HOUR_S = 3600


def blocking(seconds):
    return Checkpoint(1e12, copy_s=0, save_s=seconds, load_s=0, async_save=False)


def assert_mean(samples, expected):
    assert abs(samples.mean() - expected) <= 4 * samples.std() / sqrt(len(samples)) + 1e-9 * expected


@pytest.mark.parametrize(("between_s", "save_s", "restart_s"), [(24 * HOUR_S, 300, 600), (HOUR_S, 300, 900)])
def test_the_simulated_mean_is_dalys(between_s, save_s, restart_s):
    interval_s = sqrt(2 * save_s * between_s)  # Young's
    leg = Leg(200 * interval_s, interval_s, blocking(save_s), 1 / between_s, restart_s)
    daly_s = between_s * exp(restart_s / between_s) * expm1((interval_s + save_s) / between_s) * 200
    assert leg.calendar_s == pytest.approx(daly_s, rel=1e-12)
    runs = simulate_runs([leg], 300, seed=1)
    assert_mean(runs.calendar_s[:, 0], daly_s)
    assert_mean(runs.failures[:, 0], daly_s / between_s)


@given(
    checkpoints=st.floats(0.1, 12),
    interval_s=st.floats(10, 500),
    save_s=st.floats(0, 500),
    async_save=st.booleans(),
    launch_s=st.sampled_from([0, 300]),
    spare_nodes=st.sampled_from([None, 0]),
)
def test_the_closed_form_is_exact_for_short_runs(checkpoints, interval_s, save_s, async_save, launch_s, spare_nodes):
    checkpoint = Checkpoint(1e12, 20, save_s, 0, async_save)
    leg = Leg(checkpoints * interval_s, interval_s, checkpoint, 1 / 1000, 200, spare_nodes, 700, launch_s)
    assert_mean(simulate_runs([leg], 1000, seed=2).calendar_s[:, 0], leg.calendar_s)


@pytest.mark.parametrize(("save_s", "total_s"), [(30, 250 + 3 * 5 + 30), (120, 100 + 3 * (5 + 120))])
def test_saves_overlap_with_training_but_not_with_each_other(save_s, total_s):
    leg = Leg(250, 100, Checkpoint(1e12, 5, save_s, 0), 0, 600)
    assert leg.calendar_s == simulate_runs([leg], 1, 0).calendar_s[0, 0] == total_s


@pytest.mark.parametrize("spares", [0, 2, 5])
def test_waits_for_repairs_follow_erlangs_formula(spares):
    free = Leg(100 * DAY_S, 600, blocking(10), 4 / DAY_S, 600, repair_s=DAY_S)
    leg, states = replace(free, spare_nodes=spares), [4**n / factorial(n) for n in range(spares + 2)]
    assert 1 - free.calendar_s / leg.calendar_s == pytest.approx(states[-1] / sum(states))
    assert simulate_runs([leg], 60, seed=3).calendar_s.mean() == pytest.approx(leg.calendar_s, rel=0.02)


def test_a_short_run_does_not_wait_for_repairs_while_it_has_spares():
    leg = Leg(DAY_S, 600, blocking(10), 8 / DAY_S, 600, spare_nodes=25, repair_s=7 * DAY_S)
    assert simulate_runs([leg], 300, seed=3).calendar_s.mean() == pytest.approx(leg.calendar_s, rel=0.01)


@pytest.mark.parametrize("checkpoint", [blocking(5), blocking(600), Checkpoint(1e12, 0.6, 400, 100)])
@pytest.mark.parametrize("nodes", [16, 4096])
def test_no_interval_beats_the_default(checkpoint, nodes):
    best = leg_of(Budget(), nodes, checkpoint, 100 * DAY_S, 7)
    others = (replace(best, interval_s=7 * steps) for steps in np.geomspace(1, 1e6, 300).round())
    assert best.interval_s % 7 == 0
    assert best.calendar_s <= 1.0002 * min(leg.calendar_s for leg in others)


def test_the_range_holds_nine_runs_in_ten():
    leg = Leg(10 * DAY_S, 4 * HOUR_S, blocking(60), 1 / DAY_S, 2 * HOUR_S)
    ranges = ranges_of([PricedLeg(leg, 1, (0.9, 1.2))], seed=0)
    score = np.random.default_rng(4).normal(size=2000) / 1.645
    steps = np.where(score < 0, 0.9, 1.2) ** abs(score)
    legs = [replace(leg, work_s=leg.work_s * scale) for scale in steps]
    for interval, each in (
        (ranges.calendar_days_interval, legs),
        (ranges.calendar_days_interval_at_step_time, [leg] * 2000),
    ):
        days = simulate_runs(each, 1, seed=5).calendar_s / DAY_S
        assert ((interval[0] < days) & (days < interval[1])).mean() == pytest.approx(0.9, abs=0.04)
