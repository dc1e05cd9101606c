"""The controls of a serving scenario."""

from functools import partial
from typing import Any, get_args

import streamlit as st

from moesim.base.errors import divisors
from moesim.base.files import locate
from moesim.dashboard.controls import bound, control_rows, field_control, uploader
from moesim.dashboard.serving_visit import LAYOUT, ServingVisit
from moesim.dashboard.sidebar import files, pickers, routing
from moesim.dashboard.sidebar.folds import HARDWARE, fold
from moesim.dashboard.text import messages, plain
from moesim.dashboard.visit import Visit
from moesim.model.load import load_model
from moesim.scenario.overrides import apply_changes
from moesim.scenario.serving import ServingFile
from moesim.serve.experts import BALANCER, SERVED_PLACEMENTS
from moesim.serve.fields import Deployment, DispatcherName, Weights
from moesim.serve.workload import trace_of
from moesim.software.engines import ENGINES

USUAL_USERS, USUAL_RATE_PER_S = 64, 10
MOST_DRAFTS = 4
CLOSED, POISSON, OFFLINE, OWN_TIMES = "closed loop", "at a rate", "offline batch", "the trace's times"
MEANS = "mean lengths"
_LOADS = ("concurrency", "rate_per_s")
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
        opened = [name for name in (*LAYOUT, "weights") if name != "prefill_gpus"]
        opened += [] if model.mtp_layers else ["draft_tokens"]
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
    _rows(visit, "two_batch_overlap", "etp pp", "redundant_experts", "max_batch max_step_tokens")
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
        load = dict.fromkeys((*_LOADS, "requests")) | loads[kind]
        visit.change("arrivals", {f"workload.{name}": value for name, value in load.items()})

    kind, size = st.columns([3, 2], gap="xsmall")
    about = "In a closed loop, each user asks again when answered. A rate is of Poisson arrivals, or scales a trace."
    kind.selectbox("Requests arrive", help=about, **bound("arrivals", current, choose, list(loads)))
    with size:
        control_rows(visit, "workload", list(loads[current]) or ["requests"])
    messages(visit, "arrivals")
    if workload.trace:
        st.caption(plain(f"Lengths are those of {workload.trace.name}."))
    else:
        control_rows(visit, "workload", ["input_len output_len"])


def _requests(visit: ServingVisit) -> None:
    workload, traces = visit.scenario.workload, pickers.own_entries(visit, "requests")

    def pick(label: str) -> None:
        with visit.attempt("lengths"):
            use_requests(visit, traces.get(label))

    current = (
        pickers.own_file(visit, "requests", visit.scenario.document["workload"]["trace"]) if workload.trace else MEANS
    )
    st.selectbox("Lengths", **bound("lengths", current, pick, [MEANS, *traces]))
    messages(visit, "lengths")
    about = "A CSV or JSON Lines file of requests' lengths and times."
    uploader(visit, "requests", "Or upload a request trace", about, partial(use_requests, visit))
    names = ["prefix_hit_share seed", *([] if workload.trace else ["length_spread"])]
    names += ["warmed_up"] if workload.concurrency else []
    control_rows(visit, "workload", [*names, *(["requests"] if workload.concurrency or workload.rate_per_s else [])])


def use_requests(visit: ServingVisit, name: str | None) -> None:
    """Call it inside `attempt`. A trace brings its times. Without a name, the one in use leaves its mean lengths."""
    workload = visit.scenario.workload
    changes: dict[str, Any] = dict.fromkeys(("input_len", "output_len", "length_spread", "requests")) | {"trace": name}
    if name and trace_of(locate(name, visit.folder)).arrivals_s is not None:
        changes |= dict.fromkeys(_LOADS)
    elif not name and workload.trace:
        last = trace_of(workload.trace)
        changes |= {"input_len": round(last.input_lens.mean()), "output_len": round(last.output_lens.mean())}
    visit.adopt(apply_changes(visit.scenario.document, {f"workload.{key}": each for key, each in changes.items()}))


def _routing(visit: ServingVisit) -> None:
    if not visit.scenario.model.experts:
        st.caption("This model has no experts.")
        return
    routing.sources(visit)
    files, current = pickers.own_entries(visit, "placement"), visit.scenario.document["placement"]
    if current not in SERVED_PLACEMENTS:
        current = pickers.own_file(visit, "placement", current)
    choices = {name: name for name in SERVED_PLACEMENTS} | files

    def use(control: str, name: str) -> None:
        with visit.attempt(control):
            visit.change_and_repair(control, {"placement": name})

    labels = [label for label, name in choices.items() if label == current or visit.takes({"placement": name})]
    about = f"{ServingFile.model_fields['placement'].description} `{BALANCER}` gives it this routing's loads."
    picked = bound("placement", current, lambda label: use("placement", choices[label]), labels)
    st.selectbox("Placement", help=about, **picked)
    messages(visit, "placement")
    about = "A file of `moesim place`, or an engine's own."
    uploader(visit, "placement", "Or upload a placement", about, partial(use, "upload-placement"))
