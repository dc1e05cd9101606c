"""Tables of whole serving runs."""

from dataclasses import replace
from functools import lru_cache
from math import ceil
from pathlib import Path
from typing import Any

from pydantic import create_model

from moesim.accuracy.tables.kind import Predictor, TableKind
from moesim.base.schema import Count, Record
from moesim.hardware.topology import Topology
from moesim.model.load import load_model
from moesim.results.serving.simulate import figures_of, summarise
from moesim.scenario.serving import ServingScenario, serving_from_document
from moesim.serve.fields import MAX_REQUESTS, Deployment, Workload
from moesim.serve.outcome import Outcome, outcome_of
from moesim.serve.server import Server
from moesim.serve.service import Service

MEASURED = ("tokens_per_s_per_gpu", "ttft_ms", "tpot_ms", "ttft_median_ms", "e2e_ms")
SHORT_ANSWER = 100  # so that a decode row without `output_len` runs at about the context that it states
USUAL_DRAFTS = 2  # of a published benchmark that ran MTP, and does not say how
SPARE_STEP_TOKENS = 1500  # as in the benchmark launches that AIConfigurator 0.12.0 generates
_DESCRIPTIONS = ("engine_version", "moe_kernel", "stream_interval", "quality", "itl_median_ms")
_OVERLOADED = "it is overloaded, so TTFT grows with the run's length, and is predicted only where that is stated"
_SECTIONS: dict[str, type[Record]] = {"serve": Deployment, "workload": Workload}

_cells: dict[str, Any] = {name: (str, "") for section in _SECTIONS.values() for name in section.model_fields}
_cells |= {
    "suite": (str, ""),
    "model": (str, ...),
    "gpus": (Count, ...),
    "engine": (str, ...),
    "routing": (str, ""),
    "placement": (str, ""),
}
ServingRow = create_model("ServingRow", __base__=Record, **_cells, prefill_tokens_per_gpu=(Count | None, None))


def scenario_of(row: Any, topology: Topology, folder: Path) -> ServingScenario:
    cells = row.given()
    sections = {
        key: {name: cells[name] for name in each.model_fields if name in cells} for key, each in _SECTIONS.items()
    }
    if row.prefill_tokens_per_gpu:
        sections["serve"].setdefault("max_step_tokens", row.prefill_tokens_per_gpu * int(row.tp or 1))
    if row.suite and not row.draft_tokens and load_model(row.model, folder).mtp_layers:
        sections["serve"]["draft_tokens"] = USUAL_DRAFTS
    if row.phase.lower() == "decode" and not row.trace:
        sections["workload"].setdefault("output_len", SHORT_ANSWER)
    if row.trace:  # what was measured is the trace once, at whatever rate
        sections["workload"].setdefault("requests", MAX_REQUESTS)
    rest = {name: cells[name] for name in ("model", "gpus", "routing", "placement") if name in cells}
    scenario = serving_from_document({"topology": topology, **rest, **sections}, folder)
    return _with_tuned_step(scenario) if row.suite else scenario


def _with_tuned_step(scenario: ServingScenario) -> ServingScenario:
    """NVIDIA's launches of TensorRT-LLM size a step for the decode batch and about one prompt."""
    serve, workload = scenario.serve, scenario.workload
    is_open = serve.engine == "trtllm" and serve.phase == "both" and not (serve.max_step_tokens or serve.prefill_gpus)
    users = workload.concurrency
    if not (is_open and users and workload.input_len) or users == workload.requests:  # the last is an offline batch
        return scenario
    pool = Service(scenario).decode_pool
    batch = serve.max_batch or ceil(users / (pool.dp * pool.replicas))
    longest_prompt = ceil(workload.input_len * (1 + workload.length_spread))
    tokens = batch * (1 + (serve.draft_tokens or 0)) + longest_prompt + SPARE_STEP_TOKENS
    return replace(scenario, serve=serve.model_copy(update={"max_step_tokens": tokens}))


@lru_cache(maxsize=1)  # a row's details follow its values
def _run_on(scenario: ServingScenario, hardware: Topology) -> tuple[Service, Outcome]:
    service = Service(replace(scenario, topology=hardware))
    outcome = outcome_of(service)
    if outcome.overloaded and scenario.workload.requests:
        # What was measured is this many requests, whose queue had only so long to grow.
        run = Server(service).run(service.requests, None)
        requests_per_s = len(run.requests) / run.done_s.max()
        outcome = replace(outcome, run=run, concurrency=None, counted=slice(None), requests_per_s=requests_per_s)
    return service, outcome


def _predictor(scenario: ServingScenario, topology: Topology, folder: Path) -> Predictor:
    def details(hardware: Topology) -> dict[str, Any]:
        result = summarise(scenario, *_run_on(scenario, hardware))
        shown = ("intervals", "fits", "uncalibrated", "serve", "assumptions")
        caveats = [*result.caveats, _OVERLOADED] if result.overloaded else result.caveats
        return {name: getattr(result, name) for name in shown} | {
            "model": scenario.model.name,
            "overloaded": bool(result.overloaded),
            "caveats": caveats,
        }

    return Predictor(lambda hardware: figures_of(*_run_on(scenario, hardware)), details, scenario.serve.engine)


def _section(row: Any) -> str:
    phase = row.phase.lower()
    return "two pools" if row.prefill_gpus else f"{phase} alone" if phase in ("prefill", "decode") else "one pool"


def _fitted(row: Any) -> tuple[str, ...]:
    """Arrivals without end have no TTFT once a change of constants overloads the server."""
    is_endless = row.rate_per_s and not (row.requests or row.trace)
    return ("tokens_per_s_per_gpu", "tpot_ms") if is_endless else MEASURED[:4]


KINDS = (
    TableKind(
        "serving_runs",
        ServingRow,
        MEASURED,
        lambda row, topology, folder: _predictor(scenario_of(row, topology, folder), topology, folder),
        group=lambda row: row.model,
        section=_section,
        fitted=_fitted,
        noise=0.05,
        noisier={"ttft_ms": 3, "ttft_median_ms": 3},
        probe=0.2,
        labels=("document", "doubt", *_DESCRIPTIONS),
    ),
)
# A benchmark's figures for a scenario, given without a table.
SCENARIO_BENCHMARK = KINDS[0]._replace(
    predictor=_predictor, section=lambda scenario: "", group=lambda scenario: None, fitted=lambda scenario: MEASURED[:4]
)
