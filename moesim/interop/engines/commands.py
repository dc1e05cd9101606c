"""Command lines whose words stay text in a shell."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Options = Sequence[tuple[str, Any]]
"""By name without the dashes. True is a switch, a list is several values, and None or False is left out."""
ROUTER_PORT = 8000
QUANTIZATIONS = {"fp8": "fp8", "nvfp4": "modelopt_fp4", "mxfp4": "mxfp4"}
"""As both engines spell them. INT4 comes in several formats, so the checkpoint names its own."""


class Expanded(NamedTuple):
    """A word that names variables of the script. It never holds a user's text."""

    text: str


MODEL, ROUTER_HOST = Expanded("$MODEL"), Expanded("$ROUTER_HOST")


@dataclass(frozen=True)
class Command:
    program: str
    options: Options
    environment: Mapping[str, Any] = field(default_factory=dict)


def quoted(word: Any) -> str:
    return f'"{word.text}"' if isinstance(word, Expanded) else shlex.quote(str(word))


def option_lines(options: Options) -> list[str]:
    lines = []
    for name, value in options:
        if value is True:
            lines.append(f"--{name}")
        elif value is not None and value is not False:
            lines.append(" ".join([f"--{name}", *map(quoted, value if isinstance(value, list) else [value])]))
    return lines
