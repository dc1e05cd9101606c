"""Refits the shipped constants to validation/, and rewrites the intervals, the scores that CI holds, and the docs.

python scripts/refit.py              everything; some minutes
python scripts/refit.py --page-only  docs/accuracy.md alone, from the stored cross-validation
"""

import json
import sys
from pathlib import Path

import numpy as np
from accuracy_page import write_page

from moesim.accuracy.refit import refit
from moesim.accuracy.rows import read_rows
from moesim.accuracy.runs import tuned_step, written_scenario
from moesim.accuracy.validate import validate
from moesim.base.documents import to_yaml
from moesim.hardware import constants
from moesim.results import confidence

VALIDATION = Path(__file__).parents[1] / "validation"
CROSS_VALIDATION_FILE = VALIDATION / "cross-validation.json"
GENERATED = "# Written by scripts/refit.py.\n"


def refit_everything() -> None:
    result = refit()
    constants.FITTED_FILE.write_text(GENERATED + to_yaml(result.constants))
    for cached in (constants.fitted, constants.resolve_constants):
        cached.cache_clear()

    runs = [row for row in result.cross_validated if row["table"] == "runs"]
    half_width = np.quantile([abs(np.log1p(row["error"]["step_time_s"])) for row in runs], 0.9)
    rows, _ = read_rows([VALIDATION / "runs.csv"])
    jobs = [tuned_step(written_scenario(row.inputs, row.topology, VALIDATION), {}).job for row in rows]
    measured = sorted({trait for job in jobs for trait in confidence.traits_of(job)})
    confidence.CONFIDENCE_FILE.write_text(
        GENERATED + to_yaml({"half_width": round(float(half_width), 4), "measured": measured})
    )
    confidence.published.cache_clear()

    kept = ("id", "table", "section", "topology", "model", "measured", "error", "tokens_per_s_per_gpu", "fits")
    lines = [
        json.dumps(
            {key: _rounded(row[key]) for key in kept if key in row}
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
