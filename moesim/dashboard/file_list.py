"""A page's uploaded files and its options. They are kept as the fields of its task, which a work file holds."""

import filecmp
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import streamlit as st

from moesim.base.errors import InputError
from moesim.base.files import locate
from moesim.base.schema import parse
from moesim.dashboard.controls import bound, bound_text, uploader
from moesim.dashboard.editor import AnyEditor
from moesim.dashboard.tasks.task import OnFiles

TaskT = TypeVar("TaskT", bound=OnFiles)


@dataclass(frozen=True)
class FileList(Generic[TaskT]):
    visit: AnyEditor
    kind: type[TaskT]
    key: str

    @property
    def task(self) -> TaskT:
        try:
            return parse(self.kind, self.visit.store.documents.get(self.key, {}), self.key)
        except InputError:  # from a work file that was edited; it is said once
            del self.visit.store.documents[self.key]
            raise

    def change(self, name: str, value: Any) -> None:
        with self.visit.attempt(self.key):
            self.visit.store.documents[self.key] = self.task.replace(**{name: value}).given()

    def option(self, name: str, options: Sequence[Any] | None = None) -> dict[str, Any]:
        """Arguments for the toggle or the list of one of the task's fields."""
        return bound(f"{self.key}-{name}", getattr(self.task, name), partial(self.change, name), options)

    def typed(self, name: str) -> dict[str, Any]:
        """As `option`, for a box."""
        return bound_text(f"{self.key}-{name}", getattr(self.task, name), partial(self.change, name))

    def add(self, name: str) -> None:
        """The same file again, alone or among others, does not count twice."""
        saved, listed = self.visit.folder / name, self.task.files
        names = [f"{name}/{path.name}" for path in sorted(saved.iterdir())] if saved.is_dir() else [name]
        self.change("files", [*listed, *(new for new in names if not any(self._is_copy(new, old) for old in listed))])

    def _is_copy(self, new: str, old: str) -> bool:
        first, second = (locate(name, self.visit.folder) for name in (new, old))
        return first.name == second.name and filecmp.cmp(first, second, shallow=False)

    def show(self, upload_kind: str, label: str, about: str) -> None:
        uploader(self.visit, upload_kind, label, about, self.add, several=True)
        if files := self.task.files:
            listed = bound(f"{self.key}-files", list(files), partial(self.change, "files"), files)
            st.multiselect("In use", format_func=partial(_label, files), wrap=True, **listed)


def _label(files: tuple[str, ...], file: str) -> str:
    alike = [each for each in files if Path(each).name == Path(file).name]
    return f"{Path(file).name} ({alike.index(file) + 1})" if file in alike[1:] else Path(file).name
