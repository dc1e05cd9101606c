"""search, sweep and what-if."""

from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Annotated, Any

import typer

import moesim
from moesim.base.files import reserve_output
from moesim.cli import search_reports, serving_search_reports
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
    from moesim.scenario.either import AnyScenario

OpenOption = Annotated[
    list[str] | None,
    typer.Option("--open", metavar="FIELDS", help="Search these although the file sets them, as in pp,ep; or all."),
]
TtftOption = Annotated[float | None, typer.Option(help="Serving: the most time to the first token.")]
TpotOption = Annotated[float | None, typer.Option(help="Serving: the most time for each further token.")]
P99Option = Annotated[
    bool, typer.Option("--p99", help="Serving: hold the 99th percentiles to the limits, not the means.")
]


def _listed(options: Iterable[str] | None) -> list[str]:
    return [word.strip() for option in options or () for word in option.split(",") if word.strip()]


def _opened(path: Path, overrides: list[str] | None, reopen: list[str] | None) -> tuple["AnyScenario", list[str]]:
    """--open frees what the file sets, and what --set gives is held. Also the degrees that it opens."""
    from moesim.scenario.overrides import dotted_name

    loaded = moesim.load(path, overrides or ())
    if _serves(loaded):
        return _opened_service(loaded, _listed(reopen)), []
    from moesim.search.plans import opened_degrees, reopened

    held = {name: value for name, value in loaded.overrides.items() if name.startswith("plan.") and value is not None}
    for name in held.keys() & {f"plan.{dotted_name(name).removeprefix('plan.')}" for name in _listed(reopen)}:
        raise _set_and_opened(name)
    degrees = [name for name in opened_degrees(loaded, _listed(reopen)) if f"plan.{name}" not in held]
    return reopened(loaded, _listed(reopen)).override(held), degrees


def _opened_service(loaded: "AnyScenario", reopen: list[str]) -> "AnyScenario":
    from moesim.search.serving.search import opened_fields

    held = {name for name, value in loaded.overrides.items() if value is not None}
    for name in held.intersection(opened_fields(each for each in reopen if each.lower() != "all")):
        raise _set_and_opened(name)
    return loaded.override({name: None for name in opened_fields(reopen) if name not in held})


def _set_and_opened(name: str) -> Exception:
    return moesim.InputError(f"--set fixes {name}, and --open searches it. Keep one.")


def _serves(scenario: "AnyScenario") -> bool:
    from moesim.scenario.written import is_serving

    return is_serving(scenario.document)


def _reports(scenario: "AnyScenario") -> ModuleType:
    return serving_search_reports if _serves(scenario) else search_reports


def search(
    scenario: ScenarioArgument,
    overrides: SetOption = None,
    reopen: OpenOption = None,
    ttft_ms: TtftOption = None,
    tpot_ms: TpotOption = None,
    p99: P99Option = False,
    top: Annotated[int | None, typer.Option(help="Plans to list for each cluster: 10, or 5 in serving.")] = None,
    gpus: Annotated[list[str] | None, typer.Option(metavar="COUNTS", help="GPU counts to try, as in 256,512.")] = None,
    topology: Annotated[
        list[str] | None, typer.Option(metavar="NAMES", help="Presets or files to try, as in h100,b200.")
    ] = None,
    rank_by: Annotated[
        str | None,
        typer.Option(metavar="time|cost|calendar_days", help="Training: what orders the plans; time by default."),
    ] = None,
    headroom: Annotated[
        float | None, typer.Option(help="Training: share of memory to leave unreserved; 0.03 by default.")
    ] = None,
    any_framework: Annotated[
        bool, typer.Option("--any-framework", help="Include plans that the framework or engine cannot run.")
    ] = False,
    full_front: Annotated[
        bool,
        typer.Option(
            "--full-front", help="Training: find the Pareto front of all plans, not only those listed. Slower."
        ),
    ] = False,
    max_simulations: Annotated[
        int | None, typer.Option(help="Training: limit for each cluster; 1000 by default.")
    ] = None,
    exhaustive: Annotated[
        bool,
        typer.Option(
            "--exhaustive", help="Go on until no plan left out can be faster; in serving, simulate far more. Slower."
        ),
    ] = False,
    keep_switches: Annotated[
        bool, typer.Option("--keep-switches", help="Training: leave the software switches at the framework's defaults.")
    ] = False,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write the best plan as a scenario.")] = None,
    overwrite: OverwriteOption = False,
    as_json: JsonOption = False,
) -> None:
    """Find the best plans among everything that the scenario leaves open. Exits 1 if none fits or meets the limits."""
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
            ttft_ms=ttft_ms,
            tpot_ms=tpot_ms,
            p99=p99 or None,
            rank_by=rank_by and rank_by.strip().lower().replace("-", "_"),
            headroom=headroom,
            any_framework=any_framework,
            full_front=full_front or None,
            max_simulations=max_simulations,
            exhaustive=exhaustive,
            keep_switches=keep_switches or None,
            progress=progress,
            best_so_far=best_so_far,
        )
    if output and found.plans:
        found.best.write(output)
    if as_json:
        print_json(found.to_dict())
    else:
        _reports(loaded).show_search(found)
    if output and found.plans:
        errors.print(f"Wrote plan 1 to {output}.")
    elif output:
        older = " The file of that name is not this search's answer." if output.is_file() else ""
        errors.print(f"{output} was not written, as no plan {'will do' if _serves(loaded) else 'fits'}.{older}")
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
    ttft_ms: TtftOption = None,
    tpot_ms: TpotOption = None,
    p99: P99Option = False,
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
        if as_json:
            print_json(swept.to_dict())
        else:
            _reports(loaded).show_sweep(swept, saved=bool(output))

    if not output:  # a sweep checks its own, which it may resume
        reserve_output(None, overwrite)
    (loaded, degrees), axes = _opened(scenario, overrides, reopen), parse_axes(vary or ())
    for name, values in axes.items():
        require_unset(overrides, "--vary", name, values)
    options: dict[str, Any] = {"output": output, "overwrite": overwrite, "workers": workers, "dask": dask}
    options |= {"ttft_ms": ttft_ms, "tpot_ms": tpot_ms, "p99": p99}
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
    """Rank what would help a plan most. In training, also find the rank load at which it stops fitting."""
    from moesim.scenario.overrides import parse_assignments

    asked = [parse_assignments([change], "--try") for change in changes or ()]
    loaded = moesim.load(scenario, overrides or ())
    with progress_bar("Trying changes") as progress:
        found = moesim.what_if(loaded, asked, progress)
    if as_json:
        print_json(found.to_dict())
    else:
        _reports(loaded).show_what_if(found)


def register(app: typer.Typer) -> None:
    for command in (search, sweep, what_if):
        app.command()(command)
