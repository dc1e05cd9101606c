"""Collectives, and compute that overlaps with them. All groups of one size run at once, as they do in training."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from math import ceil

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from moesim.measure.bench import SHRINK_ON_CPU, Bench, Run, Timing
from moesim.measure.operators import attention
from moesim.measure.suites.case import Case, chosen, spaced
from moesim.measure.suites.kernels import MEMORY_OPS, attention_inputs, gemm_run, grouped_run

KIB, MIB = 2**10, 2**20
ELEMENT_BYTES = 2
MAX_SKEWED_RANKS = 128  # their matrix must fit in one CSV cell
HOT = 3
OUTLAST = 2.5
# PyTorch 2.13 renamed these two.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def _message_bytes(bench: Bench, size_bytes: int, gpus: int) -> int:
    """Whole 16-byte words for each peer."""
    return ceil(size_bytes / (1 if bench.on_gpu else 4 * SHRINK_ON_CPU) / gpus / 16) * gpus * 16


def _buffer(bench: Bench, size_bytes: int) -> Tensor:
    """Zeros, so that repeated sums stay finite."""
    return torch.zeros(size_bytes // ELEMENT_BYTES, dtype=torch.bfloat16, device=bench.device)


def _pass_on(inbox: Tensor, outbox: Tensor, group: dist.ProcessGroup) -> None:
    rank, size = group.rank(), group.size()
    send = dist.P2POp(dist.isend, outbox, group=group, group_peer=(rank + 1) % size)
    receive = dist.P2POp(dist.irecv, inbox, group=group, group_peer=(rank - 1) % size)
    for work in dist.batch_isend_irecv([send, receive]):
        work.wait()


def time_collective(bench: Bench, op: str, gpus: int, size_bytes: int) -> Timing:
    """`size_bytes` is the whole buffer, as nccl-tests counts it."""
    group, whole = bench.ranks.group(gpus), _buffer(bench, size_bytes)
    other = _buffer(bench, size_bytes // gpus if op in ("all_gather", "reduce_scatter") else size_bytes)
    runs: dict[str, Run] = {
        "alltoall": partial(dist.all_to_all_single, other, whole, group=group),
        "all_reduce": partial(dist.all_reduce, whole, group=group),
        "all_gather": partial(_all_gather, whole, other, group=group),
        "reduce_scatter": partial(_reduce_scatter, other, whole, group=group),
        "sendrecv": partial(_pass_on, other, whole, group),
    }
    return bench.time(runs[op], launch="queued")


def link_bytes_per_s(bench: Bench, gpus: int, sharing: int) -> float:
    """What a large all-to-all moves over a link that `sharing` neighbours use together."""
    size_bytes = _message_bytes(bench, 256 * MIB, gpus)
    return sharing * size_bytes * (1 - sharing / gpus) / time_collective(bench, "alltoall", gpus, size_bytes).seconds


def _collectives(bench: Bench, ops: list[str], sizes_bytes: list[int]) -> Iterator[Case]:
    for gpus, op, size in product(bench.ranks.group_sizes(every=not bench.quick), ops, sizes_bytes):
        size_bytes = _message_bytes(bench, size, gpus)
        cells = {"gpus": gpus, "op": op, "bytes_per_rank": size_bytes}
        yield Case("collectives", cells, partial(_collective, op, gpus, size_bytes))


def _collective(op: str, gpus: int, size_bytes: int, bench: Bench) -> dict[str, float]:
    return time_collective(bench, op, gpus, size_bytes).cells()


def even_all_to_alls(bench: Bench) -> Iterator[Case]:
    sizes = chosen(
        bench, [64 * KIB, 4 * MIB, 32 * MIB, 256 * MIB], [512 * KIB, 16 * MIB, 64 * MIB, 128 * MIB, 512 * MIB]
    )
    return _collectives(bench, ["alltoall"], sizes)


def other_collectives(bench: Bench) -> Iterator[Case]:
    sizes = chosen(bench, [MIB, 256 * MIB], [64 * KIB, 16 * MIB])
    return _collectives(bench, ["all_reduce", "all_gather", "reduce_scatter", "sendrecv"], sizes)


def _patterns(gpus: int) -> dict[str, NDArray[np.float64]]:
    """[from, to] weights."""
    hot = np.ones((gpus, gpus))
    hot[:, 0] = HOT
    falling = np.ones((gpus, 1)) / np.arange(1, gpus + 1)
    scattered = np.random.default_rng(gpus).lognormal(0, 0.8, (gpus, gpus))
    return {"hot receiver": hot, "hot sender": hot.T, "zipf receivers": falling, "lognormal": scattered}


def skewed_all_to_alls(bench: Bench) -> Iterator[Case]:
    sizes = [gpus for gpus in bench.ranks.group_sizes(every=False) if gpus <= MAX_SKEWED_RANKS]
    for gpus, size in product(sizes, chosen(bench, [128 * MIB], [32 * MIB, 256 * MIB])):
        for pattern, weights in _patterns(gpus).items():
            sent_kib = np.ceil(weights / weights.sum(1).mean() * _message_bytes(bench, size, gpus) / KIB).astype(int)
            cells = {"pattern": pattern, "gpus": gpus, "sent_kib": " / ".join(map(spaced, sent_kib))}
            yield Case("skewed_alltoall", cells, partial(_skewed, sent_kib * KIB))


def _skewed(sent_bytes: NDArray[np.int64], bench: Bench) -> dict[str, float]:
    group = bench.ranks.group(len(sent_bytes))
    received, sent = sent_bytes[:, group.rank()], sent_bytes[group.rank()]
    inbox, outbox = (_buffer(bench, int(each.sum())) for each in (received, sent))
    in_splits, out_splits = ((each // ELEMENT_BYTES).tolist() for each in (received, sent))
    run = partial(dist.all_to_all_single, inbox, outbox, in_splits, out_splits, group)
    return bench.time(run, launch="queued").cells()


def _attention_run(bench: Bench, heads: int, length: int, width: int) -> Run:
    return partial(attention, *attention_inputs(bench, 1, length, heads, heads, width, width))


# An op's name ends in its sizes: m x n x k; experts x rows of each x inputs x outputs; heads x length x width; and
# rows x width.
_OVERLAPPED: dict[str, Callable[..., Run]] = {
    "gemm": lambda bench, *sizes: gemm_run(bench, "bf16", "nt", *sizes),
    "grouped_gemm": lambda bench, experts, rows, *sizes: grouped_run(bench, "fwd", np.full(experts, rows), *sizes),
    "attention": _attention_run,
    "swiglu": lambda bench, *sizes: MEMORY_OPS["swiglu"][1](bench, *sizes),
}


def contention(bench: Bench) -> Iterator[Case]:
    sized = bench.sized
    shapes = {
        "gemm": (sized(4096), sized(7168), sized(7168)),
        "grouped_gemm": (4, sized(8192), sized(7168), sized(4096)),
        "attention": (sized(64), sized(4096), 128),
        "swiglu": (sized(32768), sized(2048)),
    }
    for (op, sizes), held in product(shapes.items(), (0, "nccl") if bench.ranks.size > 1 else ()):
        cells = {"op": f"{op}_{'x'.join(map(str, sizes))}", "sms_held": held}
        yield Case("contention", cells, partial(_contended, op, sizes, bool(held)))


def _contended(op: str, sizes: tuple[int, ...], beside_transfers: bool, bench: Bench) -> dict[str, float]:
    run, gpus = _OVERLAPPED[op](bench, *sizes), bench.ranks.size
    if not beside_transfers:
        return bench.time(run).cells()
    size_bytes = _message_bytes(bench, 256 * MIB, gpus)
    transfer_s = time_collective(bench, "alltoall", gpus, size_bytes).seconds
    inbox, outbox = _buffer(bench, size_bytes), _buffer(bench, size_bytes)
    start = partial(dist.all_to_all_single, inbox, outbox, group=bench.ranks.group(gpus), async_op=True)
    return bench.time(
        run, overlapping=lambda seconds: [start() for _ in range(ceil(OUTLAST * seconds / transfer_s))]
    ).cells()
