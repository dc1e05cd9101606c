"""The list of routing policies and of the visitor's traces."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import streamlit as st

from moesim.base.errors import InputError
from moesim.dashboard.controls import bound, uploader
from moesim.dashboard.editor import AnyEditor
from moesim.dashboard.limits import check_size
from moesim.dashboard.portable import named_files
from moesim.dashboard.sidebar.pickers import free_label, own_entries
from moesim.dashboard.text import messages
from moesim.model.architecture import Model
from moesim.model.load import load_model
from moesim.routing.formats import SUFFIXES
from moesim.routing.policies.router import Router
from moesim.routing.pool import trace_of
from moesim.routing.spec import APPLIES_TO, POLICIES, Routing, load_routing, routed_model
from moesim.scenario.either import AnyScenario
from moesim.scenario.overrides import apply_changes
from moesim.scenario.serving import ServingScenario

_OF_THE_JOB = ("capacity_factor", "overflow", "pad_to_capacity", "seed")


def rerouted(routing: Routing, source: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of another policy or trace, with the capacity and the seed of `routing` where they apply to it."""
    chosen = source.get("policy", "a trace")
    kept = {
        name: value
        for name, value in routing.given().items()
        if name in _OF_THE_JOB and chosen in APPLIES_TO.get(name, [chosen])
    }
    if "capacity_factor" not in kept:
        kept.pop("pad_to_capacity", None)
    return kept | dict(source)


def sources(visit: AnyEditor) -> None:
    _picker(visit)
    messages(visit, "routing")
    about = f"A recording of real routing: {', '.join(SUFFIXES)}. Choose the files of all ranks together."
    uploader(visit, "trace", "Or upload a trace", about, partial(_use_trace, visit), several=True)
    st.checkbox("It is of another model", key="adapt", help=Routing.model_fields["adapt"].description)


def _use_trace(visit: AnyEditor, name: str) -> None:
    """A trace that cannot be replayed is an error here, so that the routing in use stays."""
    routing = rerouted(visit.scenario.routing, {"trace": name, "adapt": bool(st.session_state.get("adapt"))})
    document = apply_changes(visit.scenario.document, {"routing": routing})
    scenario = visit.read(document)
    try:
        trace_of(scenario.routing, scenario.model)
    except InputError as error:
        raise InputError(
            str(error).replace("set routing.adapt=true", "tick the box below and upload it again")
        ) from None
    visit.adopt(document)


def reset_for(visit: AnyEditor, model: Model) -> dict[str, Any]:
    """The changes that another model needs: a trace and a placement file were made for the last one."""
    usual = {"routing": rerouted(visit.scenario.routing, {"policy": "natural"}), "placement": "contiguous"}
    if not model.experts:
        return usual | {"routing": "natural"}
    return {field: usual[field] for field in named_files(visit.scenario) if field in usual}


def _picker(visit: AnyEditor) -> None:
    scenario, traces = visit.scenario, own_entries(visit, "routing")
    current: str = scenario.routing.policy
    if path := named_files(scenario).get("routing"):
        name = scenario.document["routing"]["trace"]
        current = free_label(f"trace {path.name}", lambda label: label not in traces or traces[label]["trace"] == name)
        traces[current] = {"trace": name, "adapt": scenario.routing.adapt}
    choices = traces | {policy: {"policy": policy} for policy in POLICIES}
    offered = [label for label, source in choices.items() if label == current or _takes(scenario, source)]
    about = (
        "How tokens choose experts. `natural` is a trained router, `young` one in its first hundreds of steps or on "
        "one narrow data set, and `balanced` is perfectly even."
    )
    st.selectbox("Routing", help=about, **bound("routing", current, partial(_pick, visit, choices), offered))


def _takes(scenario: AnyScenario, source: Mapping[str, Any]) -> bool:
    try:
        routing = load_routing(rerouted(scenario.routing, source), scenario.folder)
        model = routed_model(routing, load_model(scenario.document["model"], scenario.folder))
        if routing.capacity_factor and isinstance(scenario, ServingScenario):
            return False
        check_size(replace(scenario, model=model, routing=routing))
        if routing.trace:
            trace_of(routing, model)
        elif (router := Router(routing, model)).policy == "collapsed":
            return router.fixed_rates is not None  # it raises where too few experts would stay cold
    except InputError:
        return False
    return True


def _pick(visit: AnyEditor, choices: Mapping[str, Mapping[str, Any]], label: str) -> None:
    before = visit.scenario.routing
    visit.change("routing", {"routing": rerouted(before, choices[label])})
    if before.capacity_factor and not visit.scenario.routing.capacity_factor:
        visit.remark("routing", f"{label} fills every expert alike, so the capacity factor is left out.")
