"""Refits the constants of whole serving runs, and rewrites their intervals and docs/serving-accuracy.md.

python scripts/refit_serving.py              everything; about 10 minutes
python scripts/refit_serving.py --page-only  the page alone, from the stored cross-validation
"""

import json
import sys
from pathlib import Path

import numpy as np
from accuracy_page import markdown

from moesim.accuracy.refit import shipped_free
from moesim.accuracy.refit_serving import FOLDS, is_small, refit_serving
from moesim.accuracy.tables.serving import MEASURED, scenario_of
from moesim.base.documents import to_yaml
from moesim.hardware import constants
from moesim.results.serving.confidence import CONFIDENCE_FILE, interval_class, traits_of
from moesim.serve.service import Service

ROOT = Path(__file__).parents[1]
ERRORS_FILE = ROOT / "validation/serving-cross-validation.json"
GENERATED = "# Written by scripts/refit.py and scripts/refit_serving.py.\n"
HEADLINES = {
    "tpot_ms": "TPOT",
    "tokens_per_s_per_gpu": "Throughput",
    "ttft_ms": "TTFT",
    "ttft_median_ms": "Median TTFT",
}
INTERVAL_FOLDS = "GPU and engine"
TAIL = 0.025  # with 5%, too few runs of a left-out GPU and engine fall inside


def ratios_of(runs: list[dict], column: str) -> list[float]:
    """Of measured to predicted, at either end of the interval."""
    ratios = [1 / (1 + run["errors"][INTERVAL_FOLDS][column]) for run in runs if column in run["errors"]["model"]]
    return [round(float(each), 3) for each in np.quantile(ratios, (TAIL, 1 - TAIL))]


def refit_everything() -> None:
    result, runs, traits = refit_serving(), [], set()
    constants.FITTED_FILE.write_text(GENERATED + to_yaml(constants.fitted() | result.constants))
    for at, row in enumerate(result.rows):
        service = Service(scenario_of(row.inputs, row.topology, row.path.parent))
        traits.update(() if "doubt" in row.labels else traits_of(service))
        errors = {name: result.cross_validated[name][at]["error"] for name in FOLDS}
        runs.append(
            {"id": row.id, "suite": row.inputs.suite, "group": f"{row.hardware} {row.inputs.engine}"}
            | {"class": interval_class(service), "doubt": "doubt" in row.labels, "fitted": is_small(row)}
            | {"errors": {name: {key: round(value, 4) for key, value in each.items()} for name, each in errors.items()}}
        )
    ERRORS_FILE.write_text("[\n" + ",\n".join(map(json.dumps, runs)) + "\n]\n")
    sound = [run for run in runs if not run["doubt"]]
    ratios = {
        kind: {column: ratios_of([run for run in sound if run["class"] == kind], column) for column in MEASURED}
        for kind in sorted({run["class"] for run in sound})
    }
    CONFIDENCE_FILE.write_text(GENERATED + to_yaml({"ratios": ratios, "measured": sorted(traits)}))


def _errors(runs: list[dict], folds: str, column: str) -> np.ndarray:
    return np.array([run["errors"][folds][column] for run in runs if column in run["errors"][folds]])


def _scores(every_run: list[dict], runs: list[dict]) -> str:
    rows = []
    for column, name in HEADLINES.items():
        by_model, errors = (_errors(runs, folds, column) for folds in FOLDS)
        sizes, doubtful = np.abs(errors), np.abs(_errors(every_run, INTERVAL_FOLDS, column))
        figures = (np.median(sizes), np.quantile(sizes, 0.9), doubtful.mean())
        means = (f"**{np.abs(each).mean():.1%}**" for each in (by_model, errors))
        rows.append([name, str(len(errors)), *means, f"{errors.mean():+.1%}", *(f"{each:.1%}" for each in figures)])
    headers = ["", "Runs", "By model: mean", "By GPU and engine: mean", "Bias", "Median", "90th percentile"]
    return markdown([*headers, "With doubtful runs"], rows)


def _suites(runs: list[dict]) -> str:
    rows = []
    for suite in dict.fromkeys(run["suite"] for run in runs):
        own = [run for run in runs if run["suite"] == suite]
        errors = (_errors(own, INTERVAL_FOLDS, column) for column in HEADLINES)
        rows.append(
            [f"`{suite}`", str(len(own)), *(f"{np.abs(each).mean():.0%}" if len(each) else "" for each in errors)]
        )
    return markdown(["Suite", "Runs", *HEADLINES.values()], rows)


def _intervals(runs: list[dict]) -> str:
    rows = []
    for column, name in HEADLINES.items():
        own, inside = [run for run in runs if column in run["errors"]["model"]], []
        for run in own:
            others = [each for each in own if each["class"] == run["class"] and each["group"] != run["group"]]
            low, high = ratios_of(others, column)
            inside.append(low <= 1 / (1 + run["errors"][INTERVAL_FOLDS][column]) <= high)
        ends = (ratios_of([run for run in own if run["class"] == kind], column) for kind in ("one pool", "two pools"))
        rows.append([name, *(f"{low - 1:+.0%} to {high - 1:+.0%}" for low, high in ends), f"{np.mean(inside):.0%}"])
    return markdown(["", "One pool", "Two pools", "Inside"], rows)


def write_page() -> None:
    every_run = json.loads(ERRORS_FILE.read_text())
    runs = [run for run in every_run if not run["doubt"]]
    page = (
        Path(__file__)
        .with_name("serving_accuracy.md")
        .read_text()
        .format(
            runs=len(every_run),
            doubtful=len(every_run) - len(runs),
            fitted=sum(run["fitted"] for run in runs),
            constants=len(shipped_free("serving_runs")),
            scores=_scores(every_run, runs),
            suites=_suites(runs),
            intervals=_intervals(runs),
        )
    )
    (ROOT / "docs/serving-accuracy.md").write_text(page)


if __name__ == "__main__":
    if "--page-only" not in sys.argv:
        refit_everything()
    write_page()
