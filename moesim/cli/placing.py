"""place."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import moesim
from moesim.base import units
from moesim.base.files import reserve_output
from moesim.cli.common import (
    JsonOption,
    OverwriteOption,
    ScenarioArgument,
    SetOption,
    console,
    errors,
    print_json,
    progress_bar,
    show_caveats,
    table,
)
from moesim.search.wording import memory_cell, memory_legend

if TYPE_CHECKING:
    from moesim.placement.result import PlacementResult


def place(
    scenario: ScenarioArgument,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write the recommended placement.")] = None,
    format: Annotated[str, typer.Option(help="Of the output: moesim, sglang or trtllm.")] = "moesim",
    objective: Annotated[str, typer.Option(help="time, balance, or balance-by-node.")] = "time",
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
    """Place experts so that the step is shortest on the scenario's routing."""
    from moesim.placement.place import input_files
    from moesim.routing.placement_files import check_placement_output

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
            redundant=redundant,
            max_moved=max_moved,
            test=test,
            holdout=holdout,
            effort=effort,
            progress=progress,
        )
    if output:
        result.write(output, format)
    if as_json:
        print_json(result.to_dict())
    else:
        _show(result)
    if output:
        errors.print(f"Wrote the {result.recommended} placement to {output}.")
        if format == "sglang":
            errors.print(f"Start SGLang with --ep-num-redundant-experts {result.redundant}.")


def _show(result: "PlacementResult") -> None:
    scenario = result.scenario
    console.print(
        f"{scenario.model.name} on {scenario.gpus:,} x {scenario.topology.name}: EP{result.ep}, "
        f"{result.redundant or 'no'} redundant experts",
        style="bold",
    )
    console.print(f"Fitted on {result.fitted_on}.")
    console.print(f"Scored on {result.scored_on} (unseen)." if result.unseen else "Scored on the same.")
    rows = table("Placement", "Step", "MoE layer", "Max/mean", "Cross-node", "GiB", "Moved")
    for score in result.scores:
        rows.add_row(
            score.placement,
            units.seconds(score.step_time_s),
            units.seconds(score.layer_time_s),
            f"{score.rank_imbalance:.2f}",
            units.size(score.cross_node_bytes),
            memory_cell(score.peak_reserved_gib, score.peak_memory_gib) + ("" if score.fits else "!"),
            "" if score.moved_share is None else f"{score.moved_share:.0%}",
            style="bold" if score.placement == result.recommended else "",
        )
    console.print("", rows, "", sep="\n")
    console.print(memory_legend(), style="dim")
    if not all(score.fits for score in result.scores):
        console.print("! does not fit in memory")
    if result.moves:
        steps = result.break_even_steps
        console.print(
            f"{result.moves:,} moves carry {units.size(result.moved_bytes)} in {units.seconds(result.move_time_s)}"
            + (f", which is won back in {steps:,} step{'' if steps == 1 else 's'}." if steps else ".")
        )
    if result.unseen:
        console.print(
            f"On the scenario's whole routing, `simulate` gives {units.seconds(result.step_time_s)} with the "
            f"recommended placement and {units.seconds(result.contiguous_step_time_s)} with contiguous."
        )
    for note in result.notes:
        console.print(note)
    show_caveats(result.caveats)
    console.print(result.verdict, style="bold")


def register(app: typer.Typer) -> None:
    app.command()(place)
