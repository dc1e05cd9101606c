"""Reads the frameworks' data files: what each can run, its defaults, and which constants describe it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml


class Features(NamedTuple):
    """What a framework can run."""

    schedules: Sequence[str]
    dispatchers: Sequence[str]
    recompute: Sequence[str]
    precisions: Sequence[str]
    zero_stages: Sequence[int]
    cuda_graphs: Sequence[str] = ()
    rank_orders: Sequence[str] = ()
    """Empty where any order can be had."""
    a2a_overlap: bool = False
    shared_expert_overlap: bool = False
    expert_tp: bool = False
    drops_tokens: bool = False
    uneven_rounds: bool = False
    """Interleaving takes any number of micro-batches that splits into equal rounds."""


class Software(NamedTuple):
    """How one release of a framework behaves."""

    scopes: tuple[str, ...]
    """Of its constants, general first. The last names the profile."""
    trains_mtp: bool = True
    fp8_dispatch: bool = False
    fp8_saves: bool = False
    fp32_router_input: bool = False
    recompute_stops_early: bool = False
    """Recomputation ends at the last tensor that backward needs, which is before the combine."""
    reserves_sms: bool = False
    """GEMMs leave the dispatcher's SMs free at all times, and not only while it runs."""
    keeps_placeholder_gradients: bool = False
    """One for each weight shape, where autograd makes one gradient at a time."""

    @property
    def name(self) -> str:
        return self.scopes[-1]


class Profile(NamedTuple):
    """A further scope of constants, for the plans that meet all of its conditions."""

    scope: str
    since: str = ""
    before: str = "never"
    precision: str = ""
    cuda_graphs: str = ""

    def applies(self, release: str, precision: str, cuda_graphs: Sequence[str]) -> bool:
        in_time = self.since <= release < self.before
        return in_time and self.precision in ("", precision) and self.cuda_graphs in ("", *cuda_graphs)


class Framework(NamedTuple):
    runs: Features
    defaults: Mapping[str, Any]
    """For open plan fields, where the plan allows them."""
    behaviour: Software
    profiles: Sequence[Profile]

    def software(self, release: str, precision: str, cuda_graphs: Sequence[str]) -> Software:
        scopes = [each.scope for each in self.profiles if each.applies(release, precision, cuda_graphs)]
        return self.behaviour._replace(scopes=tuple(dict.fromkeys((*self.behaviour.scopes, *scopes))))


def _read(path: Path) -> Framework:
    data = yaml.load(path.read_text(encoding="utf-8"), yaml.CSafeLoader)
    behaviour = Software((path.stem,), **data.get("behaviour", {}))
    profiles = [Profile(**each) for each in data.get("profiles", ())]
    return Framework(Features(**data["runs"]), data.get("defaults", {}), behaviour, profiles)


FRAMEWORKS = {path.stem: _read(path) for path in sorted(Path(__file__).parent.glob("*.yaml"))}
BARE_KERNELS = FRAMEWORKS["pytorch"].behaviour
"""moesim's own measuring stack."""
SOFTWARE_SCOPES = (*FRAMEWORKS, *dict.fromkeys(each.scope for one in FRAMEWORKS.values() for each in one.profiles))
