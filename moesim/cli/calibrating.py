"""validate and calibrate."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import moesim
from moesim.base.files import reserve_output, write_text
from moesim.cli.common import (
    JsonOption,
    OverwriteOption,
    SetOption,
    console,
    errors,
    print_json,
    progress_bar,
    show_footnotes,
    table,
)

if TYPE_CHECKING:
    from moesim.accuracy.calibrate import Calibration
    from moesim.accuracy.validate import Validation
    from moesim.hardware.unexplained import Unexplained

ROWS_SHOWN = 12
NOTES_SHOWN = 24
TABLES_HELP = (
    "Training logs, CSV tables, nccl-tests logs, a folder that `measure` wrote, or serving benchmarks' results with "
    "the scenario that they ran on."
)
TopologyOption = Annotated[str | None, typer.Option(help="A preset or topology file, in place of the rows' own.")]
OpOption = Annotated[str | None, typer.Option(help="The operation, for an nccl-tests log that does not name it.")]
GpusOption = Annotated[int | None, typer.Option(help="The GPUs, for a log or benchmark that does not tell them.")]
PerNodeOption = Annotated[int | None, typer.Option(help="The ranks on each node, for such a log.")]


def validate(
    tables: Annotated[list[Path] | None, typer.Argument(metavar="[TABLE...]", help=TABLES_HELP)] = None,
    topology: TopologyOption = None,
    overrides: SetOption = None,
    report: Annotated[Path | None, typer.Option(help="Write an HTML report with plots.")] = None,
    op: OpOption = None,
    gpus: GpusOption = None,
    gpus_per_node: PerNodeOption = None,
    overwrite: OverwriteOption = False,
    as_json: JsonOption = False,
) -> None:
    """Predict every row of measured tables and score the result. With no table, score the shipped ones."""
    from moesim.accuracy.rows import LogHints

    reserve_output(report, overwrite, _table_files(tables))
    hints = LogHints(op, gpus, gpus_per_node)
    with progress_bar("Predicting") as progress:
        validation = moesim.validate(tables or (), topology, hints, progress, overrides or ())
    if report:
        from moesim.accuracy.report import html_report

        write_text(report, html_report(validation))
        errors.print(f"Wrote {report}.")
    return print_json(validation.to_dict()) if as_json else _show_validation(validation)


def calibrate(
    output: Annotated[Path, typer.Option("--output", "-o", help="The topology file to write.")],
    tables: Annotated[list[Path] | None, typer.Argument(metavar="[TABLE...]", help=TABLES_HELP)] = None,
    steps: Annotated[
        list[str] | None, typer.Option("--step", metavar="SCENARIO=SECONDS", help="A measured step time. Repeatable.")
    ] = None,
    topology: TopologyOption = None,
    overrides: SetOption = None,
    op: OpOption = None,
    gpus: GpusOption = None,
    gpus_per_node: PerNodeOption = None,
    overwrite: OverwriteOption = False,
    as_json: JsonOption = False,
) -> None:
    """Fit a topology file to your own measurements."""
    from moesim.accuracy.rows import LogHints

    reserve_output(output, overwrite, _table_files(tables))
    timed = [step.rpartition("=")[::2] for step in steps or ()]
    if not all(scenario for scenario, _ in timed):
        raise moesim.InputError("--step needs a scenario and its step time, as in --step run.yaml=12.5.")
    hints = LogHints(op, gpus, gpus_per_node)
    with progress_bar("Fitting") as progress:
        calibration = moesim.calibrate(tables or (), output, topology, hints, progress, timed, overrides or ())
    if as_json:
        return print_json({"output": str(output), **calibration.to_dict()})
    _show_calibration(calibration)
    return console.print(f"Wrote {output}. Use it with --set topology={output}.", style="bold")


def _table_files(tables: list[Path] | None) -> list[Path]:
    return [file for path in tables or () for file in (path, *path.glob("*.csv"))]


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"


def _show_validation(validation: "Validation") -> None:
    cells = [
        (row, column)
        for row in validation.rows
        for column in row["predicted"]
        if column in row["measured"] or not (row["measured"] or "measured_fits" in row)
    ]
    cells.sort(key=lambda cell: -abs(cell[0]["error"].get(cell[1], float("inf"))))
    rows = table("row", "column", "measured", "predicted", "error", left=2)
    for row, column in cells[:ROWS_SHOWN]:
        measured = [_figure(row["measured"][column]), f"{row['error'][column]:+.1%}"] if row["measured"] else ["-", "-"]
        rows.add_row(row["id"], column, measured[0], _figure(row["predicted"][column]), measured[1])
    if cells:
        console.print(rows)
    if len(cells) > ROWS_SHOWN:
        which = "worst" if validation.scores else "first"
        console.print(f"The {ROWS_SHOWN} {which} of {len(cells):,} predictions; --json has them all.", style="dim")
    scores = table("\ntable", "\nrows", "mean\nerror", "90th\npercentile", "\nbias")
    for each in validation.scores:
        scores.add_row(
            each.name, str(each.rows), f"{each.mean_error:.1%}", f"{each.p90_error:.1%}", f"{each.bias:+.1%}"
        )
    if validation.scores:
        console.print(scores)
    if (runs := validation.summary.get("runs")) and runs["timed"]:
        order = f"; {runs['pairs_in_order']} of {runs['pairs']} comparable pairs are in order" if runs["pairs"] else ""
        console.print(f"{runs['inside_interval']} of {runs['timed']} runs fall inside their 90% interval{order}.")
    if runs and (runs["out_of_memory"] or runs["false_alarms"]):
        caught = runs["out_of_memory"] - len(runs["missed_failures"])
        console.print(
            f"Predicted not to fit: {caught} of {runs['out_of_memory']} runs that ran out of memory, and "
            f"{len(runs['false_alarms'])} of {runs['ran']} that did not."
        )
    for line in validation.serving_lines():
        console.print(line)
    show_footnotes(validation.caveat_lines())
    if failed := validation.unpredicted:
        console.print(f"{len(failed)} row(s) could not be predicted, and count as 100% wrong:", style="yellow")
        for row in failed[:ROWS_SHOWN]:
            console.print(f"  {row['id']}: {row['reason']}")
    _show_notes(validation.notes)


def _show_notes(notes: list[str]) -> None:
    for note in notes[:NOTES_SHOWN]:
        console.print(f"Note: {note}", style="dim")
    if len(notes) > NOTES_SHOWN:
        console.print(f"The first {NOTES_SHOWN} of {len(notes):,} notes; --json has them all.", style="dim")


def _show_calibration(calibration: "Calibration") -> None:
    from math import log

    largest = sorted(calibration.changes.items(), key=lambda change: -abs(log(change[1][1] / change[1][0])))
    constants = table("constant", "before", "after")
    for key, (before, after) in largest[:ROWS_SHOWN]:
        constants.add_row(key, f"{before:.3g}", f"{after:.3g}")
    unexplained = calibration.topology.unexplained
    if largest or not unexplained:
        console.print(constants if largest else "No constant needed to change.")
    if len(largest) > ROWS_SHOWN:
        console.print(f"The {ROWS_SHOWN} largest of {len(largest)} changes.", style="dim")
    scores = table("\nmean error on the given rows", "\nrows", "\nbefore", "\nafter")
    for old, new in zip(calibration.before, calibration.after, strict=True):
        scores.add_row(old.name, str(old.rows), f"{old.mean_error:.1%}", f"{new.mean_error:.1%}")
    console.print(scores)
    if unexplained:
        _show_unexplained(unexplained)
    _show_notes(calibration.notes)


def _show_unexplained(unexplained: "Unexplained") -> None:
    from moesim.base.units import seconds

    steps = table("step", "measured", "simulated", "unexplained")
    for run in unexplained.runs[:ROWS_SHOWN]:
        times_s = (run.step_time_s, run.predicted_s, run.step_time_s - run.predicted_s)
        steps.add_row(run.name, *map(seconds, times_s))
    console.print(steps)
    if not unexplained.candidates:
        console.print("No single cause explains these times, so predictions far from these plans stay uncertain.")
        return
    console.print("Each of these alone would give what was measured. Predictions allow for all:")
    causes = table("", "", left=2)
    for each in unexplained.candidates:
        causes.add_row(each.cause, each.words)
    console.print(causes)
    if len(unexplained.candidates) > 1:
        console.print("To narrow them, add the step of a very different plan, or the checks that `diagnose` lists.")


def register(app: typer.Typer) -> None:
    app.command()(validate)
    app.command()(calibrate)
