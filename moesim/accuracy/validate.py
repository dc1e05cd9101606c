"""`validate`: predicts every row of measured tables, and scores the predictions."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain, combinations
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from moesim.accuracy.rows import LogHints, Row, read_rows, shipped_tables
from moesim.base.files import is_confined
from moesim.hardware.topology import Topology, TopologySource
from moesim.scenario.overrides import Overrides
from moesim.scenario.serving import ServingScenario
from moesim.search.workers import run_locally

if TYPE_CHECKING:
    import pandas as pd

Progress = Callable[[int, int], None]
Tables = Iterable[str | Path | ServingScenario] | str | Path | ServingScenario
CLEAR_DIFFERENCE = 1.1
NAMED_RUNS = 6
MOST_ALIKE_CAVEATS = 3


@dataclass(frozen=True)
class Score:
    """Errors are |predicted / measured - 1|. A measurement that could not be predicted counts as 1."""

    table: str
    section: str
    column: str
    rows: int
    unpredicted: int
    mean_error: float
    p90_error: float
    worst_error: float
    bias: float
    """The mean signed error of the predicted rows."""

    @property
    def name(self) -> str:
        return f"{self.table}{f' ({self.section})' if self.section else ''} {self.column}"


@dataclass(frozen=True)
class Validation:
    rows: list[dict[str, Any]]
    """Each has `id`, `table`, `predicted`, `measured` and `error`, or a `reason` where nothing could be predicted."""
    scores: list[Score]
    notes: list[str]

    @property
    def unpredicted(self) -> list[dict[str, Any]]:
        return [row for row in self.rows if "reason" in row]

    def caveat_lines(self) -> list[str]:
        """Each caveat once, with the runs that it applies to. Of many that differ only in figures, the first."""
        alike: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for row in self.rows:
            for caveat in row.get("caveats", ()):
                alike[re.sub(r"\b\d[\d,.]*\b", "", caveat)][caveat].append(row["id"])
        lines = []
        for ids in alike.values():
            if len(ids) > MOST_ALIKE_CAVEATS:
                (caveat, names), count = next(iter(ids.items())), sum(map(len, ids.values()))
                lines.append(f"Caveat for {names[0]}, and with other figures for {count - 1} more: {caveat}")
            else:
                lines += [f"Caveat for {named(names)}: {caveat}" for caveat, names in ids.items()]
        return lines

    def serving_lines(self) -> list[str]:
        served = self.summary.get("serving_runs")
        if not served or not served["measured"]:
            return []
        counts = [
            f"{served['inside_interval'][name]} of {count} for {name}" for name, count in served["measured"].items()
        ]
        return [f"Serving runs inside their 90% interval: {', '.join(counts)}."]

    @property
    def summary(self) -> dict[str, Any]:
        summary: dict[str, Any] = {"rows": len(self.rows), "unpredicted": len(self.unpredicted)}
        summary["scores"] = [asdict(score) for score in self.scores]
        if served := [row for row in self.rows if "intervals" in row]:
            summary["serving_runs"] = serving_summary(served)
        if runs := [row for row in self.rows if "step_time_interval_s" in row]:
            timed = [row for row in runs if "step_time_s" in row["measured"]]
            pairs = ordered_pairs(timed)
            summary["runs"] = {
                "predicted_not_to_fit": [row["id"] for row in runs if not row["fits"]],
                **memory_verdicts(runs),
                "timed": len(timed),
                "inside_interval": sum(
                    low <= row["measured"]["step_time_s"] <= high
                    for row in timed
                    for low, high in [row["step_time_interval_s"]]
                ),
                "pairs": len(pairs),
                "pairs_in_order": sum(pairs),
            }
        return summary

    def to_dict(self) -> dict[str, Any]:
        return {"rows": self.rows, "summary": self.summary, "notes": self.notes}

    def table(self) -> "pd.DataFrame":
        """A line for each predicted or measured cell."""
        import pandas as pd

        return pd.DataFrame(
            {name: row.get(name, "") for name in ("id", "table", "section", "topology", "reason")}
            | {"column": column}
            | {name: row[name].get(column, np.nan) for name in ("measured", "predicted", "error")}
            for row in self.rows
            for column in row["predicted"] | row["measured"] or [""]
        )


def named(ids: Sequence[str]) -> str:
    return ", ".join(ids[:NAMED_RUNS]) + (f" and {len(ids) - NAMED_RUNS} more" if ids[NAMED_RUNS:] else "")


def as_sources(tables: Tables) -> list[Path | ServingScenario]:
    given = [tables] if isinstance(tables, str | Path | ServingScenario) else tables
    return [each if isinstance(each, ServingScenario) else Path(each) for each in given]


def validate(
    tables: Tables = (),
    topology: TopologySource | None = None,
    hints: LogHints | None = None,
    progress: Progress | None = None,
    overrides: Overrides = (),
) -> Validation:
    """With no tables, the shipped ones. `overrides` change the scenarios of logs and benchmarks, as `--set` does."""
    rows, notes = read_rows(as_sources(tables) or shipped_tables(), topology, hints, overrides)
    # Only serving runs repay other processes: a training run shares much with the last, and a kernel takes no time.
    served = [(at, replace(row)) for at, row in enumerate(rows) if row.kind.name == "serving_runs"]
    others = (each for each in enumerate(rows) if each[1].kind.name != "serving_runs")
    found: dict[int, dict[str, Any]] = {}
    for at, report in chain(map(_numbered, others), run_locally(_numbered, served, 1 if is_confined() else None)):
        found[at] = report
        if progress:
            progress(len(found), len(rows))
    reports = [found[at] for at in range(len(rows))]
    return Validation(reports, score(reports), notes)


def _numbered(job: tuple[int, Row]) -> tuple[int, dict[str, Any]]:
    return job[0], report_row(job[1])


def report_row(row: Row, topology: Topology | None = None, details: bool = True) -> dict[str, Any]:
    predicted = row.predict(topology)
    report: dict[str, Any] = {
        "id": row.id,
        "table": row.kind.name,
        "section": row.section,
        "topology": row.hardware,
        "predicted": predicted,
        "measured": row.measured,
        "error": {
            column: predicted[column] / value - 1 for column, value in row.measured.items() if column in predicted
        },
    }
    report |= {name: row.labels[name] for name in ("document", "doubt") if name in row.labels}
    if row.kind.name == "runs" and row.ran is not None:
        report["measured_fits"] = row.ran
    if row.error:
        return report | {"reason": row.error}
    return report | (row.predictor.details(topology or row.topology) if details and row.predictor.details else {})


def score(reports: Sequence[dict[str, Any]]) -> list[Score]:
    errors: dict[tuple[str, str, str], list[float]] = defaultdict(list)
    for report in reports:
        for column in report["measured"]:
            errors[report["table"], report["section"], column].append(report["error"].get(column, np.nan))
    scores = []
    for key, values in errors.items():
        signed = np.array(values)
        missed = np.isnan(signed)
        sizes = np.where(missed, 1, np.abs(signed))
        figures = (sizes.mean(), np.quantile(sizes, 0.9), sizes.max(), 0 if missed.all() else signed[~missed].mean())
        scores.append(Score(*key, len(values), int(missed.sum()), *map(float, figures)))
    return scores


def serving_summary(runs: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """For each figure, how many runs measured it and how many fall inside. One with no prediction falls outside."""
    inside = defaultdict(list)
    for run in runs:
        for column, value in run["measured"].items():
            low, high = run["intervals"].get(column, (0, 0))
            inside[column].append(bool(low <= value <= high))
    return {
        "predicted_not_to_fit": [run["id"] for run in runs if not run["fits"]],
        "overloaded": [run["id"] for run in runs if run["overloaded"]],
        "measured": {column: len(each) for column, each in inside.items()},
        "inside_interval": {column: sum(each) for column, each in inside.items()},
    }


def memory_verdicts(runs: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Of the runs that ran out of memory, those that were missed; of the others, those wrongly said not to fit."""
    known = [run for run in runs if "measured_fits" in run and "doubt" not in run]
    failed, ran = ([run for run in known if run["measured_fits"] == outcome] for outcome in (False, True))
    return {
        "out_of_memory": len(failed),
        "missed_failures": [run["id"] for run in failed if run["fits"]],
        "ran": len(ran),
        "false_alarms": [run["id"] for run in ran if not run["fits"]],
    }


def ordered_pairs(runs: Sequence[dict[str, Any]]) -> list[bool]:
    """For comparable runs whose measured throughput per GPU clearly differs: is the faster one predicted faster?"""
    families = defaultdict(list)
    for run in runs:
        predicted = run["tokens_per_s_per_gpu"]
        families[run["model"], run["topology"], run["plan"]["seq_len"]].append(
            (predicted * (1 + run["error"]["step_time_s"]), predicted)
        )
    pairs = (pair for family in families.values() for pair in combinations(sorted(family), 2))
    return [fast[1] > slow[1] for slow, fast in pairs if fast[0] > CLEAR_DIFFERENCE * slow[0]]
