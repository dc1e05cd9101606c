"""search, sweep and what-if."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import moesim
from moesim.base.files import reserve_output
from moesim.cli import search_reports
from moesim.cli.common import (
    JsonOption,
    OverwriteOption,
    ScenarioArgument,
    SetOption,
    errors,
    print_json,
    progress_bar,
    require_unset,
)

if TYPE_CHECKING:
    from moesim.scenario.scenario import Scenario

OpenOption = Annotated[
    list[str] | None,
    typer.Option("--open", metavar="FIELDS", help="Search these although the file sets them, as in pp,ep; or all."),
]


def _listed(options: Iterable[str] | None) -> list[str]:
    return [word.strip() for option in options or () for word in option.split(",") if word.strip()]


def _opened(path: Path, overrides: list[str] | None, reopen: list[str] | None) -> tuple["Scenario", list[str]]:
    """--open frees what the file sets, and what --set gives is held. Also the degrees that it opens."""
    from moesim.scenario.overrides import dotted_name
    from moesim.search.plans import opened_degrees, reopened

    loaded = moesim.load(path, overrides or ())
    held = {name: value for name, value in loaded.overrides.items() if name.startswith("plan.") and value is not None}
    for name in held.keys() & {f"plan.{dotted_name(name).removeprefix('plan.')}" for name in _listed(reopen)}:
        raise moesim.InputError(f"--set fixes {name}, and --open searches it. Keep one.")
    degrees = [name for name in opened_degrees(loaded, _listed(reopen)) if f"plan.{name}" not in held]
    return reopened(loaded, _listed(reopen)).override(held), degrees


def search(
    scenario: ScenarioArgument,
    overrides: SetOption = None,
    reopen: OpenOption = None,
    top: Annotated[int, typer.Option(help="Plans to list for each cluster.")] = 10,
    gpus: Annotated[list[str] | None, typer.Option(metavar="COUNTS", help="GPU counts to try, as in 256,512.")] = None,
    topology: Annotated[
        list[str] | None, typer.Option(metavar="NAMES", help="Presets or files to try, as in h100,b200.")
    ] = None,
    rank_by: Annotated[str, typer.Option(metavar="time|cost|calendar_days", help="What orders the plans.")] = "time",
    headroom: Annotated[float, typer.Option(help="Share of memory to leave unreserved.")] = 0.03,
    any_framework: Annotated[
        bool, typer.Option("--any-framework", help="Include plans that plan.framework cannot run.")
    ] = False,
    full_front: Annotated[
        bool, typer.Option("--full-front", help="Find the Pareto front of all plans, not only those listed. Slower.")
    ] = False,
    max_simulations: Annotated[int, typer.Option(help="Limit for each cluster.")] = 1000,
    exhaustive: Annotated[
        bool, typer.Option("--exhaustive", help="Go on until no plan left out can be faster. Slower.")
    ] = False,
    keep_switches: Annotated[
        bool, typer.Option("--keep-switches", help="Leave the software switches at the framework's defaults.")
    ] = False,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write the best plan as a scenario.")] = None,
    overwrite: OverwriteOption = False,
    as_json: JsonOption = False,
) -> None:
    """Find the best plans among everything that the scenario leaves open. Exits 1 if none fits, even with offload."""
    (loaded, degrees), topologies = _opened(scenario, overrides, reopen), _listed(topology)
    require_unset(overrides, "--topology", "topology", topologies)
    require_unset(overrides, "--gpus", "gpus", [int(count) if count.isdecimal() else count for count in _listed(gpus)])
    reserve_output(output, overwrite, loaded.input_files())
    with search_reports.live_search(quiet=as_json) as (progress, best_so_far):
        found = moesim.search_plans(
            loaded,
            top=top,
            reopen=degrees,
            gpus=_listed(gpus),
            topologies=topologies,
            rank_by=rank_by.strip().lower().replace("-", "_"),
            headroom=headroom,
            any_framework=any_framework,
            full_front=full_front,
            max_simulations=max_simulations,
            exhaustive=exhaustive,
            keep_switches=keep_switches,
            progress=progress,
            best_so_far=best_so_far,
        )
    if output and found.plans:
        found.best.write(output)
    if as_json:
        print_json(found.to_dict())
    else:
        search_reports.show_search(found)
    if output and found.plans:
        errors.print(f"Wrote plan 1 to {output}.")
    elif output:
        older = " The file of that name is not this search's answer." if output.is_file() else ""
        errors.print(f"{output} was not written, as no plan fits.{older}")
    if not found.plans:
        raise typer.Exit(1)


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
    from moesim.search.sweeps import Sweep, SweepInterrupted, parse_axes

    def show(swept: Sweep) -> None:
        return print_json(swept.to_dict()) if as_json else search_reports.show_sweep(swept, saved=bool(output))

    if not output:  # a sweep checks its own, which it may resume
        reserve_output(None, overwrite)
    (loaded, degrees), axes = _opened(scenario, overrides, reopen), parse_axes(vary or ())
    for name, values in axes.items():
        require_unset(overrides, "--vary", name, values)
    options: dict[str, Any] = {"output": output, "overwrite": overwrite, "workers": workers, "dask": dask}
    try:
        with progress_bar("Sweeping") as progress:
            swept = moesim.sweep(
                loaded, axes, search=search or bool(reopen), also_search=degrees, progress=progress, **options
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
    """Rank what would help a plan most, and find the rank load at which it stops fitting."""
    from moesim.scenario.overrides import parse_assignments

    asked = [parse_assignments([change], "--try") for change in changes or ()]
    with progress_bar("Trying changes") as progress:
        found = moesim.what_if(moesim.load(scenario, overrides or ()), asked, progress)
    return print_json(found.to_dict()) if as_json else search_reports.show_what_if(found)


def register(app: typer.Typer) -> None:
    for command in (search, sweep, what_if):
        app.command()(command)
