"""trace generate."""

from pathlib import Path
from typing import Annotated

import typer

import moesim
from moesim.base.files import reserve_output
from moesim.cli.common import JsonOption, OverwriteOption, console, print_json, progress_bar, table


def generate(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A preset, a config.json, or a Hugging Face id.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The trace file to write.")],
    policy: Annotated[
        str | None,
        typer.Option(
            help="natural (the default), young, balanced, softmax, sigmoid, noisy, sampled, switch, gshard, "
            "deepseek-v2, deepseek-v3, sinkhorn, base, expert-choice, hash, random, zipf or collapsed."
        ),
    ] = None,
    tokens: Annotated[int, typer.Option(help="Tokens in the trace.")] = 32768,
    seq_len: Annotated[int, typer.Option(help="Tokens in a sequence; capacity applies to each.")] = 4096,
    overrides: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="FIELD=VALUE",
            help="A routing or model field, as in seed=1, capacity_factor=1.25 or model.layers=8. Repeatable.",
        ),
    ] = None,
    overwrite: OverwriteOption = False,
    as_json: JsonOption = False,
) -> None:
    """Write the trace that a routing policy would give."""
    from moesim.routing.formats import check_trace_output
    from moesim.scenario.overrides import apply_changes, merged, parse_assignments

    reserve_output(output, overwrite, [Path(model).expanduser()])
    check_trace_output(output)
    pairs = [
        (key if key.startswith(("model.", "routing.")) else f"routing.{key}", value)
        for key, value in parse_assignments(overrides or ()).items()
    ]
    if policy:
        pairs.append(("routing", policy))
    document = apply_changes({"model": model, "routing": "natural"}, merged(pairs))
    with progress_bar("Routing layers") as progress:
        trace = moesim.generate_trace(document["model"], document["routing"], tokens, seq_len, progress)
    moesim.write_trace(trace, output)
    if as_json:
        sizes = {"tokens": tokens, "layers": trace.layers, "experts": trace.experts, "top_k": trace.top_k}
        return print_json({"path": str(output), "name": trace.name, **sizes, "notes": list(trace.notes)})
    console.print(f"Wrote {output}: {tokens:,} tokens, {trace.layers} MoE layers of {trace.experts} experts")
    notes = table("", "", left=2)
    for note in trace.notes:
        notes.add_row("-", note)
    return console.print(notes)
