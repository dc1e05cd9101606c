"""Accuracy may not get worse."""

import json

import pytest

import moesim
from moesim.accuracy.refit import shipped_free
from moesim.accuracy.validate import score
from moesim.base.files import shipped
from moesim.hardware.constants import check_constant, fitted, priors

LEFT_OUT = json.loads((shipped("validation") / "cross-validation.json").read_text())
CEILINGS = json.loads((shipped("validation") / "ceilings.json").read_text())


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
    scores = {each.name: each for each in score(LEFT_OUT)}
    assert scores["runs (cluster) step_time_s"].mean_error <= 0.06
    assert scores["runs (cluster) step_time_s"].p90_error <= 0.13
    assert scores["runs (one-node) step_time_s"].mean_error <= 0.03
    assert scores["runs (one-node) peak_allocated_gib"].mean_error <= 0.01


def test_few_constants_are_fitted_to_runs_and_all_are_plausible():
    assert len(shipped_free("runs")) <= 30
    for key, value in (priors() | fitted()).items():
        assert check_constant(key, value) == (key, value)
