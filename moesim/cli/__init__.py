"""The `moesim` command. Each module holds commands that import what they need only when they run."""

import atexit
import gc
import sys

import typer

from moesim.base.errors import InputError
from moesim.base.files import running_command
from moesim.cli import (
    budgeting,
    calibrating,
    dashboard,
    diagnosing,
    launching,
    measuring,
    placing,
    searching,
    simulating,
    tracing,
)
from moesim.cli.common import errors

app = typer.Typer(
    help="Predict the time, all-to-all cost and memory of Mixture-of-Experts training and serving.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for module in (
    simulating,
    budgeting,
    searching,
    tracing,
    placing,
    diagnosing,
    calibrating,
    measuring,
    launching,
    dashboard,
):
    module.register(app)


def main() -> None:
    # Importing libraries makes many objects and no garbage; looking for some takes a quarter of a short command.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    try:
        with running_command():
            app()
    except InputError as error:
        errors.print(f"Error: {error}")
        sys.exit(2)
    except (OSError, MemoryError) as error:  # a full disk, say: not the input's fault, and no use as a traceback
        errors.print(f"Error: {str(error) or 'out of memory'}")
        sys.exit(1)
