"""The processes of a measuring job: how they find each other, agree, and stop when one of them is lost."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from threading import Timer
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from moesim.base.errors import InputError

Value = TypeVar("Value")
# The libraries' own time-outs come later than `deadline`, whose message says more.
GRACE_S = 30
RESUME_ADVICE = "Finished rows are kept, and the same command resumes."


class MeasureError(RuntimeError):
    """The job cannot go on, through no fault of its input."""


class PeerOutOfMemoryError(Exception):
    """Some rank, perhaps another, could not allocate what the current shape needs."""


class Ranks:
    """Ranks agree over gloo, which keeps that traffic off the GPUs. The groups that are timed use NCCL there."""

    def __init__(self, device: torch.device, timeout_s: float) -> None:
        self.device, self.timeout_s = device, timeout_s
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.per_node = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self.backend = "nccl" if device.type == "cuda" else "gloo"
        self._groups: dict[int, dist.ProcessGroup] = {}

    def group(self, size: int) -> dist.ProcessGroup:
        """This rank's group, when all are cut into runs of `size`. Every rank must ask at the same point."""
        if size not in self._groups:
            timeout = timedelta(seconds=self.timeout_s + GRACE_S)
            self._groups[size], _ = dist.new_subgroups(size, timeout=timeout, backend=self.backend)
        return self._groups[size]

    def group_sizes(self, every: bool) -> list[int]:
        """A node, two nodes and the whole job; with `every`, the powers of two between and below them too."""
        sizes = {self.per_node, 2 * self.per_node, self.size}
        if every:
            sizes |= {self.per_node << power for power in range(self.size.bit_length())}
            sizes |= {size for size in (2, 4) if self.per_node % size == 0}
        return sorted(size for size in sizes if size > 1 and self.size % size == 0)

    def largest(self, value: float = 0, out_of_memory: bool = False) -> float:
        """The largest `value` of any rank.

        It is the only way in which ranks meet while a shape is timed. So a rank that runs out of memory says so here
        once, and meets the others at whichever call they make next.
        """
        votes = torch.tensor([value, out_of_memory], dtype=torch.float64)
        dist.all_reduce(votes, dist.ReduceOp.MAX)
        if votes[1] and not out_of_memory:
            raise PeerOutOfMemoryError
        return float(votes[0])

    def gather(self, value: Value) -> list[Value]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def gather_on_first(self, value: Value) -> list[Value]:
        """Empty on the other ranks."""
        values: list[Any] = [None] * self.size if self.rank == 0 else []
        dist.gather_object(value, values or None)
        return values

    def on_first(self, work: Callable[[], Value]) -> Value:
        """Only rank 0 touches files, so nodes need share none. All ranks get its result, or its error."""
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome = [work()]
            except InputError as error:
                outcome = [error]
        dist.broadcast_object_list(outcome)
        if isinstance(outcome[0], InputError):
            raise outcome[0]
        return outcome[0]


@contextmanager
def deadline(what: str, timeout_s: float) -> Iterator[None]:
    """Ends the process if the block hangs: a thread that waits for a lost rank on the device cannot be interrupted."""
    where = f"rank {os.environ.get('RANK', 0)} stopped at {what}"

    def give_up() -> None:
        cause = (
            f"no end after {timeout_s:g} s, so a rank has probably died or hung. If it is only slow, raise --timeout"
        )
        print(f"Error: {where}: {cause}. {RESUME_ADVICE}", file=sys.stderr, flush=True)
        os._exit(1)

    timer = Timer(timeout_s, give_up)
    timer.daemon = True
    timer.start()
    try:
        yield
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0][:300]
        if isinstance(error, dist.DistError) or "gloo" in cause.lower():
            cause = f"another rank has died or cannot be reached ({cause})"
        raise MeasureError(f"{where}: {cause}. {RESUME_ADVICE}") from error
    finally:
        timer.cancel()


def choose_device(kind: str | None) -> torch.device:
    if kind not in (None, "cpu", "cuda"):
        raise InputError(f"device = {kind!r}. Choose cuda or cpu.")
    if kind == "cpu" or (kind is None and not torch.cuda.is_available()):
        return torch.device("cpu")
    needed, found = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
    if found < needed:
        raise InputError(
            f"{needed} process(es) on this node need a GPU each, but PyTorch {torch.__version__} sees {found}. "
            "Start fewer, check the driver, or give --device cpu."
        )
    torch.cuda.set_device(index := int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device("cuda", index)


@contextmanager
def joined(device: torch.device, timeout_s: float) -> Iterator[Ranks]:
    """With the other processes that torchrun started, or alone."""
    alone: dict[str, Any] = (
        {} if "WORLD_SIZE" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    )
    with deadline("the start", timeout_s):
        dist.init_process_group("gloo", timeout=timedelta(seconds=timeout_s + GRACE_S), **alone)
    try:
        yield Ranks(device, timeout_s)
    finally:
        if alone or isinstance(sys.exception(), InputError | None):  # out of step, NCCL's shutdown would hang
            dist.destroy_process_group()
