"""`export` and `import`."""

import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from moesim.base.errors import InputError
from moesim.base.files import read_text, reserve_output, write_text
from moesim.base.units import printable
from moesim.cli.common import (
    JsonOption,
    OverwriteOption,
    ScenarioArgument,
    SetOption,
    console,
    errors,
    print_json,
    require_unset,
)

OutputOption = Annotated[Path | None, typer.Option("--output", "-o", help="Write to this file and not to the screen.")]


def export(
    scenario: ScenarioArgument,
    framework: Annotated[
        str | None,
        typer.Option("--framework", "--to", help="megatron, torchtitan, sglang or vllm. Default: the scenario's."),
    ] = None,
    allow_oom: Annotated[bool, typer.Option("--allow-oom", help="Export what does not fit in memory.")] = False,
    output: OutputOption = None,
    changes: SetOption = None,
    overwrite: OverwriteOption = False,
    as_json: JsonOption = False,
) -> None:
    """Write a plan's launch for Megatron or torchtitan, or a deployment's for SGLang or vLLM."""
    from moesim.interop.export import export_launch
    from moesim.scenario.either import load

    loaded = load(scenario, changes or ())
    require_unset(changes, "--framework", "plan.framework", [framework.lower()] if framework else [])
    reserve_output(output, overwrite, loaded.input_files())
    launch = export_launch(loaded, framework, allow_oom)
    _deliver(launch.text, [*launch.caveats, *launch.notes], output, launch.to_dict() if as_json else None)


def import_files(
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE...",
            help="A Megatron launch script; a training log; configs of DeepSpeed, Accelerate, TRL, Axolotl or "
            "LLaMA-Factory; or `nvidia-smi topo -m` and topology.conf.",
        ),
    ],
    gpus: Annotated[int | None, typer.Option(help="GPUs in the job, if no file tells.")] = None,
    topology: Annotated[str | None, typer.Option(help="The cluster's preset or file, if no file tells.")] = None,
    variables: Annotated[
        list[str] | None, typer.Option("--var", metavar="NAME=VALUE", help="Fix a shell variable. Repeatable.")
    ] = None,
    arguments: Annotated[
        str | None, typer.Option("--args", metavar="'A B ...'", help="The script's own arguments, as one string.")
    ] = None,
    skip_unread: Annotated[
        bool, typer.Option("--skip-unread", help="Take a sourced file that is missing to set no variable.")
    ] = False,
    output: OutputOption = None,
    changes: SetOption = None,
    overwrite: OverwriteOption = False,
    as_json: JsonOption = False,
) -> None:
    """Turn a launch script, log or configs into a scenario, or cluster dumps into a topology. Nothing is executed."""
    from moesim.accuracy.nccl_log import is_nccl_log
    from moesim.base.documents import to_comments, to_yaml, wrapped
    from moesim.interop.discover import draft_topology, is_cluster_dump
    from moesim.interop.importing import import_launch
    from moesim.interop.logs import is_training_log
    from moesim.scenario.overrides import merged, parse_assignments

    texts = {path: read_text(path) for path in files if not is_training_log(path)}
    for path in filter(lambda path: is_nccl_log(texts[path]), texts):
        raise InputError(f"{path} is an nccl-tests log. Give it to `moesim calibrate`.")
    reserve_output(output, overwrite)
    require_unset(changes, "--gpus", "gpus", [] if gpus is None else [gpus])
    require_unset(changes, "--topology", "topology", [topology] if topology else [])

    if any(map(is_cluster_dump, texts.values())):
        if gpus is not None or variables or arguments is not None or skip_unread:
            raise InputError(
                "--gpus, --var, --args and --skip-unread apply to a launch script, not to a cluster's dumps. "
                "Leave them out."
            )
        fields = merged((key.removeprefix("topology."), v) for key, v in parse_assignments(changes or ()).items())
        draft = draft_topology(files, topology, fields)
        text = to_comments(draft.notes) + to_yaml(draft.document)
        _deliver(text, draft.notes if output else (), output, draft.to_dict() if as_json else None)
        return
    if malformed := [pair for pair in variables or () if "=" not in pair]:
        raise InputError(f"--var {malformed[0]!r} needs a name and a value, as in --var TP=4.")
    fixed = dict(pair.split("=", 1) for pair in variables or ())
    for name, value in (pair.split("=", 1) for pair in variables or ()):
        if fixed[name] != value:
            raise InputError(f"--var {name} is given twice, as {value} and as {fixed[name]}. Keep one.")
    try:
        words = None if arguments is None else shlex.split(arguments)
    except ValueError:
        raise InputError("--args ends inside a quote or after a backslash. Close it.") from None
    found = import_launch(files, gpus, topology, changes or (), fixed, words, skip_unread)
    notes = [*found.notes, *found.flag_notes()]
    text = to_comments([*(f"WARNING: {warning}" for warning in found.warnings), *notes]) + found.scenario.to_yaml()
    reserve_output(output, overwrite, found.scenario.input_files())
    _deliver(text, notes if output else (), output, found.to_dict() if as_json else None)
    for warning in found.warnings:
        errors.print(wrapped(warning, "WARNING: ", "         "), style="bold")


def _deliver(text: str, notes: Iterable[str], output: Path | None, document: dict[str, Any] | None) -> None:
    """Standard output holds only the result, so that it can be piped."""
    from moesim.base.documents import wrapped

    if output:
        write_text(output, text)
    if document is not None:
        print_json(document)
        return
    if output:
        console.print(f"Wrote {output}", soft_wrap=True)
    else:
        print(printable(text), end="")
    for note in notes:
        errors.print(wrapped(note, "Note: ", "      "))


def register(app: typer.Typer) -> None:
    app.command("export")(export)
    app.command("import")(import_files)
