"""The profiles of a job's ranks, read together."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from moesim.base.errors import InputError
from moesim.interop.profiles.collectives import Series, match_collectives, waits_s
from moesim.interop.profiles.names import COMMUNICATION, without_parameters
from moesim.interop.profiles.stream import is_profile
from moesim.interop.profiles.totals import Totals, mean_of, totals_of
from moesim.interop.profiles.trace import Trace, read_trace

UNSORTED_LISTED = 50
LONGEST_NAME_LISTED = 200


@dataclass(frozen=True, eq=False)
class Profile:
    ranks: dict[Trace, Totals]
    collectives: list[Series]
    """Those that were found on several ranks."""

    @cached_property
    def mean(self) -> Totals:
        return mean_of(list(self.ranks.values()))

    @property
    def first(self) -> Trace:
        return next(iter(self.ranks))

    @property
    def marked_s(self) -> float:
        """The span, or the steps that the host marked if it worked before the first kernel or after the last."""
        return fmean(max(totals.span_s, trace.steps.seconds) for trace, totals in self.ranks.items())

    @property
    def step_time_s(self) -> float | None:
        """None if no steps are marked."""
        return self.marked_s / self.first.step_count if self.first.step_count else None

    @property
    def notes(self) -> list[str]:
        return [note for trace in self.ranks for note in trace.notes]

    def unsorted(self) -> list[dict[str, Any]]:
        """The kernels that no rule knows, longest first, with their share of all kernels' time."""
        seconds, all_s = Counter[str](), sum(trace.duration_s.sum() for trace in self.ranks)
        for trace in self.ranks:
            own = trace.of("unsorted")
            totals_s = np.bincount(trace.kernel[own], trace.duration_s[own])
            for number in np.flatnonzero(totals_s):
                seconds[without_parameters(trace.kernels[number].name)[:LONGEST_NAME_LISTED]] += totals_s[number]
        return [
            {"name": name, "time_s": float(own_s / len(self.ranks)), "share": float(own_s / all_s)}
            for name, own_s in seconds.most_common()
        ]

    def to_dict(self) -> dict[str, Any]:
        """Times are over the whole profile, and means over the ranks."""
        mean, unsorted, is_split = self.mean, self.unsorted(), bool(self.collectives)
        return {
            "gpu": self.first.device or None,
            "world_size": self.first.world_size,
            "steps": self.first.step_count or None,
            "step_time_s": self.step_time_s,
            **asdict(mean),
            "transfer_s": sum(mean.breakdown_s[part] for part in COMMUNICATION) if is_split else None,
            "waiting_s": mean.breakdown_s["waiting"] if is_split else None,
            "unsorted_share": sum(each["share"] for each in unsorted),
            "unsorted": unsorted[:UNSORTED_LISTED],
            "ranks": [{"rank": each.rank, "file": str(each.path), **asdict(own)} for each, own in self.ranks.items()],
        }


def profiles_in(folder: Path) -> list[Path]:
    """At any depth, as trainers make a folder for each node or each profiled step."""
    named = (path for path in sorted(folder.rglob("*")) if path.name.lower().endswith((".json", ".json.gz")))
    found = [path for path in named if path.is_file() and not path.name.startswith(".") and is_profile(path)]
    if not found:
        raise InputError(f"{folder} holds no PyTorch profile (.json or .json.gz). Name the files that you mean.")
    return found


def read_profile(paths: str | Path | Iterable[str | Path]) -> Profile:
    """A file for each rank, or folders of them."""
    given = map(Path, [paths] if isinstance(paths, str | Path) else paths)
    files = {file.resolve(): file for path in given for file in (profiles_in(path) if path.is_dir() else [path])}
    by_rank: dict[int, Trace] = {}
    for at, trace in enumerate(map(read_trace, files.values())):
        rank = at if trace.rank is None else trace.rank
        _require_same_steps(trace, by_rank, rank)
        if trace.rank is None and len(files) > 1:
            trace = replace(trace, notes=[*trace.notes, f"{trace.path.name} names no rank, and is called rank {rank}"])
        by_rank[rank] = replace(trace, rank=rank)
    traces = [by_rank[rank] for rank in sorted(by_rank)]
    matched = match_collectives(traces)
    transfers_s = [series.transfer_s() for series in matched]
    return Profile({trace: totals_of(trace, waits_s(trace, matched, transfers_s)) for trace in traces}, matched)


def _require_same_steps(trace: Trace, others: dict[int, Trace], rank: int) -> None:
    remedy = "Give one profile for each rank, all of the same steps of one job."
    first = next(iter(others.values()), trace)
    if (first.world_size, first.step_count) != (trace.world_size, trace.step_count):
        one, other = (
            f"{each.path} has {each.step_count} steps of {each.world_size or 1} ranks" for each in (first, trace)
        )
        raise InputError(f"{one}, and {other}. {remedy}")
    if rank in others:
        raise InputError(f"{others[rank].path} and {trace.path} are both of rank {rank}. {remedy}")
