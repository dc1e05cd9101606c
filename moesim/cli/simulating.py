"""simulate, model, layer and compare."""

import shutil
from pathlib import Path
from typing import Annotated

import typer

import moesim
from moesim.base.files import atomic_output, reserve_output, shipped
from moesim.cli import reports, serving_reports
from moesim.cli.common import JsonOption, OverwriteOption, ScenarioArgument, SetOption, console, errors, print_json


def simulate(
    scenario: ScenarioArgument,
    overrides: SetOption = None,
    timeline: Annotated[Path | None, typer.Option(help="Write a trace that ui.perfetto.dev opens.")] = None,
    assumptions: reports.AssumptionsOption = False,
    overwrite: OverwriteOption = False,
    as_json: JsonOption = False,
) -> None:
    """Simulate one training step, or a service under its workload."""
    loaded = moesim.load(scenario, overrides or ())
    reserve_output(timeline, overwrite, loaded.input_files())
    result = moesim.simulate(loaded)
    if timeline:
        result.write_timeline(timeline)
        errors.print(f"Wrote {timeline}. Open it at ui.perfetto.dev.")
    if as_json:
        print_json(result.to_dict())
    elif hasattr(result, "serve"):
        serving_reports.show_result(result, assumptions)
    else:
        reports.show_result(result, assumptions)


def model(
    name: Annotated[
        str,
        typer.Argument(metavar="NAME_OR_PATH", help="A preset, a config.json, a Hugging Face id or a scenario file."),
    ] = "",
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="FIELD=VALUE", help="Derive a model, as in layers=8. Repeatable."),
    ] = None,
    seq_len: Annotated[
        int | None, typer.Option(help="Sequence length for the FLOP count; the scenario's, or 4,096.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Show a model's layers, parameters, FLOPs and KV cache. With no name, list the presets."""
    from moesim.model.load import model_presets

    if not name:
        presets = [moesim.model_sizes(preset, seq_len) for preset in model_presets()]
        return (
            print_json({"models": [each.to_dict() for each in presets]}) if as_json else reports.show_presets(presets)
        )
    sizes = moesim.model_sizes(name, seq_len, overrides or ())
    return print_json(sizes.to_dict()) if as_json else reports.show_model(sizes)


def layer(
    scenario: ScenarioArgument,
    overrides: SetOption = None,
    index: Annotated[int | None, typer.Option("--layer", help="One decoder layer, from 0; else the average.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Time one MoE layer's dispatch, experts and combine, rank by rank."""
    result = moesim.layer(moesim.load(scenario, overrides or ()), index)
    return print_json(result.to_dict()) if as_json else reports.show_layer(result)


def compare(
    scenarios: Annotated[list[Path], typer.Argument(metavar="SCENARIO...", help="Scenario files.")],
    overrides: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Simulate several scenarios and show them side by side. --set applies to all."""
    results = []
    for path in scenarios:
        try:
            results.append(moesim.simulate(moesim.load(path, overrides or ())))
        except moesim.InputError as error:
            raise moesim.InputError(str(error) if str(path) in str(error) else f"{path}: {error}") from None
    comparison = moesim.compare(results)
    if as_json:
        return print_json(comparison.to_dict())
    return (serving_reports if comparison.serves else reports).show_comparison(comparison)


def examples(
    folder: Annotated[Path, typer.Argument(help="It is created if need be.")] = Path("examples"),
    overwrite: OverwriteOption = False,
) -> None:
    """Copy the example scenarios and scripts into a folder."""
    source = shipped("examples")
    files = [path for path in sorted(source.rglob("*")) if path.is_file() and "__pycache__" not in path.parts]
    copies = {folder / path.relative_to(source): path for path in files}
    for copy in copies:
        if copy.parent.is_dir():
            reserve_output(copy, overwrite, files)
    for copy, original in copies.items():
        try:
            copy.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise moesim.InputError(f"{copy.parent} cannot be created: {error.strerror}. Name a new folder.") from None
        with atomic_output(copy) as scratch:
            shutil.copy(original, scratch)
    console.print(f"Wrote {folder}. Try: moesim simulate {folder / 'deepseek-v3.yaml'}")


def register(app: typer.Typer) -> None:
    for command in (simulate, model, layer, compare, examples):
        app.command()(command)
