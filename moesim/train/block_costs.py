"""Prices the operators of each block on one rank group, and adds them up by segment and phase."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import log, sqrt
from typing import Any, NamedTuple

import numpy as np

from moesim.cost.dispatch import DISPATCHERS
from moesim.cost.limits import US, Seconds
from moesim.cost.price import TRANSFERS, LinkSeconds, Pricer
from moesim.hardware.constants import Constants
from moesim.model.blocks import Block
from moesim.model.operators import ALL_TO_ALLS, Operator
from moesim.model.tasks import Collective, Gemm, Memory, Task
from moesim.sim.links import KnownRates, LinkUse
from moesim.train.plan.fields import Plan
from moesim.train.recompute import recomputation

PHASES = ("F", "R", "B", "W")
GRAPH_REPLAY_LAUNCHES = 3
_LAYER_SCOPES = ("attn", "mamba", "mlp", "moe_router", "moe_preprocess", "moe")


class Host(NamedTuple):
    """What the host does besides launching kernels, and what CUDA graphs spare it."""

    graphed: frozenset[str] = frozenset()
    graph_replay_s: float = 0.0
    scheduling_s: float = 0.0
    """Overlap runs each segment as a node of its own, with its own events and its own autograd call."""
    sync_s: float | None = None
    """After the token counts are ready; None if the host need not read them before it dispatches."""
    serial_share: float = 0.0
    pace: float = 1.0
    """Its time over that of a process that may run on any core."""
    checkpoint_s: float = 0.0
    """To swap the random state and enter autograd again, for each stretch that is recomputed."""


def host_of(plan: Plan, c: Constants, has_capacity: bool, padded: bool, proxy_trips: int) -> Host:
    if "full_iteration" in plan.cuda_graphs:
        return Host(frozenset({*_LAYER_SCOPES, "ends"}), serial_share=c.host_serial_share)
    graphed: set[str] = set(plan.cuda_graphs)
    if "on" in graphed:  # whatever has fixed shapes
        graphed = {scope for scope in _LAYER_SCOPES if scope != "moe" or has_capacity}
    elif "moe" in graphed:
        graphed |= {"moe_router", "moe_preprocess"}
    reads_counts = DISPATCHERS[plan.dispatcher].host_reads_counts and not padded and "moe" not in graphed
    host_us = c.host_slowdown * US
    return Host(
        graphed=frozenset(graphed),
        graph_replay_s=GRAPH_REPLAY_LAUNCHES * c.launch_us * host_us,
        scheduling_s=c.overlap_node_us * host_us if plan.a2a_overlap else 0.0,
        sync_s=c.sync_us * host_us + (proxy_trips * c.proxy_trip_us * US) if reads_counts else None,
        serial_share=c.host_serial_share,
        pace=c.bound_host_share if plan.cpu_binding else 1.0,
        checkpoint_s=c.checkpoint_us * host_us,
    )


def rank_jitter(constants: Constants, ranks: int) -> float:
    """The slowest of n ranks runs about sqrt(2 ln n) standard deviations late."""
    return constants.rank_jitter * sqrt(2 * log(ranks))


def lightest_s(seconds: Seconds) -> float:
    """On the average rank in the lightest routing sample. Waiting for other ranks only adds to that."""
    return float(seconds.mean(-1).min()) if isinstance(seconds, np.ndarray) else seconds


class Piece(NamedTuple):
    """A stretch of the compute stream: a kernel, or a wait."""

    name: str
    part: str
    seconds: Seconds
    hidden_s: Seconds = 0.0
    """Of a transfer: the rest of its time, in which it overlaps with a kernel."""


@dataclass(eq=False)
class Work:
    """One segment of a block in one phase: F, B, W, or R for recomputation."""

    name: str
    phase: str
    steps: list[tuple[Operator, tuple[Task, ...]]]
    in_layer: bool
    """The embedding and the loss run outside the pattern that overlaps all-to-alls."""
    seconds: Seconds = 0.0
    tensor_core_s: Seconds = 0.0
    """The part that slows down when communication takes SMs."""
    host_s: float = 0.0
    transfer_s: Seconds = 0.0
    """Of its collectives."""
    exposed_s: Seconds = 0.0
    """Of that."""
    link_s: dict[str, LinkSeconds] = field(default_factory=dict)
    """By kind of traffic."""
    sms: float = 0

    @cached_property
    def lightest(self) -> "Work":
        return replace(self, seconds=lightest_s(self.seconds), tensor_core_s=lightest_s(self.tensor_core_s))


class BlockCosts:
    """Times are floats where every rank and sample is alike, and otherwise [routing samples, expert-parallel ranks]."""

    def __init__(self, pricer: Pricer, host: Host, ranks: int, slowdown: tuple[float, ...] = ()) -> None:
        self.pricer, self.host, self.constants = pricer, host, pricer.gpu.constants
        self.slowdown: Any = np.array([slowdown]) if slowdown else None
        self.jitter = rank_jitter(self.constants, ranks)
        self.chunks: dict[object, Any] = {}
        """The chunks that were timed with these costs; below, how their work used and shared the links."""
        self.uses: dict[tuple[Work, float], LinkUse] = {}
        self.rates: KnownRates = {}
        self._works: dict[tuple[str, tuple[Operator, ...]], Work | None] = {}
        self._blocks: dict[tuple[Block, tuple[str, ...]], dict[tuple[str, str], Work]] = {}
        self._parts: dict[Work, dict[str, Seconds]] = {}

    def works(self, block: Block, recompute: tuple[str, ...] = ()) -> dict[tuple[str, str], Work]:
        """By (segment, phase). Those with nothing to do are absent."""
        if (block, recompute) not in self._blocks:
            keys = [(segment, phase) for segment in block.segments for phase in PHASES]
            self._blocks[block, recompute] = {key: work for key in keys if (work := self.work(block, *key, recompute))}
        return self._blocks[block, recompute]

    def work(self, block: Block, segment: str, phase: str, recompute: tuple[str, ...] = ()) -> Work | None:
        operators = (recomputation(block, recompute).rerun if phase == "R" else block.segments).get(segment, ())
        if not operators:
            return None
        if (phase, operators) not in self._works:
            name = segment if segment != "main" else "attention" if block.moe else block.name
            self._works[phase, operators] = self._work(name, phase, operators)
        return self._works[phase, operators]

    def _work(self, name: str, phase: str, operators: Sequence[Operator]) -> Work | None:
        if phase in "FR":
            steps = [(op, op.forward) for op in operators]
        else:
            steps = [(op, op.backward if phase == "B" else op.weight) for op in reversed(operators)]
        tasks = [task for _, own in steps for task in own]
        if not tasks:
            return None
        self.pricer.gpu.gemms_s([task for task in tasks if isinstance(task, Gemm)])  # quicker in one go
        work, host = Work(name, phase, steps, any(op.scope != "ends" for op in operators)), self.host
        kernels_s: Seconds = 0.0
        for operator, own in steps:
            for task in own:
                seconds, host_s, part, link_s, sms = self.pricer.price(task)
                if operator.scope not in host.graphed:
                    work.host_s += host_s
                if part in TRANSFERS:
                    work.transfer_s = work.transfer_s + seconds
                    work.exposed_s = work.exposed_s + (seconds - self._hidden_s(task, own))
                    work.link_s[part], work.sms = work.link_s.get(part, 0) + link_s, sms
                elif part == "elementwise":
                    kernels_s = kernels_s + seconds
                else:
                    work.tensor_core_s = work.tensor_core_s + seconds
        if self.slowdown is not None:
            kernels_s, work.tensor_core_s = kernels_s * self.slowdown, work.tensor_core_s * self.slowdown
        work.seconds = kernels_s + work.tensor_core_s * (1 + self.jitter) + work.exposed_s
        graphed = any(op.scope in host.graphed for op in operators)
        if name in ALL_TO_ALLS:
            work.seconds = work.transfer_s
            work.host_s += 0 if graphed else host.scheduling_s
        else:
            work.host_s += host.scheduling_s + (host.graph_replay_s if graphed else 0)
            work.host_s += host.checkpoint_s if phase == "R" and not graphed else 0
        work.host_s *= host.pace
        return work

    def _hidden_s(self, task: Task, beside: tuple[Task, ...]) -> Seconds:
        if not (isinstance(task, Collective) and task.overlapped):
            return 0.0
        prices = [self.pricer.price(each) for each in beside]
        cover_s = sum(price.seconds for price in prices if price.part not in (*TRANSFERS, "elementwise"))
        return self.constants.tp_hidden_share * min(self.pricer.price(task).seconds, cover_s)

    def pieces(self, work: Work, healthy: bool = False) -> Iterator[Piece]:
        """In order. With `healthy`, what a slow GPU takes beyond the others counts as waiting."""
        for operator, tasks in work.steps:
            for task in tasks:
                seconds, _, part, _, _ = self.pricer.price(task)
                if isinstance(task, Collective):
                    hidden_s = self._hidden_s(task, tasks)
                    yield Piece(f"{operator.name} {task.op}", part, seconds - hidden_s, hidden_s)
                    continue
                casts = isinstance(task, Memory) and task.casts
                name, part = (
                    f"{operator.name} cast" if casts else operator.name,
                    "recompute" if work.phase == "R" and part != "waiting" else part,
                )
                yield Piece(name, part, seconds if healthy or self.slowdown is None else seconds * self.slowdown)
                if healthy and self.slowdown is not None:
                    yield Piece(name, "waiting", seconds * (self.slowdown - 1))
        if self.jitter:
            yield Piece("slower ranks", "waiting", work.tensor_core_s * self.jitter)

    def parts(self, work: Work) -> dict[str, Seconds]:
        if work not in self._parts:
            self._parts[work] = parts = defaultdict[str, Seconds](float)
            for piece in self.pieces(work, healthy=True):
                parts[piece.part] = parts[piece.part] + piece.seconds
        return self._parts[work]
