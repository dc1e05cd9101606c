"""`validate`: predicts every row of measured tables, and scores the predictions."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from moesim.accuracy.rows import LogHints, Row, read_rows, shipped_tables
from moesim.hardware.topology import Topology, TopologySource
from moesim.scenario.overrides import Overrides

if TYPE_CHECKING:
    import pandas as pd

Progress = Callable[[int, int], None]
Tables = Iterable[str | Path] | str | Path
CLEAR_DIFFERENCE = 1.1
NAMED_RUNS = 6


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
        """Each caveat once, with the runs that it applies to."""
        ids = defaultdict(list)
        for row in self.rows:
            for caveat in row.get("caveats", ()):
                ids[caveat].append(row["id"])
        return [
            f"Caveat for {', '.join(names[:NAMED_RUNS])}"
            + (f" and {len(names) - NAMED_RUNS} more" if names[NAMED_RUNS:] else "")
            + f": {caveat}"
            for caveat, names in ids.items()
        ]

    @property
    def summary(self) -> dict[str, Any]:
        summary: dict[str, Any] = {"rows": len(self.rows), "unpredicted": len(self.unpredicted)}
        summary["scores"] = [asdict(score) for score in self.scores]
        if runs := [row for row in self.rows if "fits" in row]:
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


def as_paths(tables: Tables) -> list[Path]:
    return [Path(tables)] if isinstance(tables, str | Path) else [Path(table) for table in tables]


def validate(
    tables: Tables = (),
    topology: TopologySource | None = None,
    hints: LogHints | None = None,
    progress: Progress | None = None,
    overrides: Overrides = (),
) -> Validation:
    """With no tables, the shipped ones. `overrides` change the scenarios of training logs, as `--set` does."""
    rows, notes = read_rows(as_paths(tables) or shipped_tables(), topology, hints, overrides)
    reports = []
    for row in rows:
        reports.append(report_row(row))
        if progress:
            progress(len(reports), len(rows))
    return Validation(reports, score(reports), notes)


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
