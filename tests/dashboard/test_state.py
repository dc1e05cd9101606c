"""Links, legal values, and the figures that only the dashboard draws."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import moesim
from moesim.dashboard.link import from_link, to_link
from moesim.dashboard.portable import served_document
from moesim.dashboard.visit import Visit, choices_of
from moesim.hardware.topology import topology_presets
from moesim.model.load import model_presets
from moesim.results.exposed import exposed_spans
from moesim.results.loads import loads_of
from moesim.search.ep_scaling import all_to_all_by_ep
from moesim.train.plan.fields import SCHEDULES, Plan

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def visit(tmp_path):
    return Visit(tmp_path, served_document(moesim.load(EXAMPLES / "deepseek-v3.yaml"), tmp_path))


@given(st.text(st.characters(exclude_categories=["Cs"])), st.floats(1e-6, 1e18))
def test_a_link_carries_any_name_and_number(name, rate):
    topology = {"base": "h100", "name": name, "nic_gbps": rate, "constants": {"hopper.nic_efficiency": 0.7}}
    document = {"model": "dbrx", "topology": topology, "plan": {"global_batch": 8, "release": "2025", "recompute": []}}
    assert from_link(to_link(document | {"gpus": 8}), {"routing": "zipf"}) == document | {"gpus": 8}


FIELDS = [
    *("model", "model.base", "model.name", "model.layers", "model.upcycle", "model.base.base", "topology", "gpus"),
    *("topology.preset", "topology.slow", "topology.constants", "topology.constants.nic_efficiency", "gpus.x", "name"),
    *("plan", "plan.pp", "plan.layout", "plan.recompute", "routing", "routing.trace", "placement", "train_tokens"),
]
TEXTS = [
    "",
    "0",
    "-1",
    "3",
    "1e400",
    ".nan",
    "no",
    "[1]",
    "{a: 1}",
    "{1: [2]}",
    "2025-01-01",
    "[",
    '"\\0"',
    "x" * 300,
    "*",
]


@pytest.mark.parametrize("field", FIELDS)
def test_a_mangled_link_opens_or_is_refused_in_words(visit, field):
    for text in TEXTS:
        before = visit.scenario
        visit.follow({field: text})
        if visit.message and "not opened" in visit.message.text:
            assert visit.scenario is before
        else:
            assert from_link(to_link(visit.scenario.document), {}) == visit.scenario.document


def test_a_short_link_changes_the_start_and_ignores_foreign_parameters(visit):
    changes = {"plan.global_batch": "4096", "model.layers": "40", "gpus": "1024"}
    visit.follow(changes | {"utm_source": "chat"})
    assert visit.scenario == moesim.load(EXAMPLES / "deepseek-v3.yaml", changes | {"name": "deepseek-v3 (modified)"})


def test_a_refused_change_loses_nothing_and_undo_goes_back(visit):
    first = visit.scenario
    visit.choose("ep", 32)
    visit.change("model.top_k", {"model.top_k": "many"})
    assert visit.message.control == "model.top_k" and visit.scenario.plan.ep == 32
    visit.undo()
    assert visit.scenario == first


def test_the_download_of_a_derived_model_and_cluster_gives_the_same_numbers(tmp_path, small):
    scenario = small(model__split_experts=2, topology__slow={"part": "nic", "speed": 0.5}, routing="capacity-1.0")
    (tmp_path / "out.yaml").write_text(Visit(tmp_path, served_document(scenario, tmp_path)).scenario.to_yaml())
    assert moesim.simulate(moesim.load(tmp_path / "out.yaml", {"name": scenario.name})) == moesim.simulate(scenario)


def test_a_file_of_lengths_travels_as_its_histogram(tmp_path, small):
    (tmp_path / "lengths.txt").write_text("\n".join(map(str, range(1, 3000))))
    scenario = small(plan__document_lens=str(tmp_path / "lengths.txt"))
    visit = Visit(tmp_path / "visitor", served_document(scenario, tmp_path / "visitor"))
    (tmp_path / "lengths.txt").unlink()
    visit.follow(link := to_link(visit.scenario.document))
    assert not visit.message and "lengths.txt" not in str(link)
    assert visit.scenario.plan == scenario.plan and len(scenario.plan.document_lens) > 30


def test_offered_values_are_legal_and_keep_the_batch(visit):
    choices, plan = choices_of(visit.scenario), visit.plan
    offered = {name: choices.legal_values(plan, name) for name in Plan.model_fields}
    assert offered["ep"] == [1, 2, 4, 8, 16, 32, 64, 128] and "mxfp8" not in offered["precision"]
    assert offered["schedule"] == list(SCHEDULES) and offered["seq_len"] is None
    for name, values in offered.items():
        for value in values or ():
            legal = choices.with_value(plan, name, value)
            assert not choices.error(legal)
            assert legal.global_batch == plan.global_batch or name in ("schedule", "vp")
            assert getattr(legal, name) == value or value in getattr(legal, name)


@pytest.mark.parametrize(
    "change",
    [{"model": name} for name in model_presets()]
    + [{"topology": name} for name in topology_presets()]
    + [{"gpus": count} for count in (1, 64, 72, 1000, 16384)],
    ids=str,
)
def test_the_plan_gives_way_to_any_preset_or_size(visit, change):
    with visit.attempt("control"):
        visit.change_and_repair("control", change)
    assert not (visit.message and visit.message.is_error)
    assert not choices_of(visit.scenario).error(visit.scenario.plan)
    assert change.items() <= visit.scenario.document.items()


def test_exposed_is_communication_that_no_compute_covers():
    spans = [("compute", 0, 2), ("all-to-all", 1, 3), ("compute", 4, 1), ("compute", 6, 1), ("all-to-all", 6.5, 1)]
    exposed = exposed_spans(pd.DataFrame(spans, columns=["stream", "start_s", "duration_s"]))
    assert exposed.to_numpy().tolist() == [[2, 2], [7, 0.5]]


def test_loads_are_those_of_the_trace():
    scenario = moesim.load(EXAMPLES / "granite-trace.yaml", {"placement": "round-robin"})
    loads = loads_of(moesim.simulate(scenario).step.job)
    np.testing.assert_allclose(loads.by_expert, moesim.trace_info(scenario.routing.trace).expert_load, atol=0.05)
    np.testing.assert_allclose(loads.by_rank, loads.by_expert.reshape(24, 2, 16).mean(1))


def test_the_ep_curve_agrees_with_layer(small):
    times = all_to_all_by_ep(moesim.simulate(small()).step.job, 16).set_index(["dispatcher", "ep"])["all_to_all_s"]
    layer = moesim.layer(small(plan__ep=4, plan__dispatcher="deepep"))
    assert len(times) == 5 * 4 and times["deepep", 4] == pytest.approx(layer.dispatch_s + layer.combine_s)
