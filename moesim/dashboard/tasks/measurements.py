"""Validation and calibration on a visitor's tables and logs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from moesim.accuracy.calibrate import Calibration, calibrate
from moesim.accuracy.rows import LogHints, Row, _run_row, read_rows
from moesim.accuracy.validate import Validation, report_row, score
from moesim.base.errors import InputError
from moesim.base.files import locate
from moesim.base.schema import Count
from moesim.dashboard.limits import MAX_TABLE_RUNS, check_limit, check_size, check_tables
from moesim.dashboard.tasks.task import Context, OnFiles
from moesim.hardware.topology import Topology
from moesim.interop.logs import is_training_log, with_cluster
from moesim.scenario.overrides import parse_assignments
from moesim.scenario.scenario import Scenario

OP, GPUS, PER_NODE = "Collective", "GPUs in the log", "GPUs a node"
LACKS, ON_OPEN_CLUSTER = "What a training log lacks", "They ran on the cluster in the sidebar"
_CONTROLS = {
    r"--gpus-per-node": f'"{PER_NODE}"',
    r"--gpus": f'"{GPUS}"',
    r"--op": f'"{OP}"',
    r"Give --topology(, such as --topology \w+)?\.": f'Choose its cluster, and turn on "{ON_OPEN_CLUSTER}".',
    r"--topology chooses another": f'"{ON_OPEN_CLUSTER}" chooses another',
    r"give --topology a file with their": f'turn on "{ON_OPEN_CLUSTER}", and give that cluster their',
    r"--set ([\w.]+=\w+)": rf'\1 under "{LACKS}"',
    r" \(give a training log to the command line\)": ", nor a training log",
}


def naming_controls(message: str) -> str:
    """The library names the command line's options."""
    for flag, words in _CONTROLS.items():
        message = re.sub(flag, words, message)
    return message


@dataclass(frozen=True)
class _Inputs:
    tables: list[Path]
    logged_runs: list[Row]
    notes: list[str]
    topology: Topology | None
    hints: LogHints


class Measurements(OnFiles):
    op: str | None = None
    gpus: Count | None = None
    gpus_per_node: Count | None = None
    changes: str = ""
    """To the scenarios of training logs, as `topology=h100 gpus=64`."""
    on_open_cluster: bool = False

    def depends_on(self, document: Mapping[str, Any]) -> Mapping[str, Any]:
        return {"topology": document.get("topology")} if self.on_open_cluster else {}

    def run(self, scenario: Scenario, context: Context) -> Any:
        try:
            return self._use(self._inputs(scenario, context.folder), context)
        except InputError as error:
            raise InputError(naming_controls(str(error))) from None

    def _use(self, inputs: _Inputs, context: Context) -> Any:
        raise NotImplementedError

    def _inputs(self, scenario: Scenario, folder: Path) -> _Inputs:
        """`read_rows` takes no training log where paths are confined, as it cannot bound the time. A worker can."""
        topology = scenario.topology if self.on_open_cluster else None
        hints, paths = LogHints(self.op, self.gpus, self.gpus_per_node), [locate(name, folder) for name in self.files]
        logs = list(filter(is_training_log, paths))
        check_limit("training logs", len(logs), MAX_TABLE_RUNS)
        if tables := [path for path in paths if path not in logs]:
            check_tables(tables, topology, hints)
        changes = with_cluster(parse_assignments(self.changes.split(), f'"{LACKS}":'), self.gpus, topology)
        notes: list[str] = []
        runs = [_run_row(path, changes, notes) for path in logs]
        for run in runs:
            check_size(run.inputs)
        return _Inputs(tables, runs, notes, topology, hints)


class Validate(Measurements):
    title = "validation"

    def _use(self, inputs: _Inputs, context: Context) -> Validation:
        rows, notes = read_rows(inputs.tables, inputs.topology, inputs.hints) if inputs.tables else ([], [])
        rows, reports = rows + inputs.logged_runs, []
        for row in rows:
            reports.append(report_row(row))
            context.progress(len(reports), len(rows))
        return Validation(reports, score(reports), notes + inputs.notes)


class Calibrate(Measurements):
    title = "calibration"

    def _use(self, inputs: _Inputs, context: Context) -> Calibration:
        for run in inputs.logged_runs:
            if "step_time_s" not in run.measured:
                raise InputError(f"{run.path} holds no steady step time. Remove it, or give a log with more steps.")
        steps = [(run.inputs, run.measured["step_time_s"]) for run in inputs.logged_runs]
        if steps and inputs.tables and not inputs.topology:  # or every table would count as of the logs' cluster
            rows, _ = read_rows(inputs.tables, None, inputs.hints)
            if all(row.topology != steps[0][0].topology for row in rows):
                raise InputError("the tables and the training logs are of different clusters. Remove those of one.")
        found = calibrate(inputs.tables, None, inputs.topology, inputs.hints, context.progress, steps)
        return replace(found, notes=[*inputs.notes, *found.notes])
