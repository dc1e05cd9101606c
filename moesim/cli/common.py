"""Options and output that the commands share."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from moesim.base.errors import InputError
from moesim.base.units import printable

ScenarioArgument = Annotated[Path, typer.Argument(metavar="SCENARIO", help="A scenario file, YAML or JSON.")]
SetOption = Annotated[
    list[str] | None, typer.Option("--set", metavar="FIELD=VALUE", help="Change a field, as in plan.ep=32. Repeatable.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
OverwriteOption = Annotated[bool, typer.Option("--overwrite", help="Replace the output if it exists.")]


class _Console(Console):
    """Names from users' files stay text: markup is off, and escape codes are spelled out."""

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)


console = _Console(markup=False, highlight=False, emoji=False)
errors = _Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def require_unset(overrides: Iterable[str] | None, option: str, field: str, values: Iterable[Any]) -> None:
    """`option` gives `field` these values, so --set must not give it another."""
    from moesim.scenario.overrides import merged, parse_assignments

    changes = parse_assignments(overrides or ())
    for value in values:
        try:
            merged([*changes.items(), (field, value)])
        except InputError as error:
            raise InputError(f"--set and {option} disagree: {error}") from None


def show_caveats(caveats: Iterable[str]) -> None:
    show_footnotes(f"Caveat: {caveat}" for caveat in caveats)


def show_footnotes(lines: Iterable[str]) -> None:
    for line in lines:
        console.print(line, style="yellow")


def print_json(document: dict[str, Any]) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))


def table(*headers: str, left: int = 1) -> Table:
    """A plain table whose first `left` columns hold text, and the rest figures."""
    columns = [
        Column(header, justify="left" if at < left else "right", overflow="fold") for at, header in enumerate(headers)
    ]
    return Table(*columns, box=None, pad_edge=False, show_header=any(headers), header_style="bold")


@contextmanager
def progress_bar(description: str) -> Iterator[Callable[[int, int], None]]:
    """Yields a callback that takes the work done and its total. The bar shows only on a terminal."""
    from rich.progress import Progress

    with Progress(console=errors, transient=True, disable=not errors.is_terminal, redirect_stdout=False) as bar:
        task = bar.add_task(description, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
