"""measure."""

import os
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from shlex import quote
from typing import TYPE_CHECKING, Annotated

import typer

from moesim.base.errors import InputError
from moesim.cli.common import JsonOption, console, errors, print_json, table

if TYPE_CHECKING:
    from moesim.measure.run import Measurement

SUITES_HELP = (
    "Suites to run, separated by commas: gemm, grouped_gemm, attention, memory_ops, launch, alltoall, "
    "skewed_alltoall, collectives, contention, moe_layer, ep_layer, step."
)


def measure(
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write, or to resume.")],
    quick: Annotated[bool, typer.Option("--quick", help="Fewer shapes and shorter timings.")] = False,
    only: Annotated[str, typer.Option(help=SUITES_HELP)] = "",
    device: Annotated[str | None, typer.Option(help="cuda or cpu; by default a GPU if there is one.")] = None,
    topology: Annotated[str | None, typer.Option(help="A preset or file to start from; by default the GPU's.")] = None,
    fuse: Annotated[bool | None, typer.Option(help="Fuse kernels with torch.compile; by default on GPUs.")] = None,
    timeout: Annotated[float, typer.Option(help="Seconds for one row, after which a rank counts as lost.")] = 300,
    profile: Annotated[bool, typer.Option("--profile", help="Also profile the training step on each rank.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Time again the rows that the folder holds.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Time kernels, collectives, an MoE layer and a training step on this machine, or on many under torchrun."""
    if not find_spec("torch"):
        raise InputError("measuring needs PyTorch 2.11 or later. Install it with: pip install torch")
    from moesim.measure import run
    from moesim.measure.ranks import MeasureError

    speaks = os.environ.get("RANK", "0") == "0"
    suites, kind = only.replace(",", " ").split(), device and device.lower()
    announce = _announcer() if speaks else None
    try:
        result = run.measure(output, quick, suites, kind, topology, fuse, timeout, announce, overwrite, profile)
    except MeasureError as error:
        errors.print(f"Error: {error}")
        raise typer.Exit(1) from None
    if speaks:
        print_json(result.to_dict()) if as_json else _show(result)


def _announcer() -> Callable[[int, int, str], None]:
    """A line for each table and no bar, since the output is usually a batch job's log."""
    announced = set()

    def announce(done: int, total: int, name: str) -> None:
        if name not in announced:
            announced.add(name)
            errors.print(f"Row {done + 1} of {total}: {name}")

    return announce


def _show(result: "Measurement") -> None:
    found, folder = result.environment, quote(result.folder)
    console.print(f"{found['ranks']} x {found['device']}, {found['backend']}, PyTorch {found['torch']}", style="bold")
    if found["backend"] == "gloo":
        console.print("These are CPU timings. They say nothing about any GPU.", style="yellow")
    rows = table("table", "rows")
    for name, count in result.rows.items():
        rows.add_row(f"{name}.csv", str(count))
    console.print(rows)
    if result.resumed:
        console.print(f"{result.resumed} of these rows were there already.")
    if result.out_of_memory:
        console.print(f"Out of memory, and skipped: {', '.join(result.out_of_memory)}", style="yellow")
    for note in result.notes:
        console.print(f"Note: {note}", style="dim")
    console.print("Next:", style="bold")
    console.print(f"  moesim calibrate {folder} -o cluster.yaml", soft_wrap=True)
    console.print(f"  moesim validate {folder} --topology cluster.yaml --report report.html", soft_wrap=True)
    for profiled in map(quote, result.profiles):
        console.print(f"  moesim diagnose {profiled} {profiled}/scenario.yaml", soft_wrap=True)


def register(app: typer.Typer) -> None:
    app.command()(measure)
