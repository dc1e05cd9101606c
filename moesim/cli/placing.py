"""place."""

from pathlib import Path
from shlex import quote
from typing import TYPE_CHECKING, Annotated

import typer

import moesim
from moesim.base.files import reserve_output
from moesim.cli.common import JsonOption, OverwriteOption, ScenarioArgument, SetOption, errors, print_json, progress_bar

if TYPE_CHECKING:
    from moesim.placement.serving.result import ServingPlacementResult


def place(
    scenario: ScenarioArgument,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write the recommended placement.")] = None,
    format: Annotated[str, typer.Option(help="Of the output: moesim, sglang or trtllm.")] = "moesim",
    objective: Annotated[str, typer.Option(help="time, balance, or balance-by-node.")] = "time",
    phase: Annotated[
        str | None, typer.Option(help="In serving: decode or prefill. By default, the one that takes more time.")
    ] = None,
    redundant: Annotated[int | None, typer.Option(help="Extra experts in each layer; by default, as now.")] = None,
    max_moved: Annotated[
        float | None, typer.Option(help="The share of slots, 0 to 1, that may change from the scenario's placement.")
    ] = None,
    test: Annotated[Path | None, typer.Option(help="Fit on all of the routing, and score on this trace.")] = None,
    holdout: Annotated[
        float | None, typer.Option(help="The share of the trace kept back for scoring; 0.3 by default.")
    ] = None,
    effort: Annotated[float, typer.Option(help="Scales the search for experts that are chosen together.")] = 1,
    overrides: SetOption = None,
    overwrite: OverwriteOption = False,
    as_json: JsonOption = False,
) -> None:
    """Place experts so that a training, decode or prefill step is shortest on the scenario's routing."""
    from moesim.cli.placement_reports import show_serving, show_training
    from moesim.placement.options import input_files
    from moesim.routing.placement_files import check_placement_output
    from moesim.scenario.written import is_serving

    loaded = moesim.load(scenario, overrides or ())
    reserve_output(output, overwrite, input_files(loaded, test))
    if output:
        format = check_placement_output(output, format)
    elif format != "moesim":
        raise moesim.InputError("--format needs a file to write. Add -o FILE.")
    with progress_bar("Placing experts") as progress:
        result = moesim.place(
            loaded,
            objective=objective,
            phase=phase,
            redundant=redundant,
            max_moved=max_moved,
            test=test,
            holdout=holdout,
            effort=effort,
            progress=progress,
        )
    if output:
        result.write(output, format)
    serves = is_serving(loaded.document)
    if as_json:
        print_json(result.to_dict())
    elif serves:
        show_serving(result)
    else:
        show_training(result)
    if output:
        errors.print(f"Wrote the {result.recommended} placement to {output}.")
        if serves:
            errors.print(f"Simulate it with {_options(result, output)}")
        if format == "sglang":
            errors.print(f"Start SGLang with --ep-num-redundant-experts {result.redundant}.")


def _options(result: "ServingPlacementResult", output: Path) -> str:
    settings = {result.field: output.absolute(), **result.settings}
    return " ".join(f"--set {quote(f'{name}={value}')}" for name, value in settings.items())


def register(app: typer.Typer) -> None:
    app.command()(place)
