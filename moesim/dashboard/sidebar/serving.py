"""The controls of a serving scenario."""

from functools import partial
from pathlib import Path
from typing import Any, get_args

import streamlit as st

from moesim.base.errors import divisors
from moesim.dashboard.controls import bound, control_rows, field_control, uploader
from moesim.dashboard.serving_visit import LAYOUT, ServingVisit
from moesim.dashboard.sidebar import files, pickers, routing
from moesim.dashboard.sidebar.folds import HARDWARE, fold
from moesim.dashboard.text import messages, plain
from moesim.dashboard.visit import Visit
from moesim.model.load import load_model
from moesim.scenario.serving import ServingFile
from moesim.serve.experts import BALANCER, SERVED_PLACEMENTS
from moesim.serve.fields import Deployment, DispatcherName, Weights
from moesim.serve.workload import trace_of
from moesim.software.engines import ENGINES

USUAL_USERS, USUAL_RATE_PER_S = 64, 10
MOST_DRAFTS = 4
CLOSED, POISSON, OFFLINE, OWN_TIMES = "closed loop", "at a rate", "offline batch", "the trace's times"
_LISTED: dict[str, tuple[Any, ...]] = {
    "engine": tuple(ENGINES),
    "weights": get_args(Weights),
    "kv_cache": ("bf16", "fp8"),
    "dispatcher": get_args(DispatcherName),
    "phase": ("both", "prefill", "decode"),
    "two_batch_overlap": (False, True),
    "draft_tokens": tuple(range(MOST_DRAFTS + 1)),
}
_DEGREES = ("tp", "dp", "ep", "etp", "pp", "replicas", "prefill_tp", "prefill_dp", "prefill_ep", "prefill_replicas")


def show(visit: ServingVisit, training: Visit) -> None:
    pickers.show(visit, change_scenario)
    if (model := training.scenario.document["model"]) != visit.scenario.document["model"]:
        serve_it = partial(change_scenario, visit, "model", model, "model")
        st.button(plain(f"Serve {training.scenario.model.name}, as in the plan"), type="tertiary", on_click=serve_it)
    _rows(visit, "engine weights kv_cache", "tp dp ep", "replicas prefill_gpus draft_tokens", "dispatcher")
    _workload(visit)
    for title, draw in (
        ("More of the deployment", _more),
        ("Requests", _requests),
        ("Routing and placement", _routing),
    ):
        with (folded := st.expander(title, key=title, on_change="rerun")):
            if folded.open:
                draw(visit)
    for title in HARDWARE:
        fold(visit, title)
    files.show(visit, change_scenario)


def change_scenario(visit: ServingVisit, field: str, value: Any, control: str) -> None:
    with visit.attempt(control):
        if field != "model":
            visit.change_and_repair(control, {field: value})
            return
        model = load_model(value, visit.folder)
        opened = [name for name in LAYOUT if name != "prefill_gpus"] + ([] if model.mtp_layers else ["draft_tokens"])
        reset = routing.reset_for(visit, model) | {"prefill_placement": None}
        visit.change_and_repair(control, {"model": value, **reset, **{f"serve.{name}": None for name in opened}})
        visit.remark(control, "The smallest replicas that hold this model; Search finds cheaper ones. Undo goes back.")


def offered(visit: ServingVisit, name: str) -> list[Any] | None:
    """The values that lead to a legal deployment. None for a field that is typed."""
    scenario, values = visit.scenario, _LISTED.get(name)
    if name in _DEGREES:
        prefill_gpus = scenario.serve.prefill_gpus or 0
        values = tuple(divisors(prefill_gpus if name.startswith("prefill") else max(scenario.gpus - prefill_gpus, 1)))
    return None if values is None else [value for value in values if visit.with_value(name, value) is not None]


def _control(visit: ServingVisit, name: str) -> None:
    """A field that is open shows what it was resolved to."""
    if (value := getattr(visit.scenario.serve, name)) is None and visit.service:
        value = getattr(visit.service.serve, name)
    options = offered(visit, name) if value is not None else None
    gives_way = options is not None or name == "prefill_gpus"

    def typed(text: Any) -> None:
        visit.change(f"serve.{name}", {f"serve.{name}": text})

    field_control(f"serve.{name}", Deployment, value, options, partial(visit.choose, name) if gives_way else typed)


def _rows(visit: ServingVisit, *rows: str) -> None:
    control_rows(visit, "serve", rows, partial(_control, visit))


def _more(visit: ServingVisit) -> None:
    _rows(visit, "two_batch_overlap", "etp pp redundant_experts", "max_batch max_step_tokens")
    _rows(visit, "memory_share accepted_tokens", "release phase")
    if visit.scenario.serve.prefill_gpus:
        _rows(visit, "prefill_tp prefill_dp prefill_ep", "prefill_replicas prefill_max_step_tokens")


def _workload(visit: ServingVisit) -> None:
    workload = visit.scenario.workload
    is_timed = bool(workload.trace and trace_of(workload.trace).arrivals_s is not None)
    loads = {
        CLOSED: {"concurrency": USUAL_USERS},
        POISSON: {"rate_per_s": USUAL_RATE_PER_S},
        OWN_TIMES if is_timed else OFFLINE: {},
    }
    current = next(kind for kind, load in loads.items() if all(getattr(workload, name) for name in load))

    def choose(kind: str) -> None:
        load = dict.fromkeys(("concurrency", "rate_per_s")) | loads[kind]
        visit.change("arrivals", {f"workload.{name}": value for name, value in load.items()})

    kind, size = st.columns([3, 2], gap="xsmall")
    about = "In a closed loop, each user asks again when answered. A rate is of Poisson arrivals, or scales a trace."
    kind.selectbox("Requests arrive", list(loads), help=about, **bound("arrivals", current, choose))
    with size:
        control_rows(visit, "workload", list(loads[current]) or ["requests"])
    messages(visit, "arrivals")
    if workload.trace:
        st.caption(plain(f"Lengths are those of {workload.trace.name}."))
    else:
        control_rows(visit, "workload", ["input_len output_len"])


def _requests(visit: ServingVisit) -> None:
    def use(name: str) -> None:
        replaced = ("input_len", "output_len", "length_spread", "requests")
        is_timed = trace_of(visit.folder / name).arrivals_s is not None
        opened = dict.fromkeys((*replaced, *(("concurrency", "rate_per_s") if is_timed else ())))
        visit.change("upload-requests", {f"workload.{key}": each for key, each in (opened | {"trace": name}).items()})

    workload = visit.scenario.workload
    names = ["prefix_hit_share seed", *([] if workload.trace else ["length_spread"])]
    control_rows(visit, "workload", [*names, *(["requests"] if workload.concurrency or workload.rate_per_s else [])])
    uploader(visit, "requests", "Request trace", "A CSV or JSON Lines file of requests' lengths and times.", use)
    if workload.trace:
        st.button("Use mean lengths instead", on_click=partial(visit.change, "arrivals", {"workload.trace": None}))


def _routing(visit: ServingVisit) -> None:
    if not visit.scenario.model.experts:
        st.caption("This model has no experts.")
        return
    routing.sources(visit)
    current = visit.scenario.document["placement"]

    def use(control: str, name: str) -> None:
        with visit.attempt(control):
            visit.change_and_repair(control, {"placement": name})

    names = list(dict.fromkeys((*SERVED_PLACEMENTS, current)))
    about = f"{ServingFile.model_fields['placement'].description} `{BALANCER}` gives it this routing's loads."
    picked = bound("placement", current, partial(use, "placement"))
    st.selectbox("Placement", names, format_func=lambda name: Path(name).name, help=about, **picked)
    messages(visit, "placement")
    about = "A file of `moesim place`, or an engine's own."
    uploader(visit, "placement", "Or upload a placement", about, partial(use, "upload-placement"))
