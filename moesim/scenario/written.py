"""What both kinds of scenario keep of the user's file, so that they can be changed and written out again."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypeVar

from yaml.representer import RepresenterError

from moesim.base.documents import read_document, to_yaml
from moesim.base.errors import InputError
from moesim.base.files import locate
from moesim.base.schema import tidy_keys
from moesim.routing.placement import Placement
from moesim.scenario.overrides import Overrides, apply_changes, changes_of, layered

Source = str | Path | Mapping[str, Any]
_PLACEMENTS = ("placement", "prefill_placement")


@dataclass(frozen=True, kw_only=True)
class Written:
    name: str
    document: dict[str, Any] = field(repr=False, compare=False)
    """What the user wrote, with overrides applied. Its paths are relative to `folder`."""
    folder: Path = field(repr=False, compare=False)
    path: Path | None = field(default=None, repr=False, compare=False)
    named_files: tuple[Path, ...] = field(default=(), repr=False, compare=False)
    """Those that the model, the topology, the documents' lengths and the requests are read from."""
    overrides: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)
    """Those in `document`, by dotted field."""

    def _reread(self, document: Mapping[str, Any]) -> Self:
        raise NotImplementedError

    def override(self, changes: Mapping[str, Any]) -> Self:
        """A copy with dotted fields changed, as `--set` does: `{"plan.ep": 32}`. None removes a field.

        An earlier override of `topology.nic_gbps` outlasts a later one of `topology`, as it would in one mapping.
        """
        changes = changes_of(changes)
        applied = layered(self.overrides, changes)
        changed = self._reread(apply_changes(self.document, applied))
        made_in_memory: dict[str, Any] = {
            name: each
            for name, each in self._placements().items()
            if isinstance(each, Placement) and name not in changes
        }
        replaced = tuple(f"{name}." for name in changes)
        untouched = {name: value for name, value in self.overrides.items() if not name.startswith(replaced)}
        return replace(changed, overrides=untouched | applied, **made_in_memory)

    def _placements(self) -> dict[str, Placement | str | None]:
        return {name: getattr(self, name, None) for name in _PLACEMENTS}

    def to_yaml(self) -> str:
        try:
            return to_yaml({"version": 1, **self.document})
        except RepresenterError:
            raise InputError("the scenario holds an object made in memory. Save it to a file, and name that.") from None

    def input_files(self) -> list[Path]:
        """The files that an output must not replace."""
        files = [path for path in (self.path, *self.named_files) if path]
        files += [
            Path(each) for each in self._placements().values() if isinstance(each, str) and Path(each).is_absolute()
        ]
        if isinstance(trace := self.routing.trace, Path):  # type: ignore[attr-defined]
            from moesim.routing.formats import trace_files

            files += trace_files(trace)
        return files


WrittenT = TypeVar("WrittenT", bound=Written)


def read_scenario(
    source: Source, overrides: Overrides, build: Callable[[Mapping[str, Any], Path, Path | None], WrittenT]
) -> WrittenT:
    changes = changes_of(overrides)
    if isinstance(source, Mapping):
        scenario = build(apply_changes(source, changes), Path.cwd(), None)
    else:
        path = Path(source).absolute()
        scenario = build(apply_changes(read_document(Path(source)), changes), path.parent, path)
    return replace(scenario, overrides=changes)


def is_serving(document: Mapping[str, Any]) -> bool:
    keys = tidy_keys(document).keys()
    if (serving := sorted(keys & {"serve", "workload"})) and "plan" in keys:
        raise InputError(f"`plan` is for training and `{serving[0]}` for serving. Keep one of them in a scenario.")
    return bool(serving)


def placement_source(source: Any, folder: Path, names: Sequence[str]) -> str:
    if not isinstance(source, str | Path):
        raise InputError(f"placement should be {', '.join(names)} or a file's path.")
    name = str(source).strip().lower().replace("_", "-")
    return name if name in names else str(locate(str(source).strip(), folder).absolute())
