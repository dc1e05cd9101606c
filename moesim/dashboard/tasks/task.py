"""What every kind of long work has in common."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar

from pydantic import Field

from moesim.base.errors import InputError
from moesim.base.schema import Record

MAX_FILES = 1024


@dataclass(frozen=True)
class Context:
    folder: Path
    """The visitor's. Turn the name of an upload into its path with `locate(name, folder)`."""
    progress: Callable[[int, int], None]
    say: Callable[[str], None]
    """A line under the progress bar."""


class Task(Record):
    """Its fields are its options. A visitor has one result of each subclass."""

    title: ClassVar[str]
    """A noun, as in "this search"."""
    is_quick: ClassVar[bool] = False
    """It follows every change of a control, so it has a queue of its own and waits for no search."""
    is_saved: ClassVar[bool] = True
    """In a work file. One that its page starts unasked need not be."""

    def run(self, scenario: Any, context: Context) -> Any:
        """In a worker. The options may come from an uploaded file, so limits are checked here.

        It must start no processes, since those would not be confined.
        """
        raise NotImplementedError

    def depends_on(self, document: Mapping[str, Any]) -> Mapping[str, Any]:
        """The part of a scenario that the result follows from."""
        return document


class OnFiles(Task):
    files: tuple[str, ...] = Field((), max_length=MAX_FILES)


def task_named(name: str) -> type[Task]:
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        import_module(f"{__package__}.{module.name}")
    kinds = Task.__subclasses__()
    for kind in kinds:  # it grows, by the subclasses of each
        if kind.__name__ == name:
            return kind
        kinds += kind.__subclasses__()
    raise InputError(f"this moesim has no {name[:40]!r}. Open the file in the version that saved it.")
