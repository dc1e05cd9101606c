"""`calibrate`: fits a topology's constants to a user's own measurements, from the bottom up."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from moesim.accuracy.fit import fitted_columns, with_constants
from moesim.accuracy.free import fitted_values, free_constants, leaves_its_domain
from moesim.accuracy.rows import LogHints, Row, read_rows, step_row
from moesim.accuracy.steps import timed_step, unexplained_of, with_stored_steps
from moesim.accuracy.tables import KINDS
from moesim.accuracy.tables.network import SMALL
from moesim.accuracy.tables.runs import SCENARIO_RUN
from moesim.accuracy.validate import Progress, Score, Tables, as_sources, named, report_row, score
from moesim.accuracy.work import check_fitted_work
from moesim.base.documents import to_yaml
from moesim.base.errors import InputError
from moesim.base.files import check_output, noting_reads, write_text
from moesim.hardware.topology import Topology, TopologySource, load_topology
from moesim.hardware.unexplained import MAX_MEASURED_RUNS, Unexplained
from moesim.interop.bench_results import is_bench_result
from moesim.interop.logs import is_training_log
from moesim.results.simulate import ScenarioSource
from moesim.scenario.either import as_any_scenario
from moesim.scenario.overrides import Overrides, apply_changes, changes_of
from moesim.scenario.scenario import Scenario
from moesim.scenario.serving import ServingScenario

CAUSE_MEASURED_BY = {"gemm": "kernels", "gemm_by_gpu": "kernels", "launch": "host"}
SMALLEST_CHANGE = 0.002
POOR_FIT = 0.2
FAILED_FIT = 2  # the mean factor between a file's measurements and their predictions after the fit
FAILED_CPU_FIT = 20  # the kernel model is a GPU's, and only roughly suits a CPU
PLAUSIBLE_RATIO = (0.4, 6)  # of a measured step to its prediction


@dataclass(frozen=True)
class Calibration:
    topology: Topology
    changes: dict[str, tuple[float, float]]
    """Each constant that moved, before and after."""
    before: list[Score]
    after: list[Score]
    """On the rows that were given, so it flatters the fit."""
    notes: list[str]
    inputs: list[Path] = field(repr=False)

    def to_yaml(self) -> str:
        """A topology file that stands alone, or on a preset."""
        fields = self.topology.model_dump(mode="json", exclude={"name", "preset", "version"}, exclude_none=True)
        if preset := self.topology.preset:
            changed = self.topology.changes_from(load_topology(preset))
            fields = {"base": preset} | {name: value for name, value in changed.items() if name in fields}
        return "# Written by moesim calibrate. Name this file as a scenario's topology.\n" + to_yaml(
            {"version": 1, **fields}
        )

    def write(self, path: str | Path) -> None:
        write_text(Path(path), self.to_yaml(), self.inputs)

    def to_dict(self) -> dict[str, Any]:
        return {
            "constants": {key: {"before": old, "after": new} for key, (old, new) in self.changes.items()},
            "before": [asdict(each) for each in self.before],
            "after": [asdict(each) for each in self.after],
            "unexplained": self.topology.model_dump(mode="json")["unexplained"],
            "notes": self.notes,
        }


def calibrate(
    tables: Tables = (),
    output: str | Path | None = None,
    topology: TopologySource | None = None,
    hints: LogHints | None = None,
    progress: Progress | None = None,
    steps: Iterable[tuple[ScenarioSource, float | str]] = (),
    overrides: Overrides = (),
) -> Calibration:
    """`steps` are scenarios with their measured step times in seconds. `overrides` change those, and the
    scenarios of logs and benchmarks.

    Start from `topology`, or else from that of the first scenario, or else from the hardware that most rows name.
    """
    timed, typed = [(_trained(scenario), seconds) for scenario, seconds in steps], changes_of(overrides)
    if typed:
        timed = [(scenario.override(typed), seconds) for scenario, seconds in timed]
    if not (sources := as_sources(tables)) and not timed:
        raise InputError(
            "there is nothing to fit. Give a log, a table, a benchmark's result, or --step SCENARIO=SECONDS."
        )
    if not topology and len({scenario.topology for scenario, _ in timed}) > 1:
        raise InputError("the scenarios name different topologies, and a file describes one. Give --topology.")
    with noting_reads() as inputs:
        start = timed[0][0].topology if timed else None
        if topology:
            start = load_topology(apply_changes({"topology": topology}, typed)["topology"])
        paths = [each for each in sources if isinstance(each, Path)]
        has_scenario = (path.is_file() and (is_bench_result(path) or is_training_log(path)) for path in paths)
        for_files = typed if not timed or any(has_scenario) else {}
        every_row, notes = read_rows(sources, start, hints, for_files) if sources else ([], [])
    every_row += [step_row(scenario, seconds, start or scenario.topology) for scenario, seconds in timed]
    scenarios = [row.inputs for row in every_row if isinstance(row.inputs, Scenario | ServingScenario)]
    inputs += [path for scenario in scenarios for path in scenario.input_files()] + paths
    if output:
        check_output(Path(output), inputs)
    usable = [row for row in every_row if fitted_columns(row)]
    if not usable:
        raise InputError(f"no row can be fitted. {_why_not(every_row)}")
    base = start or Counter(row.topology for row in usable).most_common(1)[0][0]
    rows = [row for row in every_row if row.topology == base]
    if others := Counter(row.hardware for row in every_row if row.topology not in (base, None)):
        counts = ", ".join(f"{count} on {name}" for name, count in others.items())
        notes.append(
            f"a file describes one cluster, here {base.name}; rows skipped: {counts}. --topology chooses another"
        )
    check_fitted_work(rows)
    first_reports = [report_row(row, details=row.kind.name == "serving_runs") for row in rows]
    before = score(first_reports)
    notes += [f"{row.id} was skipped: {row.error}" for row in every_row if row.error]
    if not any(map(fitted_columns, rows)):
        raise InputError(f"no row can be fitted. {_why_not(rows)}")

    _check_step_times(rows)
    _check_token_times(rows, first_reports)
    notes += _cautions(rows, base)
    if crowded := [report["id"] for report in first_reports if report.get("fits") is False]:
        notes.append(f"{named(crowded)} ran, but would not fit as described: check the GPUs, weights and degrees")

    changes: dict[str, tuple[float, float]] = {}
    benchmarked: set[str] = set()
    for done, table in enumerate(KINDS, 1):
        own = [row for row in rows if row.kind.name == table and set(fitted_columns(row)) - {"step_time_s"}]
        if free := [each for each in free_constants(table, own, base) if each.key not in benchmarked]:
            values = fitted_values(table, own, free, {key: new for key, (_, new) in changes.items()})
            moved = [each for each in free if abs(values.get(each.key, each.prior) / each.prior - 1) > SMALLEST_CHANGE]
            changes |= {each.key: (each.prior, float(f"{values[each.key]:.4g}")) for each in moved}
            benchmarked |= {each.key for each in moved}
        if progress:
            progress(done, len(KINDS))
    calibrated = with_constants(base, {key: new for key, (_, new) in changes.items()})
    calibrated = calibrated.model_copy(update={"unexplained": _unexplained(rows, calibrated, notes)})
    reports = [report_row(row, calibrated, details=False) for row in rows]
    _check_fit(rows, reports, FAILED_CPU_FIT if base.generation == "cpu" else FAILED_FIT)
    after = score(reports)
    notes += [
        f"{each.name} is still {each.mean_error:.0%} off: check for noisy rows, or the wrong topology"
        for each in after
        if each.mean_error > POOR_FIT and each.section != SMALL
    ]
    calibration = Calibration(calibrated, changes, before, after, notes, sorted(set(inputs)))
    if output:
        calibration.write(output)
    return calibration


def _trained(source: ScenarioSource) -> Scenario:
    if isinstance(scenario := as_any_scenario(source), ServingScenario):
        raise InputError(
            f"--step takes the time of a training step, and {scenario.name} is a serving scenario. Name it among the "
            "files instead, beside the result of `vllm bench serve` or `sglang.bench_serving`."
        )
    return scenario


def _timed_runs(rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if "step_time_s" in fitted_columns(row)]


def _unexplained(rows: Sequence[Row], calibrated: Topology, notes: list[str]) -> Unexplained | None:
    """What the fitted constants leave of these steps, and of those that an earlier calibration held."""
    earlier, plain = calibrated.unexplained, calibrated.model_copy(update={"unexplained": None})
    runs = _timed_runs(rows)
    if (count := len(runs) + len(earlier.runs if earlier else ())) > MAX_MEASURED_RUNS:
        raise InputError(f"{count:,} step times are over the limit of {MAX_MEASURED_RUNS}. Give one for each plan.")
    timed = [timed_step(row, plain) for row in runs]
    benchmarked = {cause for row in rows if fitted_columns(row) and (cause := _cause_measured_by(row, plain))}
    if earlier:
        timed = with_stored_steps(timed, earlier, plain, notes)
        benchmarked |= set(earlier.benchmarked)
    return unexplained_of(timed, benchmarked) if timed else None


def _cause_measured_by(row: Row, base: Topology) -> str | None:
    if row.kind.name == "collectives" and row.section != SMALL:
        return "fabric" if leaves_its_domain(row, base) else "nvlink"
    return CAUSE_MEASURED_BY.get(row.kind.name)


def _check_step_times(rows: Sequence[Row]) -> None:
    for row in _timed_runs(rows):
        measured_s, predicted_s = row.measured["step_time_s"], row.predict()["step_time_s"]
        if not PLAUSIBLE_RATIO[0] < measured_s / predicted_s < PLAUSIBLE_RATIO[1]:
            raise InputError(
                f"{row.id}: a step of {measured_s:g} s is too far from the predicted {predicted_s:.3g} s to be "
                "explained. Give seconds (Megatron logs milliseconds), and check the batch, GPUs and topology."
            )


def _check_token_times(rows: Sequence[Row], reports: Sequence[dict[str, Any]]) -> None:
    """The constants of serving could make up for a wrong unit or deployment, so it is caught before the fit."""
    ratios = defaultdict(list)
    for row, report in zip(rows, reports, strict=True):
        for column, sign in (("tpot_ms", -1), ("tokens_per_s_per_gpu", 1)):
            if column in fitted_columns(row) and column in report["error"]:
                ratios[row.path, column].append((1 + report["error"][column]) ** sign)
    for (path, column), own in ratios.items():
        if not PLAUSIBLE_RATIO[0] < (slowdown := float(np.median(own))) < PLAUSIBLE_RATIO[1]:
            raise InputError(
                f"{path}: by {column}, its runs are {max(slowdown, 1 / slowdown):,.1f} times "
                f"{'slower' if slowdown > 1 else 'faster'} than predicted, which is too far to be explained. Check the "
                "units, the model, the GPUs and the deployment."
            )


def _check_fit(rows: Sequence[Row], reports: Sequence[dict[str, Any]], limit: float) -> None:
    """Each file and section stands alone, so that many good rows cannot hide a bad log."""
    groups = defaultdict(list)
    for row, report in zip(rows, reports, strict=True):
        steady = [column for column in fitted_columns(row) if column not in row.kind.noisier]
        for column in filter(report["predicted"].get, steady):
            groups[row.path, row.section].append((report["predicted"][column] / row.measured[column], row, column))
    for (path, section), cells in groups.items():
        ratios = np.array([ratio for ratio, _, _ in cells])
        misses = np.abs(np.log(ratios))
        # Noise makes a few rows slow, which the first mean forgives. Nothing makes one far too fast.
        if (factor := max(np.exp(misses.mean()), ratios.mean())) > limit:
            ratio, row, column = cells[misses.argmax()]
            raise InputError(
                f"{path}: after the fit its rows{f' ({section})' if section else ''} are still off by a factor of "
                f"{factor:,.1f} on average, so nothing was written. The worst is {row.id}, whose {column} is "
                f"{row.measured[column]:g} against a predicted {ratio * row.measured[column]:.4g}. Check the units and "
                "the topology, and remove any rows that were disturbed."
            )


def _cautions(rows: Sequence[Row], base: Topology) -> list[str]:
    notes = []
    spread = [row.inputs for row in rows if row.kind.name == "collectives" and row.inputs]
    sizes = {each.gpus_per_domain for each in spread if each.gpus > each.gpus_per_domain > 0}
    if sizes and max(sizes) < base.gpus_per_node:
        notes.append(
            f"the collectives used {max(sizes)} GPUs a node, taken as part of {base.name}'s {base.gpus_per_node}. "
            "If your nodes are smaller, give --topology a file with their gpus_per_node and nics_per_node"
        )
    return notes


def _why_not(rows: Sequence[Row]) -> str:
    if failed := next((row for row in rows if row.error), None):
        return f"{failed.id}: {failed.error}"
    if all(row.kind is SCENARIO_RUN for row in rows):
        return f"{rows[0].path} holds no steady step time. Give a log with more steps."
    if not any(row.measured for row in rows):
        return f"Fill in a measured column: {' or '.join(rows[0].kind.measured)}."
    return "Layers and measured steps test a calibration. Give kernels, collectives or your own training runs too."
