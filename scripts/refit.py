"""Refits the shipped constants to validation/, and rewrites the intervals, the scores that CI holds, and the docs.

python scripts/refit.py              everything; about 15 minutes
python scripts/refit.py --page-only  docs/accuracy.md alone, from the stored cross-validation
"""

import json
import sys
from pathlib import Path

from accuracy_page import timed_runs, write_page

from moesim.accuracy.intervals import fit_interval
from moesim.accuracy.refit import refit
from moesim.accuracy.rows import read_rows
from moesim.accuracy.tables.runs import job_of
from moesim.accuracy.validate import report_row, validate
from moesim.base.documents import to_yaml
from moesim.hardware import constants
from moesim.results import confidence

VALIDATION = Path(__file__).parents[1] / "validation"
CROSS_VALIDATION_FILE = VALIDATION / "cross-validation.json"
DOCUMENTS_FILE = VALIDATION / "constant-documents.yaml"
GENERATED = "# Written by scripts/refit.py.\n"
KEPT = (
    *("id", "table", "section", "topology", "document", "doubt", "model", "measured", "error", "error_by_model"),
    *("tokens_per_s_per_gpu", "fits", "measured_fits", "exposures"),
)


def refit_everything() -> None:
    result = refit()
    constants.FITTED_FILE.write_text(GENERATED + to_yaml(result.constants))
    DOCUMENTS_FILE.write_text(GENERATED + to_yaml(result.documents))
    for cached in (constants.fitted, constants.resolve_constants):
        cached.cache_clear()

    rows, _ = read_rows([VALIDATION / "runs.csv", VALIDATION / "field_runs.csv"])
    for row, report in zip(rows, (each for each in result.cross_validated if each["table"] == "runs"), strict=True):
        report["exposures"] = report_row(row)["exposures"]  # a fold's constants would count as a calibration
    timed = [row for row in rows if "step_time_s" in row.measured and "doubt" not in row.labels]
    jobs = [job_of(row.inputs, row.topology, VALIDATION) for row in timed]
    measured = sorted({trait for job in jobs for trait in confidence.traits_of(job)})
    interval = fit_interval(timed_runs(result.cross_validated))
    confidence.CONFIDENCE_FILE.write_text(GENERATED + to_yaml({**interval, "measured": measured}))
    confidence.published.cache_clear()

    lines = [
        json.dumps(
            {key: _rounded(row[key]) for key in KEPT if key in row}
            | ({"plan": {"seq_len": row["plan"]["seq_len"]}} if "plan" in row else {})
        )
        for row in result.cross_validated
    ]
    CROSS_VALIDATION_FILE.write_text("[\n" + ",\n".join(lines) + "\n]\n")


def _rounded(value: object) -> object:
    if isinstance(value, dict):
        return {key: _rounded(each) for key, each in value.items()}
    return float(f"{value:.6g}") if isinstance(value, float) else value


if __name__ == "__main__":
    if "--page-only" not in sys.argv:
        refit_everything()
    write_page(json.loads(CROSS_VALIDATION_FILE.read_text()), validate())
