"""Reads measured tables and logs into rows, each with its inputs apart from its measurements."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from moesim.accuracy.benchmarks import Deployed, is_scenario, only_scenario, read_benchmark
from moesim.accuracy.columns import known_columns, missing_columns, rows_by_field
from moesim.accuracy.nccl_log import is_nccl_log, read_nccl_log
from moesim.accuracy.tables import KINDS
from moesim.accuracy.tables.kind import Predictor, TableKind
from moesim.accuracy.tables.runs import SCENARIO_RUN
from moesim.accuracy.tables.serving import SCENARIO_BENCHMARK
from moesim.accuracy.work import check_work
from moesim.base.errors import InputError
from moesim.base.files import is_confined, read_text, shipped
from moesim.base.schema import NonNegative, Positive, parse
from moesim.base.spreadsheets import MAX_TABLE_BYTES, read_table
from moesim.hardware.topology import Topology, TopologySource, load_topology
from moesim.interop.bench_results import is_bench_result
from moesim.interop.logs import is_training_log, read_log, with_cluster
from moesim.scenario.overrides import Overrides, changes_of
from moesim.scenario.scenario import Scenario
from moesim.scenario.serving import ServingScenario

_NO_HARDWARE = "nothing says what hardware it ran on. Give --topology, such as --topology h100."
_NUMBER, _FLAG = TypeAdapter(NonNegative), TypeAdapter(bool)


class LogHints(NamedTuple):
    """What an nccl-tests log may leave unsaid. `gpus` also serves training logs and serving benchmarks."""

    op: str | None = None
    gpus: int | None = None
    gpus_per_node: int | None = None


@dataclass(eq=False)
class Row:
    id: str
    path: Path
    kind: TableKind
    hardware: str
    """As the table names it."""
    inputs: Any = None
    measured: dict[str, float] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    topology: Any = None
    error: str = ""
    """Why it cannot be predicted."""

    @cached_property
    def predictor(self) -> Predictor:
        return self.kind.predictor(self.inputs, self.topology, self.path.parent)

    def predict(self, topology: Topology | None = None) -> dict[str, float]:
        """Empty, with `error` set, if it cannot be done."""
        try:
            return {} if self.error else self.predictor.values(topology or self.topology)
        except InputError as error:
            self.error = str(error)
            return {}

    @property
    def section(self) -> str:
        section = self.kind.section(self.inputs) if self.inputs else ""
        return f"{section}, doubtful".lstrip(", ") if self.labels.get("doubt") else section

    @property
    def ran(self) -> bool | None:
        """Whether the job is reported to have fitted in memory."""
        return _FLAG.validate_python(self.labels["fits"]) if "fits" in self.labels else bool(self.measured) or None


def shipped_tables() -> list[Path]:
    return [path for name in (*KINDS, "field_runs") if (path := shipped("validation") / f"{name}.csv").exists()]


def read_rows(
    paths: Iterable[str | Path | ServingScenario],
    topology: TopologySource | None = None,
    hints: LogHints | None = None,
    overrides: Overrides = (),
) -> tuple[list[Row], list[str]]:
    """The rows of tables, logs, benchmark results and folders, and notes on reading them.

    `topology` takes the place of the hardware that rows name. In tables of several presets it takes only that of the
    preset it derives from. `overrides` change the scenarios of training logs and benchmarks. A serving scenario among
    `paths` says what the benchmarks ran on.
    """
    hints, changes = hints or LogHints(), changes_of(overrides)
    rows: list[Row] = []
    notes: list[str] = []
    files_of_note: dict[str, list[str]] = defaultdict(list)  # a sweep's files all have the same notes
    sources = [Path(each) if isinstance(each, str) else each for each in paths]
    deployed = only_scenario([each for each in sources if is_scenario(each)])
    on_cluster = with_cluster(changes, hints.gpus, topology)
    for given in (each for each in sources if isinstance(each, Path) and each is not deployed):
        for path in _files_in(given) if given.is_dir() else [given]:
            if is_bench_result(path):
                rows += _benchmark_rows(path, deployed, on_cluster, files_of_note)
            # A training log has no limit on its size, so none is taken from strangers.
            elif not given.is_dir() and not is_confined() and is_training_log(path):
                rows.append(logged_run_row(path, on_cluster, notes))
            else:
                rows += _read_file(path, hints, notes, skip_unknown=given.is_dir())
    if deployed and not any(row.kind is SCENARIO_BENCHMARK for row in rows):
        raise InputError(
            "a serving scenario holds no measurement. Give the result of `vllm bench serve` or `sglang.bench_serving` "
            "beside it."
        )
    if changes and not any(row.kind is SCENARIO_RUN or row.kind is SCENARIO_BENCHMARK for row in rows):
        raise InputError(
            "--set changes the scenario of a training log or a benchmark, and none is given. Leave it out."
        )
    check_work(rows)
    if not rows:
        raise InputError("the tables hold no rows. Add at least one under the header.")
    if topology is None and not any(row.hardware for row in rows):
        raise InputError(f"{rows[0].path}: {_NO_HARDWARE}")
    _find_hardware([row for row in rows if row.topology is None], None if topology is None else load_topology(topology))
    for note, (first, *others) in files_of_note.items():
        notes.append(f"{first}{f' and {len(others):,} more' if others else ''}: {note}")
    return rows, notes


def _files_in(folder: Path) -> list[Path]:
    if files := [path for path in sorted(folder.glob("*")) if path.suffix.lower() == ".csv" or is_bench_result(path)]:
        return files
    raise InputError(
        f"{folder} holds no .csv table or benchmark result. Give the folder that `moesim measure` wrote, or a file."
    )


def _benchmark_rows(
    path: Path, deployed: Deployed | None, changes: Mapping[str, Any], files_of_note: dict[str, list[str]]
) -> list[Row]:
    notes: list[str] = []
    rows = [
        Row(name, path, SCENARIO_BENCHMARK, scenario.topology.name, scenario, measured, {}, scenario.topology)
        for name, scenario, measured in read_benchmark(path, deployed, changes, notes)
    ]
    for note in dict.fromkeys(notes):
        files_of_note[note].append(path.name)
    return rows


def step_row(scenario: Scenario, step_time_s: float | str, topology: Topology) -> Row:
    try:
        measured = {"step_time_s": TypeAdapter(Positive).validate_python(step_time_s)}
    except ValidationError:
        raise InputError(
            f"{scenario.name}: the step time is {step_time_s!r}. Give seconds, as in run.yaml=12.5."
        ) from None
    return Row(
        scenario.name, scenario.path or scenario.folder, SCENARIO_RUN, topology.name, scenario, measured, {}, topology
    )


def logged_run_row(path: Path, changes: Mapping[str, Any], notes: list[str]) -> Row:
    run = read_log(path)
    found = run.imported(changes)
    notes += [f"{path.name}: {note}" for note in (*found.notes, *found.flag_notes())]
    measured = {name: value for name in SCENARIO_RUN.measured if (value := getattr(run, name))}
    scenario = found.scenario
    return Row(scenario.name, path, SCENARIO_RUN, scenario.topology.name, scenario, measured, {}, scenario.topology)


def _kind_of(header: list[str]) -> TableKind | None:
    """The kind whose required columns are all there, and that explains the most of them."""
    fitting = [kind for kind in KINDS.values() if not missing_columns(kind, header)]
    return max(fitting, key=lambda kind: len(known_columns(kind, header)), default=None)


def _read_file(path: Path, hints: LogHints, notes: list[str], skip_unknown: bool) -> list[Row]:
    if (table := read_table(path, lambda header: _kind_of(header) is not None)) and (kind := _kind_of(table.columns)):
        return [
            _row(path, kind, cells, line)
            for cells, line in zip(rows_by_field(path, kind, table), table.lines, strict=True)
        ]
    if is_nccl_log(read_text(path, MAX_TABLE_BYTES)):
        return _log_rows(path, hints, notes)
    if skip_unknown:
        notes.append(f"{path.name} is no kind of table that moesim predicts, and was passed over")
        return []
    advice = f"The kinds are {', '.join(KINDS)}; docs/calibration.md lists their columns."
    if near := read_table(path, lambda header: any(len(known_columns(kind, header)) > 1 for kind in KINDS.values())):
        kind = max(KINDS.values(), key=lambda kind: len(known_columns(kind, near.columns)))
        advice = f"As a table of {kind.name} it lacks the column(s) {', '.join(missing_columns(kind, near.columns))}."
    others = (
        " (give a training log to the command line)"
        if is_confined()
        else ", nor a training log or a benchmark's result"
    )
    raise InputError(f"{path} is neither a measured table nor an nccl-tests log{others}. {advice}")


def _log_rows(path: Path, hints: LogHints, notes: list[str]) -> list[Row]:
    log = read_nccl_log(path, *hints)
    notes += [f"{path.name}: {note}" for note in log.notes]
    rack = log.topology and load_topology(log.topology).nodes_per_domain > 1
    rows = []
    for at, each in enumerate(log.rows, 1):
        # A log tells nodes, not racks: nodes of a rack-scale system are taken to fill racks evenly.
        cells = each._asdict() | {"gpus_per_domain": 0 if rack else each.gpus_per_node, "topology": log.topology or ""}
        rows.append(_row(path, KINDS["collectives"], {name: str(cell) for name, cell in cells.items()}, at))
    return rows


def _row(path: Path, kind: TableKind, cells: Mapping[str, str], line: int) -> Row:
    named = cells.get("topology") or cells.get("gpu") or ("h800" if kind.name == "dualpipe_profile" else "")
    row = Row(cells.get("id") or f"{path.stem}:{line}", path, kind, named)
    for column in kind.measured:
        try:
            if cells.get(column) and (value := _NUMBER.validate_python(cells[column])) > 0:
                row.measured[column] = value
        except ValidationError:
            raise InputError(
                f"{path}, line {line}: {column} is {cells[column][:40]!r}. Give a positive number with no unit or "
                "thousands separator, or leave it empty."
            ) from None
    row.labels = {name: cells[name] for name in kind.labels if cells.get(name)}
    try:
        _FLAG.validate_python(row.labels.get("fits", True))
    except ValidationError:
        raise InputError(f"{path}, line {line}: fits is {cells['fits'][:40]!r}. Give true or false.") from None
    try:
        row.inputs = parse(kind.inputs, {name: cells[name] for name in kind.inputs.model_fields if cells.get(name)})
    except InputError as error:
        row.error = f"line {line}: {error}"
    return row


def _find_hardware(rows: list[Row], override: Topology | None) -> None:
    named = Counter(row.hardware.lower() for row in rows)
    selects = override is not None and len(named) > 1 and override.preset in named
    found: dict[tuple[str, Path], Topology] = {}
    for row in rows:
        if override and (not selects or row.hardware.lower() in (override.preset, "")):
            row.topology = override
            continue
        key = (row.hardware, row.path.parent)
        try:
            if not row.hardware:
                raise InputError(_NO_HARDWARE)
            row.topology = found[key] = found.get(key) or load_topology(*key)
        except InputError as error:
            row.error = row.error or str(error)
