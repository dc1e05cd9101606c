"""Tells the user's files apart, and gathers what they say about one job."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from moesim.base.documents import read_document
from moesim.base.errors import InputError
from moesim.base.files import read_text
from moesim.base.schema import tidy_keys
from moesim.hardware.topology import TopologySource
from moesim.interop.discover import preset_of_gpu
from moesim.interop.importing import import_launch
from moesim.interop.launch import ImportedLaunch
from moesim.interop.logs import LoggedRun, is_training_log, read_log
from moesim.interop.logs.importing import draft_of
from moesim.interop.profiles import Profile, is_profile, read_profile
from moesim.interop.trainers import is_trainer_config
from moesim.scenario.overrides import Overrides, apply_changes, changes_of, merged
from moesim.scenario.scenario import Scenario, load, require_field

Source = str | Path | Scenario | Mapping[str, Any]
MOST_SCRIPT_BYTES = 2**20
_SCRIPT_SUFFIXES = (".sh", ".bash", ".sbatch", ".slurm")


@dataclass
class Inputs:
    scenario: Scenario | None = None
    document: dict[str, Any] | None = None
    """The scenario as a file would hold it, even if that is too little to simulate."""
    log: LoggedRun | None = None
    profile: Profile | None = None
    files: list[Path] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def gather(sources: Iterable[Source], overrides: Overrides, topology: TopologySource | None) -> Inputs:
    changes = changes_of(overrides)
    if topology is not None:
        changes = changes_of(merged([("topology", topology), *changes.items()]))
    for name in changes:
        require_field(name)
    by_kind: dict[str, list[Any]] = {"profile": [], "log": [], "scenario": [], "launch": []}
    for source in sources:
        by_kind[_kind_of(source)].append(source)
    profiles, logs, scenarios, launches = by_kind.values()
    if not any(by_kind.values()):
        raise InputError("there is nothing to diagnose. Give a training log, a profile or a scenario.")
    if len(logs) > 1:
        raise InputError(f"{logs[0]} and {logs[1]} are both logs. Give one, or join those of one job's nodes with cat.")
    if len(scenarios) + bool(launches) > 1:
        raise InputError("several files describe a job. Give one scenario or one launch script.")
    inputs = Inputs(files=[Path(each) for each in (*logs, *launches)])
    if logs:
        inputs.log = read_log(logs[0])
        inputs.notes += inputs.log.measurement_notes
    if profiles:
        inputs.profile = read_profile(profiles)
        inputs.notes += inputs.profile.notes
        inputs.files += [trace.path for trace in inputs.profile.ranks]
    if scenarios:
        inputs.scenario = (
            scenarios[0].override(changes) if isinstance(scenarios[0], Scenario) else load(scenarios[0], changes)
        )
    elif launches:
        told = _told_by_profile(inputs, changes)
        _take(inputs, import_launch(launches, told.get("gpus"), told.get("topology"), changes))
    elif inputs.log:
        _from_log(inputs, inputs.log, changes)
    else:
        _from_options(inputs, changes)
    inputs.notes = list(dict.fromkeys(inputs.notes))
    if inputs.scenario:
        inputs.document = inputs.scenario.document
        inputs.files += inputs.scenario.input_files()
    return inputs


def _kind_of(source: Source) -> str:
    if not isinstance(source, str | Path):
        return "scenario"
    if (path := Path(source)).is_dir() or is_profile(path):
        return "profile"
    if is_training_log(path):
        return "log"
    if path.suffix.lower() != ".gz" and path.stat().st_size <= MOST_SCRIPT_BYTES:
        if is_trainer_config(path, text := read_text(path)):
            keys = tidy_keys(read_document(path)).keys()
            if keys & {"base", "gpus_per_node"}:
                raise InputError(f"{path} is a topology. Give it as --topology, with a log, a profile or a scenario.")
            return "scenario" if keys & {"plan", "topology", "gpus", "model_type"} else "launch"
        if path.suffix.lower() in _SCRIPT_SUFFIXES or text.startswith("#!") or "--num-layers" in text:
            return "launch"
    raise InputError(
        f"{path} is not a training log, a PyTorch profile, a scenario or a launch script. For another trainer's log, "
        "give a scenario and --step SECONDS. Tables and nccl-tests logs go to `moesim validate`."
    )


def _told_by_profile(inputs: Inputs, stated: Mapping[str, Any]) -> dict[str, Any]:
    """Of the GPU and their number, whichever is not stated."""
    if not inputs.profile:
        return {}
    first = inputs.profile.first
    told = {"topology": preset_of_gpu(first.device), "gpus": first.world_size}
    told = {name: value for name, value in told.items() if value and not {name, f"{name}.base"} & stated.keys()}
    inputs.notes += [f"{name}: {value} is taken from the profile" for name, value in told.items()]
    return told


def _from_log(inputs: Inputs, log: LoggedRun, changes: dict[str, Any]) -> None:
    """What the log printed, completed by the profile and by the user."""
    changes = _told_by_profile(inputs, log.document | changes) | changes
    draft = draft_of(log.printed, changes)
    inputs.document, inputs.missing = apply_changes(draft.document, changes), list(draft.missing)
    if draft.missing:
        inputs.notes += draft.notes
        return
    try:
        _take(inputs, log.imported(changes))
    except InputError as error:
        if changes:
            raise
        inputs.missing = [f"This job cannot be simulated as it is logged: {error}"]


def _from_options(inputs: Inputs, changes: dict[str, Any]) -> None:
    inputs.document = apply_changes({}, _told_by_profile(inputs, changes) | changes)
    if inputs.document.keys() >= {"model", "topology", "gpus", "plan"}:
        inputs.scenario = load(inputs.document)
    else:
        inputs.missing = ["To set a prediction beside this, add the job's log, its launch script or a scenario."]


def _take(inputs: Inputs, imported: ImportedLaunch) -> None:
    inputs.scenario = imported.scenario
    costly = [f"not modelled, and can change time or memory: {' '.join(imported.costly_flags)}"]
    inputs.notes += [*imported.warnings, *imported.notes, *(costly if imported.costly_flags else ())]
