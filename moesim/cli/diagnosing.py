"""diagnose."""

from pathlib import Path
from typing import Annotated

import typer

import moesim
from moesim.base.files import reserve_output
from moesim.cli.common import JsonOption, OverwriteOption, SetOption, errors, print_json


def diagnose(
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE...",
            help="A training log, PyTorch profiles or their folder, a scenario or launch script, or several of these.",
        ),
    ],
    overrides: SetOption = None,
    topology: Annotated[str | None, typer.Option(help="A preset or a topology file: what the job ran on.")] = None,
    step: Annotated[float | None, typer.Option(metavar="SECONDS", help="The measured time of one step.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Write measured beside predicted as an HTML page.")] = None,
    overwrite: OverwriteOption = False,
    as_json: JsonOption = False,
) -> None:
    """Set a real job beside its prediction, and say why it is slower."""
    from moesim.cli.diagnosis_reports import show_diagnosis
    from moesim.diagnosis.result import require_page

    if plot:
        require_page(plot)
    reserve_output(plot, overwrite, files)
    diagnosis = moesim.diagnose(files, overrides or (), step, topology)
    if plot:
        diagnosis.write_plot(plot)
        errors.print(f"Wrote {plot}.")
    return print_json(diagnosis.to_dict()) if as_json else show_diagnosis(diagnosis)


def register(app: typer.Typer) -> None:
    app.command()(diagnose)
