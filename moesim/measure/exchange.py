"""An uneven all-to-all that autograd can pass through, split into a start and a wait so that compute fits between.

Autograd runs nodes in the reverse order of their creation. So in backward the wait starts the reverse transfer, the
start waits for it, and whatever overlapped in forward overlaps again.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import Function


@dataclass
class Peers:
    """The ranks of one expert-parallel group."""

    group: dist.ProcessGroup
    before_transfer: Callable[[], None] = lambda: None
    """Called once a transfer's buffers exist. It may raise, so that no rank waits for one that ran out of memory."""

    def swap_counts(self, counts: Tensor) -> Tensor:
        """From the rows for each [rank, slot] to the rows from each rank for each slot here."""
        received = torch.empty_like(counts)
        self.before_transfer()
        dist.all_to_all_single(received, counts, group=self.group)
        return received


class Transfer:
    """Sends `sent[r]` rows of each tensor to rank r, and receives `received[r]` from it. It starts at once."""

    def __init__(self, peers: Peers, sent: list[int], received: list[int], *tensors: Tensor) -> None:
        self._flight = _Flight(peers, sent, received)
        self._ticket = _Start.apply(self._flight, *tensors)

    def wait(self) -> tuple[Tensor, ...]:
        return _Wait.apply(self._flight, self._ticket)


class _Flight:
    """Apart from the ticket, which refers to it: a cycle would keep buffers until the next garbage collection."""

    def __init__(self, peers: Peers, sent: list[int], received: list[int]) -> None:
        self.peers, self.sent, self.received = peers, sent, received
        self.pending: list[tuple[Any, Tensor]] = []

    def start(self, tensors: tuple[Tensor, ...], back: bool) -> Tensor:
        sent, received = (self.received, self.sent) if back else (self.sent, self.received)
        buffers = [(each.new_empty(sum(received), *each.shape[1:]), each.detach().contiguous()) for each in tensors]
        self.peers.before_transfer()
        self.pending = [
            (dist.all_to_all_single(inbox, outbox, received, sent, self.peers.group, async_op=True), inbox)
            for inbox, outbox in buffers
        ]
        return tensors[0].new_empty(0)

    def land(self) -> tuple[Tensor, ...]:
        pending, self.pending = self.pending, []
        for work, _ in pending:
            work.wait()
        return tuple(inbox for _, inbox in pending)


class _Start(Function):
    @staticmethod
    def forward(ctx: Any, flight: _Flight, *tensors: Tensor) -> Tensor:
        ctx.flight = flight
        return flight.start(tensors, back=False)

    @staticmethod
    def backward(ctx: Any, ticket: Tensor) -> Any:  # type: ignore[override]
        return None, *ctx.flight.land()


class _Wait(Function):
    @staticmethod
    def forward(ctx: Any, flight: _Flight, ticket: Tensor) -> tuple[Tensor, ...]:
        ctx.flight = flight
        return flight.land()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return None, ctx.flight.start(gradients, back=True)
