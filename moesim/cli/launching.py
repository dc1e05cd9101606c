"""`export` and `import`."""

from collections.abc import Iterable
from pathlib import Path
from textwrap import fill
from typing import Annotated, Any

import typer

from moesim.base.errors import InputError
from moesim.cli.common import JsonOption, ScenarioArgument, SetOption, errors, print_json

OutputOption = Annotated[Path | None, typer.Option("--output", "-o", help="Write to this file and not to the screen.")]


def export(
    scenario: ScenarioArgument,
    framework: Annotated[str | None, typer.Option(help="megatron or torchtitan. Default: the plan's.")] = None,
    output: OutputOption = None,
    changes: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a plan as a Megatron launch script or as torchtitan overrides."""
    from moesim.interop.export import export_launch
    from moesim.scenario.scenario import load

    loaded = load(scenario, changes or ())
    launch = export_launch(loaded, framework)
    _deliver(launch.text, launch.notes, output, loaded.input_files(), launch.to_dict() if as_json else None)


def import_files(
    files: Annotated[
        list[Path],
        typer.Argument(metavar="FILE...", help="A Megatron launch script; or `nvidia-smi topo -m` and topology.conf."),
    ],
    gpus: Annotated[int | None, typer.Option(help="GPUs in the job, if the script does not tell.")] = None,
    topology: Annotated[str | None, typer.Option(help="The cluster's preset or file, if no file tells.")] = None,
    variables: Annotated[
        list[str] | None, typer.Option("--var", metavar="NAME=VALUE", help="Fix a shell variable. Repeatable.")
    ] = None,
    output: OutputOption = None,
    changes: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Turn a launch script into a scenario, or a cluster's dumps into a topology file. Nothing is executed."""
    from moesim.accuracy.nccl_log import is_nccl_log
    from moesim.base.documents import to_yaml
    from moesim.base.files import read_text
    from moesim.base.schema import field_name
    from moesim.interop.discover import draft_topology, is_cluster_dump
    from moesim.interop.launch import import_launch
    from moesim.scenario.scenario import parse_assignments

    texts = {path: read_text(path) for path in files}
    for path in filter(lambda path: is_nccl_log(texts[path]), texts):
        raise InputError(f"{path} is an nccl-tests log. Give it to `moesim calibrate`.")
    inputs = [*files, *([Path(topology)] if topology else [])]

    if any(map(is_cluster_dump, texts.values())):
        if gpus is not None or variables:
            raise InputError("--gpus and --var apply to a launch script, not to a cluster's dumps. Leave them out.")
        fields = {field_name(key).removeprefix("topology."): v for key, v in parse_assignments(changes or ()).items()}
        draft = draft_topology(files, topology, fields)
        text = _comments(draft.notes) + to_yaml(draft.document)
        _deliver(text, draft.notes if output else (), output, inputs, draft.to_dict() if as_json else None)
        return
    if len(files) > 1:
        raise InputError("a scenario comes from one launch script. Give one, or join them with cat.")
    if malformed := [pair for pair in variables or () if "=" not in pair]:
        raise InputError(f"--var {malformed[0]!r} needs a name and a value, as in --var TP=4.")
    fixed = dict(pair.split("=", 1) for pair in variables or ())
    found = import_launch(files[0], gpus, topology, changes or (), fixed)
    notes = [*found.notes, *found.flag_notes()]
    text = _comments([*(f"WARNING: {warning}" for warning in found.warnings), *notes]) + found.scenario.to_yaml()
    inputs += found.scenario.input_files()
    _deliver(text, notes if output else (), output, inputs, found.to_dict() if as_json else None)
    for warning in found.warnings:
        errors.print(_wrap(warning, "WARNING: ", "         "), style="bold")


def _wrap(note: str, first: str, rest: str) -> str:
    printable = "".join(char if char.isprintable() else " " for char in note)
    return fill(printable, 79, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False)


def _comments(notes: Iterable[str]) -> str:
    return "".join(_wrap(note, "# ", "#   ") + "\n" for note in notes)


def _deliver(
    text: str, notes: Iterable[str], output: Path | None, inputs: list[Path], document: dict[str, Any] | None
) -> None:
    """Standard output holds only the result, so that it can be piped."""
    from moesim.base.files import write_text

    if output:
        write_text(output, text, inputs)
    if document is not None:
        print_json(document)
        return
    print(f"Wrote {output}\n" if output else text, end="")
    for note in notes:
        errors.print(_wrap(note, "Note: ", "      "))


def register(app: typer.Typer) -> None:
    app.command("export")(export)
    app.command("import")(import_files)
