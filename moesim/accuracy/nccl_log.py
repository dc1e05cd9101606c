"""Reads the output of nccl-tests as rows of a collectives table."""

import re
from collections import Counter
from dataclasses import asdict, dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from moesim.base.errors import InputError, suggest_name
from moesim.base.files import read_text
from moesim.base.spreadsheets import MAX_TABLE_BYTES
from moesim.hardware.topology import MAX_GPUS
from moesim.interop.discover import preset_of_gpu

OPS = ("alltoall", "all_reduce", "all_gather", "reduce_scatter", "sendrecv")
_OTHER_OPS = ("broadcast", "reduce", "gather", "scatter", "hypercube", "alltoallv")
_SPLIT_BY_RANK = {"alltoall", "all_gather", "reduce_scatter"}  # their `count` is one rank's share of `size`
_TYPE_BYTES = {
    **dict.fromkeys(("int8", "uint8", "f8e4m3", "f8e5m2", "fp8_e4m3", "fp8_e5m2"), 1),
    **dict.fromkeys(("half", "bfloat16"), 2),
    **dict.fromkeys(("float", "int32", "uint32"), 4),
    **dict.fromkeys(("double", "int64", "uint64"), 8),
}
MAX_LINE_LENGTH = 2000
LARGEST_NODE = 8
RATE_TOLERANCE = 1.02

_NUMBER = r"[0-9]{1,12}(?:\.[0-9]{1,9})?(?:e[-+]?[0-9]{1,2})?"
_TIMING = rf"({_NUMBER}) ({_NUMBER}) ({_NUMBER})(?: (n/a|{_NUMBER}))?"
_ROW_START = re.compile(
    r"(?:^|[ :\]])([0-9]{1,15}) ([0-9]{1,15}) "
    rf"({'|'.join(_TYPE_BYTES)})\b"
    r"(?: (none|sum|prod|max|min|avg|mulsum)\b)?"
)
_ROW_END = re.compile(rf"() {_TIMING} {_TIMING}(?: |$)")
_ROW_END_WITH_ROOT = re.compile(rf" (-1|[0-9]{{1,6}}) {_TIMING} {_TIMING}(?: |$)")
_HEADER = re.compile(r"\bsize\s+count\s+type\b.{0,60}\balgbw\s+busbw", re.IGNORECASE)
_DEVICE = re.compile(r"\brank (\d{1,6}) (?:group \d+ )?pid \d+ on (\S+) device (\d{1,4}) \[[^\]]*\] (.+)")
_PROGRAM = re.compile(rf"(?:\b({'|'.join(OPS + _OTHER_OPS)})_perf|nccl test ({'|'.join(OPS + _OTHER_OPS)})\b)")
_WORLD = re.compile(r"\b(?:nranks |world_size=)(\d{1,6})\b")
_NODES = re.compile(r"\bnnodes (\d{1,6})\b")


class CollectiveRow(NamedTuple):
    op: str
    gpus: int
    gpus_per_node: int
    bytes_per_rank: int
    time_us: float
    """Out of place, as training runs it."""


@dataclass(frozen=True)
class NcclLog:
    rows: tuple[CollectiveRow, ...]
    gpu_name: str | None
    topology: str | None
    """The preset with that GPU."""
    notes: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"rows": [row._asdict() for row in self.rows], "notes": list(self.notes)}


class _Printed(NamedTuple):
    """nccl-tests prints fewer decimals as a figure grows, and last an exponent."""

    value: float
    rounding: float


def _printed(text: str) -> _Printed:
    return _Printed(float(text), 0.501 * 10.0 ** int(Decimal(text).as_tuple().exponent))


class _Timing(NamedTuple):
    size_bytes: int
    shares: float
    """`size` over the bytes in `count`: the number of ranks, or 1."""
    reduction: str | None
    root: str
    time_us: _Printed
    algbw: _Printed
    busbw: _Printed


def is_nccl_log(text: str) -> bool:
    return bool(_HEADER.search(text))


def read_nccl_log(
    path: str | Path, op: str | None = None, gpus: int | None = None, gpus_per_node: int | None = None
) -> NcclLog:
    """`op`, `gpus` and `gpus_per_node` supply what the log does not tell. One that contradicts it is an error."""
    text = read_text(Path(path), MAX_TABLE_BYTES)
    try:
        return parse_nccl_log(text, op, gpus, gpus_per_node)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def parse_nccl_log(
    text: str, op: str | None = None, gpus: int | None = None, gpus_per_node: int | None = None
) -> NcclLog:
    if not is_nccl_log(text):
        raise InputError("there is no `size count type ... algbw busbw` header. Give the whole output of nccl-tests.")
    if any(count is not None and not 1 <= count <= MAX_GPUS for count in (gpus, gpus_per_node)):
        raise InputError(f"--gpus and --gpus-per-node take 1 to {MAX_GPUS:,}.")
    lines = [" ".join(line[:MAX_LINE_LENGTH].lower().split()) for line in text.splitlines()]
    rows: list[CollectiveRow] = []
    notes: list[str] = []
    for run in _runs(lines):
        timings = _timings(run, notes)
        if not timings:
            raise InputError("a run holds no timing with a size above zero. Check that the test ran.")
        for timing in timings:
            _check_time(timing)
        run_text = "\n".join(run)
        hosts = {int(rank): host for rank, host, _, _ in _DEVICE.findall(run_text)}
        run_op, run_gpus = _identify(run_text, timings, hosts, op, gpus)
        per_node = _gpus_per_node(run_text, hosts, run_gpus, gpus_per_node)
        rows += [CollectiveRow(run_op, run_gpus, per_node, each.size_bytes, each.time_us.value) for each in timings]
    device = _DEVICE.search("\n".join(lines))
    name = device[4].upper() if device else None
    return NcclLog(tuple(rows), name, preset_of_gpu(name or ""), tuple(dict.fromkeys(notes)))


def _runs(lines: list[str]) -> list[list[str]]:
    """A job script often runs several tests into one file. Each has one header and one closing line."""
    runs: list[list[str]] = [[]]
    headed = closed = False
    for line in lines:
        if closed and "concluded" not in line and (_PROGRAM.search(line) or "minbytes" in line or _HEADER.search(line)):
            runs.append([])
            headed = closed = False
        if _HEADER.search(line):
            if headed:
                break
            headed = True
        closed = closed or (headed and "avg bus bandwidth" in line)
        runs[-1].append(line)
    if not closed:
        raise InputError(
            "the log is truncated: a run has no closing `Avg bus bandwidth` line. Give the whole log, or run the test "
            "again with a smaller -e if it died."
        )
    return runs


def _timings(run: list[str], notes: list[str]) -> list[_Timing]:
    timings = []
    header = next(filter(_HEADER.search, run))
    if "cputime" in header:
        raise InputError("its `cputime` column times the host's launch, not the collective. Run the test without -C 1.")
    row_end = _ROW_END_WITH_ROOT if " root " in header else _ROW_END
    in_table = False
    for line in run:
        in_table = (in_table or bool(_HEADER.search(line))) and "avg bus bandwidth" not in line
        if re.search(r"out of bounds values ?: ?[1-9]", line):
            raise InputError("the test reports wrong values, so its times cannot be trusted. Fix that and rerun it.")
        if re.search(r"\bgroup [1-9]\d* pid\b", line):
            raise InputError("the ranks were split into groups. Run the test without NCCL_TESTS_SPLIT.")
        if not in_table:
            continue
        if "truncated" in line or line.strip("# ") in ("...", "…"):
            notes.append("the log is truncated: rows were cut from its table")
        start = _ROW_START.search(line)
        end = row_end.match(line, start.end()) if start else None
        if start and end:
            size, count = int(start[1]), int(start[2])
            if size and count and float(end[2]):
                shares = size / (count * _TYPE_BYTES[start[3]])
                timings.append(_Timing(size, shares, start[4], end[1], *map(_printed, end.group(2, 3, 4))))
        elif start and int(start[1]):
            if "nccl " not in line:
                raise InputError(f"the row `{line[:70]}` is cut short or not understood. Give the log as printed.")
            notes.append(f"the row of {start[1]} bytes is skipped: NCCL's own messages split it")
    return timings


def _check_time(timing: _Timing) -> None:
    """algbw is the size over the collective's time, so each is a witness of the other."""
    time_us, algbw = timing.time_us, timing.algbw
    slowest, fastest = (timing.size_bytes / 1e3 / (time_us.value + sign * time_us.rounding) for sign in (1, -1))
    if not slowest / RATE_TOLERANCE - algbw.rounding <= algbw.value <= fastest * RATE_TOLERANCE + algbw.rounding:
        raise InputError(
            f"{timing.size_bytes} bytes in {time_us.value:g} us is not the {algbw.value:g} GB/s printed beside it. "
            "Give the log as printed, from a run without -C 1."
        )


def _bus_factor(op: str, gpus: int) -> float:
    return 1 if op == "sendrecv" else (2 if op == "all_reduce" else 1) * (gpus - 1) / gpus


def _agrees(op: str, gpus: int, timing: _Timing) -> bool:
    """Whether `op` on `gpus` ranks would have printed this row."""
    factor = _bus_factor(op, gpus)
    if op != "sendrecv" and (timing.reduction not in (None, "none")) != ("reduce" in op):
        return False
    return (
        timing.root in ("", "-1")
        and timing.shares == (gpus if op in _SPLIT_BY_RANK else 1)
        and abs(timing.busbw.value - factor * timing.algbw.value)
        <= timing.busbw.rounding + factor * timing.algbw.rounding
    )


def _identify(
    text: str, timings: list[_Timing], hosts: dict[int, str], op: str | None, gpus: int | None
) -> tuple[str, int]:
    named = {program or test for program, test in _PROGRAM.findall(text)}
    if op is not None:
        spelled = {name.replace("_", ""): name for name in OPS}.get(re.sub(r"[-_ ]|perf$", "", op.lower()))
        if spelled is None:
            raise InputError(f"--op {op!r} is not known. {suggest_name(op, OPS)}")
        if named and spelled not in named:
            raise InputError(f"--op is {spelled}, but the log is of {' and '.join(sorted(named))}. Leave --op out.")
        named = {spelled}
    if named and named.isdisjoint(OPS):
        raise InputError(f"the log is of {min(named)}, which training does not use. Run one of {', '.join(OPS)}.")

    fastest = max(timings, key=lambda timing: timing.algbw)
    told = _world_sizes(text, hosts, fastest)
    if gpus is not None and told and gpus not in told:
        raise InputError(f"--gpus is {gpus}, but the log is of {min(told)} GPUs. Leave --gpus out.")
    sizes = [gpus] if gpus else sorted(told) or _sizes_from_rates(fastest)
    fits = [
        (name, size)
        for name in OPS
        for size in sizes
        if (not named or name in named) and all(_agrees(name, size, timing) for timing in timings)
    ]
    if not (gpus or told) and (len(fits) != 1 or fits[0][0] == "sendrecv"):
        raise InputError("the log does not tell how many GPUs took part. Give --gpus.")
    if not fits:
        raise InputError(
            f"its counts and bus bandwidths are not those of {' or '.join(sorted(named) or OPS)} on {sizes[0]} GPUs. "
            "Check --op and --gpus."
        )
    if len(fits) > 1:
        options = " or ".join(f"--op {name}" for name in dict(fits))
        raise InputError(f"the log does not name its operation, and its figures suit several. Give {options}.")
    if fits[0][1] < 2:
        raise InputError("the test ran on one GPU, so it timed no link. Run it on two or more.")
    return fits[0]


def _world_sizes(text: str, hosts: dict[int, str], timing: _Timing) -> set[int]:
    """The number of ranks, from the best witness that the log has."""
    if timing.shares > 1 and timing.shares.is_integer():
        return {int(timing.shares)}
    if stated := {int(size) for size in _WORLD.findall(text)} - {0}:
        return {max(stated)}
    return {len(hosts)} if len(hosts) > 1 and len(hosts) == max(hosts) + 1 else set()


def _sizes_from_rates(timing: _Timing) -> list[int]:
    """An all-reduce's busbw is algbw x 2(n-1)/n. That tells n only if no neighbour of n prints the same."""
    gap = 2 * timing.algbw.value - timing.busbw.value
    nearest = round(2 * timing.algbw.value / gap) if gap > 0 else 2
    return [size for size in (nearest - 1, nearest, nearest + 1) if size > 1]


def _gpus_per_node(text: str, hosts: dict[int, str], gpus: int, given: int | None) -> int:
    told = None
    if len(hosts) == gpus:
        counts = set(Counter(hosts.values()).values())
        if len(counts) > 1:
            raise InputError(f"its nodes hold {min(counts)} to {max(counts)} ranks. Run with as many on each node.")
        told = counts.pop()
    elif (nodes := _NODES.search(text)) and int(nodes[1]):
        told = max(gpus // int(nodes[1]), 1)
    elif devices := {int(rank): int(device) for rank, _, device, _ in _DEVICE.findall(text)}:
        # Part of the list is enough if it shows a node's last GPU, and ranks take their node's GPUs in order.
        size = max(devices.values()) + 1
        if (gpus - 1 in devices and size > 1) or size == LARGEST_NODE:
            told = size if all(rank % size == device for rank, device in devices.items()) else None
    if given is not None and told not in (None, given):
        raise InputError(f"--gpus-per-node is {given}, but the log shows {told}. Leave it out.")
    if (per_node := told or given) is None:
        raise InputError(f"the log does not show how its {gpus} GPUs are spread over nodes. Give --gpus-per-node.")
    if gpus % (per_node := min(per_node, gpus)):
        raise InputError(f"{gpus} GPUs do not fill nodes of {per_node}. Check --gpus-per-node.")
    return per_node
