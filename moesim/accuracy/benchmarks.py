"""A serving benchmark's runs as scenarios: its workload, on the deployment that it and the user describe."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from moesim.accuracy.work import MAX_RUNS
from moesim.base.documents import read_document
from moesim.base.errors import InputError
from moesim.base.schema import parse, tidy_keys
from moesim.base.units import setting
from moesim.interop.bench_results import BenchRun, is_bench_result, read_bench_results
from moesim.model.load import model_presets
from moesim.scenario.overrides import apply_changes
from moesim.scenario.serving import ServingScenario, serving_from_document
from moesim.scenario.written import read_scenario
from moesim.serve.fields import Deployment

_NEEDED = {
    "model": "the model (--set model=NAME)",
    "topology": "the hardware (--topology NAME)",
    "gpus": "the number of GPUs (--gpus N)",
    "serve.engine": "the engine (--set serve.engine=NAME)",
}
Deployed = Path | ServingScenario


class Benchmarked(NamedTuple):
    name: str
    scenario: ServingScenario
    measured: dict[str, float]


def is_scenario(source: Deployed) -> bool:
    """A file may leave out what the benchmark or the options tell."""
    if isinstance(source, ServingScenario):
        return True
    if source.suffix.lower() not in (".yaml", ".yml", ".json") or is_bench_result(source):
        return False
    keys = tidy_keys(read_document(source)).keys()
    if "plan" in keys:
        raise InputError(f"{source} is a training scenario, and holds no measurement. Use calibrate --step, or a log.")
    return bool(keys & {"serve", "workload", "model"})


def only_scenario(scenarios: Sequence[Deployed]) -> Deployed | None:
    if len(scenarios) > 1:
        raise InputError(
            "two scenarios are given, and nothing says which benchmark ran on which. Give one at a time, or put the "
            "runs in a table."
        )
    return scenarios[0] if scenarios else None


def read_benchmark(
    path: Path, deployed: Deployed | None, changes: Mapping[str, Any], notes: list[str]
) -> Iterator[Benchmarked]:
    """`changes` win over the scenario `deployed`, and the file fills in what both leave out."""
    runs = read_bench_results(path)
    if len(runs) > MAX_RUNS:
        raise InputError(f"{path} is over the limit of {MAX_RUNS:,} runs. Give fewer at once.")
    written = read_document(deployed) if isinstance(deployed, Path) else deployed.document if deployed else {}
    stated, typed = _fields(apply_changes(written, changes)), _fields(apply_changes({}, changes))
    workload = tidy_keys(stated["workload"]) if isinstance(stated.get("workload"), Mapping) else {}
    warmth = {name: value for name, value in workload.items() if name == "warmed_up"}  # no result tells of it
    for number, run in enumerate(runs, 1):
        name = f"{path.stem}:{number}" if len(runs) > 1 else path.stem
        told = _fields(run.document)
        _check_complete(path, told | stated)
        filled = {field: value for field, value in told.items() if field not in stated}
        filled |= _acceptance(path, run, told | stated, typed) | {"workload": run.workload | warmth}
        scenario = _scenario(path, deployed, filled | dict(changes))
        _check_agreement(path, run, scenario, typed)
        moot = {note for field, note in run.open_notes.items() if field in stated}
        notes += [note for note in run.notes if note not in moot]
        if not {"serve.tp", "serve.dp", "serve.ep"} & (told | stated).keys() and scenario.gpus > 1:
            notes.append(
                "Nothing says how the model was split, so moesim chose. State serve.tp, serve.dp and serve.ep."
            )
        figures = dict(run.measured)
        yield Benchmarked(
            name, scenario, {"tokens_per_s_per_gpu": figures.pop("tokens_per_s") / scenario.gpus} | figures
        )


def _fields(document: Mapping[str, Any]) -> dict[str, Any]:
    """By dotted name."""
    fields = tidy_keys(document)
    if isinstance(serve := fields.pop("serve", None), Mapping):
        fields |= {f"serve.{name}": value for name, value in tidy_keys(serve).items()}
    return {name: value for name, value in fields.items() if value is not None}


def _check_complete(path: Path, fields: Mapping[str, Any]) -> None:
    if missing := [words for name, words in _NEEDED.items() if name not in fields]:
        raise InputError(
            f"{path} does not say what was deployed. Name a serving scenario among the files, or give "
            f"{', '.join(missing)}."
        )


def _check_agreement(path: Path, run: BenchRun, scenario: ServingScenario, typed: Mapping[str, Any]) -> None:
    """A scenario of another deployment would be scored, or fitted, as if it had run."""
    used = _fields({"gpus": scenario.gpus, "serve": scenario.serve.given()})
    if (model := str(scenario.document["model"]).strip().lower()) in model_presets():
        used["model"] = model
    for name, told in _fields(run.document).items():
        if name not in (*typed, *run.open_notes, "serve.accepted_tokens") and used.get(name, told) != told:
            raise InputError(
                f"{path} ran with {name} = {setting(told)}, but the scenario has {setting(used[name])}. Give the "
                f"scenario that was deployed, or choose with --set {name}=VALUE."
            )


def _acceptance(path: Path, run: BenchRun, fields: Mapping[str, Any], typed: Mapping[str, Any]) -> dict[str, float]:
    """What was measured replaces what a scenario expects."""
    if not run.accepted_tokens or run.accepted_tokens == 1 or "serve.accepted_tokens" in typed:
        return {}
    if not (drafts := parse(Deployment, {"draft_tokens": fields.get("serve.draft_tokens")}, "serve").draft_tokens):
        raise InputError(
            f"{path}: a step gained {run.accepted_tokens:g} tokens, so the server drafted. Give how many drafts, as in "
            "--set serve.draft_tokens=3."
        )
    return {"serve.accepted_tokens": min(run.accepted_tokens, drafts + 1)}


def _scenario(path: Path, deployed: Deployed | None, changes: Mapping[str, Any]) -> ServingScenario:
    try:
        if isinstance(deployed, ServingScenario):
            scenario = deployed.override(changes)
        else:
            scenario = read_scenario(deployed or {}, changes, serving_from_document)
    except InputError as error:
        raise InputError(f"the scenario of {path}: {error}") from None
    if scenario.serve.phase != "both":
        raise InputError(f"{path} timed whole requests, and serve.phase times one pool alone. Leave it out.")
    return scenario
