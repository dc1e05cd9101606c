"""search, sweep and what-if."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

import moesim
from moesim.cli import search_reports
from moesim.cli.common import JsonOption, ScenarioArgument, SetOption, errors, print_json, progress_bar

OpenOption = Annotated[
    list[str] | None,
    typer.Option("--open", metavar="FIELDS", help="Search these although the plan sets them, as in pp,ep; or all."),
]


def _listed(options: Iterable[str] | None) -> list[str]:
    return [word.strip() for option in options or () for word in option.split(",") if word.strip()]


def search(
    scenario: ScenarioArgument,
    overrides: SetOption = None,
    reopen: OpenOption = None,
    top: Annotated[int, typer.Option(help="Plans to list for each cluster.")] = 10,
    gpus: Annotated[list[str] | None, typer.Option(metavar="COUNTS", help="GPU counts to try, as in 256,512.")] = None,
    topology: Annotated[
        list[str] | None, typer.Option(metavar="NAMES", help="Presets or files to try, as in h100,b200.")
    ] = None,
    rank_by: Annotated[str, typer.Option(metavar="time|cost", help="What comes first across clusters.")] = "time",
    headroom: Annotated[float, typer.Option(help="Share of memory to keep free.")] = 0.02,
    any_framework: Annotated[
        bool, typer.Option("--any-framework", help="Include plans that plan.framework cannot run.")
    ] = False,
    full_front: Annotated[
        bool, typer.Option("--full-front", help="Find the Pareto front of all plans, not only those listed. Slower.")
    ] = False,
    max_simulations: Annotated[int, typer.Option(help="Limit for each cluster.")] = 1000,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write the best plan as a scenario.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Find the best plans among everything that the scenario leaves open."""
    from moesim.base.files import check_output

    loaded, topologies = moesim.load(scenario, overrides or ()), _listed(topology)
    if output:
        check_output(output, [*loaded.input_files(), *map(Path, topologies)])
    with progress_bar("Searching") as progress:
        found = moesim.search_plans(
            loaded,
            top=top,
            reopen=_listed(reopen),
            gpus=_listed(gpus),
            topologies=topologies,
            rank_by=rank_by.strip().lower(),
            headroom=headroom,
            any_framework=any_framework,
            full_front=full_front,
            max_simulations=max_simulations,
            progress=progress,
        )
    if output and found.plans:
        found.best.write(output)
    if as_json:
        print_json(found.to_dict())
    else:
        search_reports.show_search(found)
    if output:
        errors.print(f"Wrote plan 1 to {output}." if found.plans else f"{output} was not written, as no plan fits.")


def sweep(
    scenario: ScenarioArgument,
    vary: Annotated[
        list[str] | None,
        typer.Option(metavar="FIELD=VALUES", help="As in topology.nic_gbps=400,200. Repeat it for a grid."),
    ] = None,
    overrides: SetOption = None,
    search: Annotated[bool, typer.Option("--search", help="Find the best plan at each point.")] = False,
    reopen: OpenOption = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A .csv or .parquet file. The same sweep resumes from it.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Start afresh, and replace the output.")] = False,
    workers: Annotated[int | None, typer.Option(help="Local processes; by default, as many as help.")] = None,
    dask: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask scheduler.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Simulate every combination of values of some scenario fields."""
    from moesim.search.plans import reopened
    from moesim.search.sweeps import Sweep, SweepInterrupted, parse_axes

    def show(swept: Sweep) -> None:
        return print_json(swept.to_dict()) if as_json else search_reports.show_sweep(swept, saved=bool(output))

    if overwrite and not output:
        raise moesim.InputError("--overwrite needs an output. Give one with -o, or leave it out.")
    loaded = reopened(moesim.load(scenario, overrides or ()), _listed(reopen))
    options: dict[str, Any] = {"output": output, "overwrite": overwrite, "workers": workers, "dask": dask}
    try:
        with progress_bar("Sweeping") as progress:
            swept = moesim.sweep(
                loaded, parse_axes(vary or ()), search=search or bool(reopen), progress=progress, **options
            )
    except SweepInterrupted as stop:
        show(stop.finished)
        again = "Finished rows are saved; run the same command without --overwrite to resume."
        errors.print(f"Stopped. {again if output else 'With -o FILE, a sweep can resume.'}")
        raise typer.Exit(130) from None
    show(swept)
    if output:
        earlier = f", {swept.resumed:,} of them from an earlier run" if swept.resumed else ""
        errors.print(f"{output} holds {len(swept.rows):,} rows{earlier}.")


def what_if(
    scenario: ScenarioArgument,
    changes: Annotated[
        list[str] | None,
        typer.Option("--try", metavar="FIELD=VALUE", help="Also try this, as in topology.nic_gbps=200. Repeatable."),
    ] = None,
    overrides: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Rank what would help a plan most, and find the skew at which it stops fitting."""
    from moesim.scenario.scenario import parse_assignments

    try:
        asked = [parse_assignments([change]) for change in changes or ()]
    except moesim.InputError as error:
        raise moesim.InputError(str(error).replace("--set", "--try")) from None
    with progress_bar("Trying changes") as progress:
        found = moesim.what_if(moesim.load(scenario, overrides or ()), asked, progress)
    return print_json(found.to_dict()) if as_json else search_reports.show_what_if(found)


def register(app: typer.Typer) -> None:
    for command in (search, sweep, what_if):
        app.command()(command)
