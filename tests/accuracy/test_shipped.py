"""Accuracy may not get worse."""

import json

import pytest

import moesim
from moesim.accuracy.refit import shipped_free
from moesim.accuracy.validate import score
from moesim.base.files import shipped
from moesim.hardware.constants import declared, fitted

CROSS_VALIDATED = json.loads((shipped("validation") / "cross-validation.json").read_text())
CEILINGS = json.loads((shipped("validation") / "ceilings.json").read_text())
# The fit would take these past their plausible range, so they stand in for something that the model lacks.
AT_A_BOUND = {"megatron-2026.elementwise_passes"}


@pytest.fixture(scope="module")
def validation():
    return moesim.validate()


def test_every_row_is_predicted_and_no_error_has_grown(validation):
    assert not validation.unpredicted
    found = {each.name: each.mean_error for each in validation.scores}
    assert found.keys() == CEILINGS.keys()
    assert not {name: error for name, error in found.items() if error > CEILINGS[name]}


def test_every_published_run_fits_and_pairs_are_in_order(validation):
    runs = validation.summary["runs"]
    assert not runs["predicted_not_to_fit"]
    assert runs["pairs_in_order"] >= 0.9 * runs["pairs"]


def test_the_stored_cross_validation_meets_the_targets_for_runs():
    scores = {each.name: each for each in score(CROSS_VALIDATED)}
    assert scores["runs (cluster) step_time_s"].mean_error <= 0.06
    assert scores["runs (cluster) step_time_s"].p90_error <= 0.13
    assert scores["runs (one-node) step_time_s"].mean_error <= 0.03
    assert scores["runs (one-node) peak_allocated_gib"].mean_error <= 0.01


def test_few_constants_are_fitted_to_runs():
    assert len(shipped_free("runs")) <= 30


def test_no_fitted_constant_was_stopped_by_its_range():
    at_a_bound = {
        key
        for key, value in fitted().items()
        for bound in declared()[key.rpartition(".")[2]].range
        if value == pytest.approx(bound, rel=0.005)
    }
    assert at_a_bound == AT_A_BOUND
