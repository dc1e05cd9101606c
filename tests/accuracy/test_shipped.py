"""Accuracy may not get worse."""

import json

import pytest

import moesim
from moesim.accuracy.refit import shipped_free
from moesim.accuracy.validate import score
from moesim.base.documents import read_document
from moesim.base.files import shipped
from moesim.hardware.constants import declared, fitted

CROSS_VALIDATED = json.loads((shipped("validation") / "cross-validation.json").read_text())
CEILINGS = json.loads((shipped("validation") / "ceilings.json").read_text())


@pytest.fixture(scope="module")
def validation():
    return moesim.validate()


def test_every_row_is_predicted_and_no_error_has_grown(validation):
    assert not validation.unpredicted
    found = {each.name: each.mean_error for each in validation.scores}
    assert found.keys() == CEILINGS.keys()
    assert not {name: error for name, error in found.items() if error > CEILINGS[name]}


def test_most_failures_are_caught_and_pairs_are_in_order(validation):
    runs = validation.summary["runs"]
    assert len(runs["missed_failures"]) <= 0.2 * runs["out_of_memory"]
    assert len(runs["false_alarms"]) <= 0.04 * runs["ran"]
    assert runs["inside_interval"] >= 0.85 * runs["timed"]
    assert runs["pairs_in_order"] >= 0.9 * runs["pairs"]


def test_the_stored_cross_validation_of_runs_is_no_worse():
    scores = {each.name: each for each in score(CROSS_VALIDATED)}
    assert scores["runs (field) step_time_s"].mean_error <= 0.175
    assert scores["runs (hybrid) step_time_s"].mean_error <= 0.26
    assert scores["runs (fine-tuning) step_time_s"].mean_error <= 0.225
    assert scores["runs (cluster) step_time_s"].mean_error <= 0.075
    assert scores["runs (cluster) step_time_s"].p90_error <= 0.175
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
    assert not at_a_bound


def test_every_constant_that_is_fitted_to_runs_has_three_documents_behind_it():
    documents = read_document(shipped("validation") / "constant-documents.yaml")
    assert documents.keys() == {each.key for each in shipped_free("runs")}
    assert min(map(len, documents.values())) >= 3
