"""One rank's profile as arrays: its kernels, its steps, and the host's calls that can stall it."""

import re
from array import array
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moesim.base.errors import InputError
from moesim.interop.profiles.intervals import Intervals, Times
from moesim.interop.profiles.names import KINDS, kind_of, match
from moesim.interop.profiles.stream import Arguments, Distributed, Event, read_chunks

US = 1e-6
_ON_GPU = {"kernel", "gpu_memcpy", "gpu_memset", "Kernel", "Memcpy", "Memset"}  # capitals before PyTorch 1.12
_NO_ARGUMENTS = Arguments()
_STEP = re.compile(r"ProfilerStep#\d+$")


class Kernel(NamedTuple):
    """What the launches of one kernel have in common. Only a collective has a group."""

    name: str
    collective: str = ""
    group: str = ""
    group_role: str = ""
    group_size: int = 0

    @property
    def kind(self) -> str:
        return kind_of(self.name, self.group_role, self.collective)


@dataclass(frozen=True, eq=False)
class Trace:
    """Arrays have an entry for each launch, in order of their starts."""

    path: Path
    rank: int | None
    world_size: int | None
    device: str
    kernels: list[Kernel]
    kernel: NDArray[np.int32]
    kind: NDArray[np.int8]
    """A place in `KINDS`."""
    start_s: Times
    end_s: Times
    steps: Intervals
    """As the host marked them."""
    step_count: int
    stalls: dict[str, Intervals]
    notes: list[str]

    def of(self, *kinds: str) -> NDArray[np.bool_]:
        return np.array([kind in kinds for kind in KINDS])[self.kind]

    def running(self, chosen: NDArray[np.bool_]) -> Intervals:
        return Intervals.union(self.start_s[chosen], self.end_s[chosen])

    @property
    def duration_s(self) -> Times:
        return self.end_s - self.start_s


class _Launches:
    """Events by the million, without an object for each."""

    def __init__(self) -> None:
        self._numbers: dict[str | Kernel, int] = {}
        self._columns = array("d")

    def add(self, key: str | Kernel, event: Event, operator: int) -> None:
        self._columns.extend((self._numbers.setdefault(key, len(self._numbers)), operator, event.ts, event.dur))

    def __len__(self) -> int:
        return len(self._columns) // 4

    def table(self) -> "_Table":
        kernel, operator, start_us, duration_us = np.frombuffer(self._columns).reshape(-1, 4).T
        kernels = [Kernel(key) if isinstance(key, str) else key for key in self._numbers]
        return _Table(kernels, kernel.astype(np.int32), operator, start_us, np.maximum(duration_us, 0))


class _Table(NamedTuple):
    kernels: list[Kernel]
    kernel: NDArray[np.int32]
    operator: Times
    start_us: Times
    duration_us: Times

    def where(self, *, named: list[object]) -> NDArray[np.bool_]:
        """`named` has a true value for each kernel that is wanted."""
        return np.array(named, bool)[self.kernel]

    def only(self, rows: NDArray[np.intp] | NDArray[np.bool_]) -> "_Table":
        return _Table(self.kernels, self.kernel[rows], self.operator[rows], self.start_us[rows], self.duration_us[rows])


def read_trace(path: Path) -> Trace:
    gpus, host = defaultdict[int | str, _Launches](_Launches), _Launches()
    wanted: dict[str, bool] = {}
    for chunk in read_chunks(path):
        for event in chunk.trace_events:
            if event.ph != "X":
                continue
            name, args = event.name, event.args or _NO_ARGUMENTS
            if event.cat in _ON_GPU:
                gpus[event.pid].add(
                    _collective(name, args) if args.collective or args.group_role else name, event, args.operator
                )
            elif event.cat != "gpu_user_annotation":
                if (is_wanted := wanted.get(name)) is None:
                    is_wanted = wanted[name] = _is_wanted(name)
                if is_wanted:
                    host.add(name, event, args.operator)
    calls, gpu_count = host.table(), len(gpus)
    launches = max(gpus.values(), key=len).table() if gpus else _operators(calls)
    gpus.clear()  # or a large trace would be held twice
    if not launches.duration_us.any():
        raise InputError(f"{path} holds no kernel and no operator. Profile some steps with ProfilerActivity.CUDA.")
    if not np.isfinite(launches.start_us + launches.duration_us).all():
        raise InputError(f"{path} has events whose times are not numbers. Profile the job again.")
    launches = launches.only(np.argsort(launches.start_us, kind="stable"))
    origin_us = launches.start_us[0]

    def during(named: list[object]) -> Intervals:
        own = calls.only(calls.where(named=named))
        return Intervals.union(start_s := (own.start_us - origin_us) * US, start_s + own.duration_us * US)

    stalls = [match("stalls", call.name) for call in calls.kernels]
    steps: list[object] = [bool(_STEP.match(call.name)) for call in calls.kernels]
    job, devices = chunk.distributed_info or Distributed(), chunk.device_properties
    return Trace(
        path=path,
        rank=job.rank,
        world_size=job.world_size,
        device="CPU" if not gpu_count else devices[0].name if devices else "",
        kernels=launches.kernels,
        kernel=launches.kernel,
        kind=_kinds(launches, calls),
        start_s=(start_s := (launches.start_us - origin_us) * US),
        end_s=start_s + launches.duration_us * US,
        steps=during(steps),
        step_count=steps.count(True),
        stalls={stall: during([each == stall for each in stalls]) for stall in dict.fromkeys(stalls) if stall},
        notes=[f"{path.name} holds {gpu_count} GPUs, of which the busiest was read"] if gpu_count > 1 else [],
    )


def _collective(name: str, args: Arguments) -> Kernel:
    group = f"{args.group} {args.group_ranks}".strip()
    return Kernel(name, args.collective, group, args.group_role, args.group_size)


def _is_wanted(name: str) -> bool:
    return bool(
        name.startswith(("aten::", "gloo:")) or _STEP.match(name) or match("stalls", name) or match("operators", name)
    )


def _operators(calls: _Table) -> _Table:
    """On a CPU the outermost operators stand for kernels, and gloo's threads for NCCL."""
    calls = calls.only(np.lexsort((-calls.duration_us, calls.start_us)))
    computes = calls.where(named=[call.name.startswith("aten::") for call in calls.kernels])
    end_us = np.where(computes, calls.start_us + calls.duration_us, -np.inf)
    outermost = computes & (end_us > np.maximum.accumulate(np.append(-np.inf, end_us))[:-1])
    return calls.only(outermost | calls.where(named=[call.name.startswith("gloo:") for call in calls.kernels]))


def _kinds(launches: _Table, calls: _Table) -> NDArray[np.int8]:
    kind = np.array([KINDS.index(kernel.kind) for kernel in launches.kernels], np.int8)[launches.kernel]
    of_experts = calls.operator[calls.where(named=[match("operators", call.name) for call in calls.kernels])]
    by_experts = np.isin(launches.operator, of_experts[of_experts > 0])
    kind[by_experts & (kind == KINDS.index("dense_gemm"))] = KINDS.index("expert_gemm")
    return kind
