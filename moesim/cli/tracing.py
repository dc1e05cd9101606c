"""trace info, convert, capture and generate."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import moesim
from moesim.base.files import reserve_output
from moesim.cli.common import JsonOption, OverwriteOption, console, print_json, progress_bar, table
from moesim.cli.generating import generate

if TYPE_CHECKING:
    from moesim.routing.info import TraceInfo
    from moesim.routing.trace import Trace

SHOWN_LAYERS = 5
_MODEL_SUFFIXES = (".json", ".safetensors", ".bin", ".model", ".txt", ".tiktoken", ".jinja")
_READING = "What some files do not say"

TraceArgument = Annotated[Path, typer.Argument(metavar="FILE", help="A trace, or a folder of per-rank files.")]
OutputOption = Annotated[
    Path, typer.Option("--output", "-o", help="The file to write: moesim's own, or .json, .csv, .parquet or .npy.")
]
ModelOption = Annotated[str | None, typer.Option(help="A preset, a config.json, or a Hugging Face id.")]
ExpertsOption = Annotated[int | None, typer.Option(help="Routed experts in a layer.", rich_help_panel=_READING)]
PpOption = Annotated[int | None, typer.Option(help="Pipeline ranks of a Megatron run.", rich_help_panel=_READING)]
LayoutOption = Annotated[str | None, typer.Option(help="Its layout string.", rich_help_panel=_READING)]
SlotMapOption = Annotated[
    Path | None, typer.Option(help="The placement file under which slots were counted.", rich_help_panel=_READING)
]
RepeatsOption = Annotated[
    bool, typer.Option("--drop-repeats/--keep-repeats", help="Leave out runs of identical (warm-up) tokens.")
]


def _read(path: Path, model: Any, **options: Any) -> "Trace":
    with progress_bar("Reading") as progress:
        return moesim.read_trace(path, model, progress=progress, **options)


def info(
    file: TraceArgument,
    model: ModelOption = None,
    ep: Annotated[int | None, typer.Option(help="Expert-parallel ranks; 8 by default.")] = None,
    gpus_per_node: Annotated[int, typer.Option(help="Ranks in a node.")] = 8,
    every_layer: Annotated[bool, typer.Option("--layers", help="List every layer, not only the worst.")] = False,
    drop_repeats: RepeatsOption = True,
    experts: ExpertsOption = None,
    pp: PpOption = None,
    layout: LayoutOption = None,
    slot_map: SlotMapOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show a trace's skew by layer, expert and rank, and what looks suspect."""
    known = None if model is None else moesim.load_model(model)
    trace = _read(file, known, experts=experts, pp=pp, layout=layout, slot_map=slot_map, drop_repeats=drop_repeats)
    result = moesim.trace_info(trace, known, ep, gpus_per_node)
    return print_json(result.to_dict()) if as_json else _show_info(result, every_layer)


def convert(
    file: TraceArgument,
    output: OutputOption,
    model: ModelOption = None,
    drop_repeats: RepeatsOption = True,
    experts: ExpertsOption = None,
    pp: PpOption = None,
    layout: LayoutOption = None,
    slot_map: SlotMapOption = None,
    overwrite: OverwriteOption = False,
    as_json: JsonOption = False,
) -> None:
    """Save a trace in another format, with MoE layers and logical ids only."""
    from moesim.routing.formats import check_trace_output, trace_files

    reserve_output(output, overwrite, [file, *trace_files(file), *([slot_map] if slot_map else [])])
    check_trace_output(output)
    trace = _read(file, model, experts=experts, pp=pp, layout=layout, slot_map=slot_map, drop_repeats=drop_repeats)
    _save(trace, output, as_json)


def capture(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face id, or a model's folder.")],
    text: Annotated[Path, typer.Option(help='Plain text, or .jsonl with a "text" on each line.')],
    output: OutputOption,
    seq_len: Annotated[int, typer.Option(help="Most tokens in a sequence.")] = 4096,
    max_tokens: Annotated[int | None, typer.Option(help="Stop after this many tokens.")] = None,
    device: Annotated[str | None, typer.Option(help="As cpu or cuda:1; a GPU if there is one.")] = None,
    dtype: Annotated[str, typer.Option(help="auto (the checkpoint's), float32, bfloat16 or float16.")] = "auto",
    overwrite: OverwriteOption = False,
    as_json: JsonOption = False,
) -> None:
    """Run a Hugging Face MoE model over text, and record the experts that it chooses."""
    from moesim.routing.formats import check_trace_output

    model_files = [path for path in Path(model).expanduser().glob("*") if path.suffix in _MODEL_SUFFIXES]
    reserve_output(output, overwrite, [text, *model_files])
    check_trace_output(output)
    with progress_bar("Routing tokens") as progress:
        trace = moesim.capture_trace(
            model, text, seq_len=seq_len, max_tokens=max_tokens, device=device, dtype=dtype, progress=progress
        )
    _save(trace, output, as_json)


def _save(trace: "Trace", output: Path, as_json: bool) -> None:
    moesim.write_trace(trace, output)
    notes = [*trace.suspect, *trace.notes]
    if trace.ids is not None and output.suffix.lower() == ".json":
        notes.append("JSON holds counts alone. To keep each token's experts, end the name in .npz.")
    if as_json:
        sizes = {name: getattr(trace, name) for name in ("name", "tokens", "layers", "experts", "top_k")}
        print_json({"path": str(output), **sizes, "notes": notes})
        return
    console.print(f"Wrote {output}: {_shape(trace)}")
    for note in notes:
        console.print(f"- {note}")


def _shape(trace: "Trace | TraceInfo") -> str:
    known = [f"top-{trace.top_k}", f"{trace.tokens:,} tokens"] if trace.top_k else []
    return ", ".join([f"{trace.layers} MoE layers of {trace.experts} experts", *known])


def _show_info(result: "TraceInfo", every_layer: bool) -> None:
    console.print(result.name, style="bold")
    console.print(f"{_shape(result)}, {'token by token' if result.per_token else 'counts only'}\n")
    busiest = sorted(range(result.ep), key=lambda rank: -result.rank_load[rank])[:4]
    summary = table("", "", "", left=3)
    summary.add_row(
        "Expert imbalance", f"{result.expert_imbalance:.2f}", f"max/mean; {result.worst_expert_imbalance:.2f} at worst"
    )
    summary.add_row(
        "Rank imbalance",
        f"{result.rank_imbalance:.2f}",
        f"at EP{result.ep}, contiguous; {result.worst_rank_imbalance:.2f} at worst",
    )
    summary.add_row("Busiest ranks", "", ", ".join(f"{rank} ({result.rank_load[rank]:.2f}x)" for rank in busiest))
    summary.add_row("Dead experts", f"{result.dead_experts:,}", f"of {result.layers * result.experts:,}")
    if result.nodes_per_token is None:
        summary.add_row("Nodes per token", "-", "needs top-k: give --model")
    else:
        nodes, how = -(-result.ep // result.gpus_per_node), "" if result.per_token else " (modelled)"
        detail = f"of {nodes}, and {result.ranks_per_token:.2f} ranks of {result.ep}{how}"
        summary.add_row("Nodes per token", f"{result.nodes_per_token:.2f}", detail)
    if result.drift is None:
        summary.add_row("Drift", "-", "needs more than one step")
    else:
        summary.add_row("Drift", f"{result.drift:.1%}", "of routed tokens move between its two halves")
    summary.add_row("Switch aux loss", f"{result.aux_loss:.3f}", "from shares of routed tokens; 1 is even")
    by_ep = table("EP", *map(str, result.rank_imbalance_by_ep))
    by_ep.add_row("Rank imbalance", *(f"{value:.2f}" for value in result.rank_imbalance_by_ep.values()))

    cells = {"expert_imbalance": ".2f", "busiest_expert": "d", "rank_imbalance": ".2f", "busiest_rank": "d"}
    cells = {"layer": "d", **cells, "dead_experts": "d", "aux_loss": ".3f"}
    layers = table(
        "Layer" if every_layer else "Worst layers", "Experts", "busiest", "Ranks", "busiest", "Dead", "Aux loss"
    )
    worst = sorted(range(result.layers), key=lambda row: -result.by_layer["rank_imbalance"][row])[:SHOWN_LAYERS]
    for row in range(result.layers) if every_layer else worst:
        layers.add_row(*(format(result.by_layer[name][row], style) for name, style in cells.items()))
    console.print(summary, "", by_ep, "", layers)
    if result.suspect or result.notes:
        console.print()
    for line in (*(f"Suspect: {each}" for each in result.suspect), *(f"- {each}" for each in result.notes)):
        console.print(line)


def register(app: typer.Typer) -> None:
    trace = typer.Typer(help="Inspect, convert, capture and generate routing traces.", no_args_is_help=True)
    for command in (info, convert, capture, generate):
        trace.command()(command)
    app.add_typer(trace, name="trace")
