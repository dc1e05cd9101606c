"""Writes docs/accuracy.md and its plot."""

from collections import defaultdict
from fnmatch import fnmatch
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import moesim
from moesim.accuracy.refit import shipped_free
from moesim.accuracy.report import COLOURS
from moesim.accuracy.tables import KINDS
from moesim.accuracy.validate import Validation, ordered_pairs, score
from moesim.base.documents import read_document
from moesim.hardware.constants import declared, fitted, priors
from moesim.results.confidence import published

ROOT = Path(__file__).parents[1]
OUTLIER = "qwen3-235b-a22b-h100-4"
WORST_RUNS = 10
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


def _scores(cross_validated: list[dict], validation: Validation) -> str:
    shipped = {each.name: each for each in validation.scores}
    rows = []
    for each in score(cross_validated):
        if each.table != "dualpipe_profile":
            figures = (each.mean_error, each.p90_error, shipped[each.name].mean_error)
            rows.append([each.name, str(each.rows), *(f"{figure:.1%}" for figure in figures)])
    headers = ["Table and column", "Rows", "Cross-validated: mean", "Cross-validated: 90th percentile", "Shipped: mean"]
    return markdown(headers, rows)


def _coverage(runs: list[dict]) -> float:
    """Each group against an interval taken from the other groups."""
    sizes = np.array([abs(np.log1p(run["error"]["step_time_s"])) for run in runs])
    groups = np.array([f"{run['model'].split()[0]} {run['topology']}" for run in runs])
    return float(
        np.mean([size <= np.quantile(sizes[groups != group], 0.9) for size, group in zip(sizes, groups, strict=True)])
    )


def _plot(runs: list[dict]) -> None:
    figure, axes = plt.subplots(figsize=(6.4, 4.8), layout="constrained")
    ends = np.array([0.2, 110])
    axes.fill_between(ends, 0.9 * ends, 1.1 * ends, color="#ddd", label="within 10%")
    for at, name in enumerate(sorted({run["topology"] for run in runs})):
        own = [(run["measured"]["step_time_s"], run["error"]["step_time_s"]) for run in runs if run["topology"] == name]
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
    runs = [row for row in cross_validated if row["table"] == "runs"]
    pairs = ordered_pairs([run for run in runs if run["id"] != OUTLIER])
    diagnoses = read_document(ROOT / "validation/diagnoses.yaml")
    step, phases = _deepseek(validation)
    _plot(runs)
    page = (
        Path(__file__)
        .with_name("accuracy_page.md")
        .read_text()
        .format(
            scores=_scores(cross_validated, validation),
            fitting=len(runs) - len(validation.summary["runs"]["predicted_not_to_fit"]),
            runs=len(runs),
            in_order=f"{sum(pairs)} of {len(pairs)} ({np.mean(pairs):.0%})",
            interval=f"{np.expm1(-published()['half_width']):+.0%} to {np.expm1(published()['half_width']):+.0%}",
            coverage=f"{_coverage(runs):.0%}",
            run_constants=len(shipped_free("runs")),
            worst=_worst(runs, diagnoses["runs"]),
            other_tables="\n".join(f"- `{table}.csv`: {text}" for table, text in diagnoses["tables"].items()),
            step=step,
            phases=phases,
            constants=_constants(),
        )
    )
    (ROOT / "docs/accuracy.md").write_text(page)
