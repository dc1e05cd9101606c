"""Validation on the shipped tables, and validation and calibration on a visitor's tables and logs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from moesim.accuracy.calibrate import Calibration, calibrate
from moesim.accuracy.rows import LogHints, Row, logged_run_row, read_rows, shipped_tables
from moesim.accuracy.validate import Validation, report_row, score, validate
from moesim.base.errors import InputError
from moesim.base.files import confined_to, locate
from moesim.base.schema import Count
from moesim.dashboard.limits import MAX_TABLE_RUNS, check_limit, check_size, check_tables
from moesim.dashboard.tasks.task import Context, OnFiles, Task
from moesim.dashboard.wording import LACKS, naming
from moesim.hardware.topology import Topology
from moesim.interop.bench_results import is_bench_result
from moesim.interop.logs import is_training_log, with_cluster
from moesim.scenario.overrides import parse_assignments
from moesim.scenario.scenario import Scenario

OP, GPUS, PER_NODE = "Collective", "GPUs in the log", "GPUs a node"
ON_OPEN_CLUSTER = "They ran on the cluster in the sidebar"
_CONTROLS = {
    r"--gpus-per-node": f'"{PER_NODE}"',
    r"--gpus(?! N)": f'"{GPUS}"',
    r"--op": f'"{OP}"',
    r"Give --topology(, such as --topology \w+)?\.": f'Choose its cluster, and turn on "{ON_OPEN_CLUSTER}".',
    r"--topology chooses another": f'"{ON_OPEN_CLUSTER}" chooses another',
    r"give --topology a file with their": f'turn on "{ON_OPEN_CLUSTER}", and give that cluster their',
    r"Use calibrate --step, or a log": "Give its log, or take it to the Diagnose page with its step time",
    r"Name a serving scenario among the files": "Add its serving scenario",
    r" \(give a training log to the command line\)": ", nor a training log or a benchmark's result",
}
naming_controls = partial(naming, _CONTROLS)


@dataclass(frozen=True)
class _Inputs:
    tables: list[Path]
    logged_runs: list[Row]
    notes: list[str]
    topology: Topology | None
    hints: LogHints
    changes: dict[str, Any]
    """To the scenarios of the benchmarks among `tables`."""

    def read_tables(self) -> tuple[list[Row], list[str]]:
        return read_rows(self.tables, self.topology, self.hints, self.changes)


class Measurements(OnFiles):
    op: str | None = None
    gpus: Count | None = None
    gpus_per_node: Count | None = None
    changes: str = ""
    """To the scenarios of training logs and serving benchmarks, as `topology=h100 gpus=64`."""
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
        tables = [path for path in paths if path not in logs]
        changes = parse_assignments(self.changes.split(), f'"{LACKS}":')
        for_tables = changes if not logs or any(map(is_bench_result, tables)) else {}
        if tables:
            check_tables(tables, topology, hints, for_tables)
        notes: list[str] = []
        runs = [logged_run_row(path, with_cluster(changes, self.gpus, topology), notes) for path in logs]
        for run in runs:
            check_size(run.inputs)
        return _Inputs(tables, runs, notes, topology, hints, for_tables)


class Validate(Measurements):
    title = "validation"
    is_saved = False

    def _use(self, inputs: _Inputs, context: Context) -> Validation:
        rows, notes = inputs.read_tables() if inputs.tables else ([], [])
        rows, reports = rows + inputs.logged_runs, []
        for row in rows:
            reports.append(report_row(row))
            context.progress(len(reports), len(rows))
        return Validation(reports, score(reports), notes + inputs.notes)


class ValidateShipped(Task):
    title = "validation of a shipped table"
    is_saved = False
    table: str

    def run(self, scenario: None, context: Context) -> Validation:
        if not (paths := [path for path in shipped_tables() if path.stem == self.table]):
            raise InputError(f"no table named {self.table[:40]!r} is shipped. Choose one from the list.")
        with confined_to(paths[0].parent):  # its rows name files beside it
            return validate(paths, progress=context.progress)


class Calibrate(Measurements):
    title = "calibration"

    def _use(self, inputs: _Inputs, context: Context) -> Calibration:
        for run in inputs.logged_runs:
            if "step_time_s" not in run.measured:
                raise InputError(f"{run.path} holds no steady step time. Remove it, or give a log with more steps.")
        steps = [(run.inputs, run.measured["step_time_s"]) for run in inputs.logged_runs]
        if steps and inputs.tables and not inputs.topology:  # or every table would count as of the logs' cluster
            rows, _ = inputs.read_tables()
            if all(row.topology != steps[0][0].topology for row in rows):
                raise InputError("the tables and the training logs are of different clusters. Remove those of one.")
        found = calibrate(inputs.tables, None, inputs.topology, inputs.hints, context.progress, steps, inputs.changes)
        return replace(found, notes=[*inputs.notes, *found.notes])
