"""Writes docs/accuracy.md and its plot."""

import json
import re
from collections import defaultdict
from fnmatch import fnmatch
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import moesim
from moesim.accuracy.intervals import cross_validated_intervals
from moesim.accuracy.refit import shipped_free
from moesim.accuracy.report import COLOURS
from moesim.accuracy.tables import KINDS
from moesim.accuracy.validate import Validation, memory_verdicts, ordered_pairs, score
from moesim.base.documents import read_document
from moesim.hardware.constants import declared, fitted, priors
from moesim.results.confidence import published

ROOT = Path(__file__).parents[1]
TEMPLATE, PAGE = ROOT / "scripts/accuracy_page.md", ROOT / "docs/accuracy.md"
ONE_RUN_FILE = ROOT / "validation/one-run-calibration.json"
ONE_RUN_SECTION = re.compile(r"^### After calibrating on one run$.*?(?=^#)", re.DOTALL | re.MULTILINE)
SECTIONS = ("field", "hybrid", "fine-tuning", "cluster", "one-node")
WORST_RUNS = 14
# Table 4 of arXiv:2505.09343, with the actions of ours that each figure covers.
DEEPSEEK_STEP = {
    "1F": (1.13, ["F"]),
    "bubble": (2.06, ["bubble"]),
    "1B": (1.99, ["B", "BW"]),
    "1W": (0.48, ["W"]),
    "1F1B": (13.95, ["F&B"]),
    "optimizer": (0.29, ["optimizer"]),
}


def markdown(headers: list[str], rows: list[list[str]]) -> str:
    return "\n".join("| " + " | ".join(cells) + " |" for cells in [headers, ["---"] * len(headers), *rows])


def timed_runs(cross_validated: list[dict]) -> list[dict]:
    return [row for row in cross_validated if "step_time_s" in row["error"] and "doubt" not in row]


def _scores(cross_validated: list[dict], validation: Validation) -> str:
    shipped = {each.name: each for each in validation.scores}
    rows = []
    for each in score(cross_validated):
        if each.table not in ("dualpipe_profile", "runs"):
            figures = (each.mean_error, each.p90_error, shipped[each.name].mean_error)
            rows.append([each.name, str(each.rows), *(f"{figure:.1%}" for figure in figures)])
    headers = ["Table and column", "Rows", "Cross-validated: mean", "Cross-validated: 90th percentile", "Shipped: mean"]
    return markdown(headers, rows)


def _run_scores(runs: list[dict], validation: Validation) -> str:
    shipped = {each.name: each for each in validation.scores}
    by_model = {each.name: each for each in score([run | {"error": run["error_by_model"]} for run in runs])}
    rows = []
    for each in sorted(score(runs), key=lambda each: (each.column != "step_time_s", SECTIONS.index(each.section))):
        figures = (each.p90_error, by_model[each.name].mean_error, shipped[each.name].mean_error)
        cells = [f"**{each.mean_error:.1%}**", f"{each.bias:+.1%}", *(f"{figure:.1%}" for figure in figures)]
        rows.append([f"{each.section} `{each.column}`", str(each.rows), *cells])
    headers = ["Runs", "Rows", "By document: mean", "Bias", "90th percentile", "By model: mean", "Shipped: mean"]
    return markdown(headers, rows)


def _intervals(runs: list[dict]) -> str:
    low, high = cross_validated_intervals(runs).T
    real = np.array([1 / (1 + run["error"]["step_time_s"]) for run in runs])
    rows = []
    for section in SECTIONS:
        own = np.array([run["section"] == section for run in runs])
        typical = f"{np.median(low[own]) - 1:+.0%} to {np.median(high[own]) - 1:+.0%}"
        rows.append([section, f"{np.mean(((low <= real) & (real <= high))[own]):.0%}", typical])
    return markdown(["Runs", "Inside", "Median interval"], rows)


def _one_run_figures() -> dict[str, str]:
    runs, rows = json.loads(ONE_RUN_FILE.read_text()), []
    groups = {"used to choose the method": (False,), "set aside": (True,), "**all**": (False, True)}
    for name, wanted in groups.items():
        own = [run for run in runs if run["set_aside"] in wanted]
        errors = [np.abs([run[column] for run in own]) for column in ("uncalibrated", "scaled", "calibrated")]
        inside = np.mean([run["low"] <= 1 / (1 + run["calibrated"]) - 1 <= run["high"] for run in own])
        low, high = (np.median([run[end] for run in own]) for end in ("low", "high"))
        cells = [f"{each.mean():.1%} ({np.median(each):.1%})" for each in errors]
        counts = [f"{name}: {len({run['document'] for run in own})}", str(len(own))]
        rows.append([*counts, *cells, f"{inside:.0%}", f"{low:+.0%} to {high:+.0%}"])
    ratios = defaultdict(list)
    for run in runs:
        ratios[run["document"]].append(1 + run["uncalibrated"])
    # The mean error is least at a factor that makes one of the runs exact.
    least = sum(np.abs(np.divide.outer(own, own) - 1).sum(0).min() for own in ratios.values())
    headers = ["Documents", "Runs", "Uncalibrated", "Scaled", "Calibrated", "Inside the interval", "Median interval"]
    return {"one_run": markdown(headers, rows), "best_factor": f"{least / len(runs):.1%}"}


def write_one_run_section() -> None:
    section = ONE_RUN_SECTION.findall(TEMPLATE.read_text())[0].format(**_one_run_figures())
    PAGE.write_text(ONE_RUN_SECTION.sub(lambda _: section, PAGE.read_text()))


def _plot(runs: list[dict]) -> None:
    figure, axes = plt.subplots(figsize=(6.4, 4.8), layout="constrained")
    ends = np.array([0.2, 110])
    axes.fill_between(ends, 0.9 * ends, 1.1 * ends, color="#ddd", label="within 10%")
    for at, name in enumerate(SECTIONS):
        own = [(run["measured"]["step_time_s"], run["error"]["step_time_s"]) for run in runs if run["section"] == name]
        measured, error = np.array(own).T
        axes.loglog(measured, measured * (1 + error), "osD^v"[at % 5], color=COLOURS[at % 6], ms=4, label=name)
    axes.set(xlabel="Measured step time (s)", ylabel="Cross-validated prediction (s)", xlim=ends, ylim=ends)
    axes.legend(frameon=False)
    figure.savefig(ROOT / "docs/accuracy.png", dpi=110)


def _worst(runs: list[dict], diagnoses: dict[str, str]) -> str:
    rows = []
    for run in sorted(runs, key=lambda run: -abs(run["error"]["step_time_s"]))[:WORST_RUNS]:
        why = next((text for pattern, text in diagnoses.items() if fnmatch(run["id"], pattern)), "Not diagnosed.")
        rows.append([f"`{run['id']}`", f"{run['error']['step_time_s']:+.0%}", why])
    return markdown(["Run", "Error", "Likely cause"], rows)


def _deepseek(validation: Validation) -> tuple[str, str]:
    result = moesim.simulate(ROOT / "examples/deepseek-v3.yaml")
    step = [
        [name, f"{real:.2f}", f"{sum(result.schedule_s[k] for k in kinds):.2f}"]
        for name, (real, kinds) in DEEPSEEK_STEP.items()
    ]
    step.append(["**step**", "19.926", f"{result.step_time_s:.2f} ({result.step_time_s / 19.926 - 1:+.1%})"])
    lines = (ROOT / "validation/dualpipe_profile.csv").read_text().splitlines()[1:]
    spans = defaultdict(list)
    for line, row in zip(lines, (row for row in validation.rows if row["table"] == "dualpipe_profile"), strict=True):
        spans[line.split(",")[1]].append((row["measured"]["span_us"], row["predicted"]["span_us"]))
    phases = [[phase, *(f"{ms:.2f}" for ms in np.mean(pairs, axis=0) / 1e3)] for phase, pairs in spans.items()]
    return markdown(["Part", "Published (s)", "moesim (s)"], step), markdown(
        ["Phase", "Profile (ms)", "moesim (ms)"], phases
    )


def _constants() -> str:
    origin = {free.key: f"`{table}.csv`" for table in KINDS for free in shipped_free(table)}
    values, rows = priors() | fitted(), []
    for name, constant in declared().items():
        by_origin = defaultdict(list)
        for key in (key for key in values if key.rpartition(".")[2] == name):
            by_origin[origin.get(key, "assumed")].append(f"{key.rpartition('.')[0]} {values[key]:.3g}".strip())
        cell = "<br>".join(f"{', '.join(each)} ({source})" for source, each in by_origin.items())
        rows.append([f"`{name}`", constant.about, "{:g} to {:g} {}".format(*constant.range, constant.unit), cell])
    return markdown(["Constant", "Meaning", "Range", "Values and origin"], rows)


def write_page(cross_validated: list[dict], validation: Validation) -> None:
    runs = [row for row in cross_validated if row["table"] == "runs" and "doubt" not in row]
    timed, memory, interval = timed_runs(runs), memory_verdicts(runs), published()
    pairs = ordered_pairs(timed)
    diagnoses = read_document(ROOT / "validation/diagnoses.yaml")
    step, phases = _deepseek(validation)
    _plot(timed)
    page = TEMPLATE.read_text().format(
        scores=_scores(cross_validated, validation),
        runs=_run_scores(runs, validation),
        failures=memory["out_of_memory"],
        caught=memory["out_of_memory"] - len(memory["missed_failures"]),
        ran=memory["ran"],
        false_alarms=len(memory["false_alarms"]),
        in_order=f"{sum(pairs)} of {len(pairs)} ({np.mean(pairs):.0%})",
        **{name: f"{width:.2f} | {interval['above'][name]:.2f}" for name, width in interval["below"].items()},
        intervals=_intervals(timed),
        **_one_run_figures(),
        least_documents=min(map(len, read_document(ROOT / "validation/constant-documents.yaml").values())),
        run_constants=len(shipped_free("runs")),
        worst=_worst(timed, diagnoses["runs"]),
        other_tables="\n".join(f"- `{table}.csv`: {text}" for table, text in diagnoses["tables"].items()),
        step=step,
        phases=phases,
        constants=_constants(),
    )
    PAGE.write_text(page)
