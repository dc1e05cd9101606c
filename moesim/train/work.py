"""Times the operators of each block on one site, and adds them up by segment and phase."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import log, sqrt
from typing import Any

import numpy as np

from moesim.cost.dispatch import Exchange, domains_of, exchanges, token_bytes
from moesim.cost.kernels import US, ExpertRows, Seconds, expert_rows
from moesim.model.blocks import Block
from moesim.model.kernels import Attention, Gemm, GroupedGemm, Kernel, Memory, Transfer
from moesim.model.operators import Operator
from moesim.train.host import Host
from moesim.train.job import Job
from moesim.train.plan.sites import Site
from moesim.train.recompute import recomputation

PHASES = ("F", "R", "B", "W")
_PARTS = {Gemm: "dense_gemm", GroupedGemm: "expert_gemm", Attention: "attention", Memory: "elementwise"}


@dataclass(eq=False)
class Work:
    """One segment of a block in one phase: F, B, W, or R for recomputation."""

    name: str
    phase: str
    in_layer: bool
    """The embedding and the loss run outside the pattern that overlaps all-to-alls."""
    seconds: Seconds = 0.0
    tensor_core_s: Seconds = 0.0
    """The part that slows down when communication takes SMs."""
    host_s: float = 0.0
    parts: dict[str, Seconds] = field(default_factory=dict)
    kernels: list[tuple[str, str, Seconds]] = field(default_factory=list)
    """Operator, part of the breakdown, and time, in order."""

    def add(self, name: str, part: str, seconds: Seconds, healthy_s: Seconds = None) -> None:
        """What a slow GPU takes beyond `healthy_s` is waiting for all the others."""
        self.seconds = self.seconds + seconds
        self.parts[part] = self.parts.get(part, 0.0) + (seconds if healthy_s is None else healthy_s)
        if healthy_s is not None:
            self.parts["waiting"] = self.parts.get("waiting", 0.0) + (seconds - healthy_s)
        self.kernels.append((name, part, seconds))


class SiteCosts:
    """Times are floats where every rank and draw is alike, and otherwise arrays over [draws, expert-parallel ranks]."""

    def __init__(self, job: Job, site: Site) -> None:
        self.job, self.site, self.host = job, site, Host(job)
        self.slowdown: Any = np.array([site.slowdown]) if site.slowdown else 1.0
        self._works: dict[Block, dict[tuple[str, str], Work]] = {}
        operators = [op for block in set(job.blocks) for op in block.operators]
        gemms = list({k for op in operators for k in (*op.forward, *op.backward, *op.weight) if isinstance(k, Gemm)})
        self._kernel_s: dict[Any, Seconds] = dict(zip(gemms, job.gpu.gemms_s(gemms), strict=True))
        # The slowest of n ranks runs about sqrt(2 ln n) standard deviations late.
        self.jitter = job.constants.rank_jitter * sqrt(2 * log(job.lockstep))

    @cached_property
    def rows(self) -> ExpertRows:
        if not self.job.model.experts:
            return ExpertRows(0, 0, 0, 0)
        rows = self.job.traffic().slot_rows
        alike = self.job.fold and len(rows) == 1 and (rows == rows[:, :1]).all()
        exact = bool(self.job.padded_rows) or self.job.demand.ids is not None
        load = expert_rows(rows[0, 0] if alike else rows, exact)
        return ExpertRows(load.experts, *map(float, load[1:])) if alike else load

    @cached_property
    def exchanges(self) -> list[tuple[Exchange, Exchange]]:
        """Dispatch and combine of each distinct expert-parallel group."""
        job, found = self.job, []
        for group in self.site.ep_groups:
            traffic = job.traffic(group)
            hops = job.dispatcher.hops(traffic.copies, domains_of(job.wiring, group), traffic.tokens)
            found.append(exchanges(job.dispatcher, hops / np.float32(job.plan.etp), job.wiring, group))
        return found

    def token_bytes(self, combine: bool) -> int:
        """Backward mirrors forward: the combine's gradient travels as a dispatch, and the other way round."""
        return token_bytes(self.job.model.hidden, self.job.fp8_dispatch and not combine)

    @cached_property
    def all_to_all_s(self) -> tuple[Seconds, Seconds]:
        """Of a dispatch and of a combine, alone on the network: floats, or arrays over [draws, 1]."""
        job, times = self.job, []
        for combine in (False, True):
            size = self.token_bytes(combine)
            seconds = np.max(
                [
                    pair[combine].seconds(job.network, size, job.dispatcher_sms, job.model.hidden)
                    for pair in self.exchanges
                ],
                0,
            )
            times.append(float(seconds[0]) if len(seconds) == 1 else seconds[:, None])
        return times[0], times[1]

    def works(self, block: Block) -> dict[tuple[str, str], Work]:
        """By (segment, phase). Those with nothing to do are absent."""
        if block not in self._works:
            rerun = recomputation(block, self.job.plan.recompute).rerun
            self._works[block] = works = {}
            for phase in PHASES:
                operators = rerun if phase == "R" else block.operators
                for segment in dict.fromkeys(op.segment for op in operators):
                    own = [op for op in operators if op.segment == segment]
                    name = segment if segment != "main" else "attention" if block.moe else block.name
                    if work := self.work_of(name, phase, own):
                        works[segment, phase] = work
        return self._works[block]

    def work_of(self, name: str, phase: str, operators: Sequence[Operator]) -> Work | None:
        """One phase of some operators of a segment, or None if they have nothing to do in it."""
        if phase in "FR":
            steps = [(op, op.forward) for op in operators]
        else:
            steps = [(op, op.backward if phase == "B" else op.weight) for op in reversed(operators)]
        work = Work(name, phase, in_layer=any(op.scope != "ends" for op, _ in steps))
        return self._work(work, steps) if any(kernels for _, kernels in steps) else None

    def _work(self, work: Work, steps: Iterable[tuple[Operator, tuple[Kernel, ...]]]) -> Work:
        graphed = False
        for operator, kernels in steps:
            if self.host.is_graphed(operator.scope):
                graphed = True
            else:
                work.host_s += sum(map(self.host.kernel_s, kernels))
            for kernel in kernels:
                if isinstance(kernel, Transfer):
                    part = "cp" if kernel.group == "cp" else "tp"
                    work.add(f"{operator.name} {kernel.op}", part, self._exposed_s(kernel, kernels))
                    continue
                seconds, part = self._seconds(kernel) * self.slowdown, _PARTS[type(kernel)]
                if isinstance(kernel, Memory):
                    name = f"{operator.name} cast" if kernel.purpose.endswith("cast") else operator.name
                else:
                    name, work.tensor_core_s = operator.name, work.tensor_core_s + seconds
                healthy_s = self._seconds(kernel) if self.site.slowdown else None
                work.add(name, "recompute" if work.phase == "R" else part, seconds, healthy_s)
        work.host_s += self.host.graph_replay_s * graphed + self.host.scheduling_s
        if self.jitter:
            work.add("slower ranks", "waiting", work.tensor_core_s * self.jitter)
        return work

    def _seconds(self, kernel: Kernel) -> Seconds:
        if kernel not in self._kernel_s:
            seconds = self.job.gpu.kernel_s(kernel, self.rows)
            if isinstance(kernel, GroupedGemm) or (isinstance(kernel, Memory) and kernel.purpose == "expert_cast"):
                seconds = seconds + self.rows.experts * self.job.constants.expert_kernel_us * US
            self._kernel_s[kernel] = seconds if isinstance(seconds, np.ndarray) else float(seconds)
        return self._kernel_s[kernel]

    def _exposed_s(self, transfer: Transfer, beside: tuple[Kernel, ...]) -> Seconds:
        size = transfer.bytes + (transfer.row_bytes * self.rows.rows if transfer.row_bytes else 0)
        seconds = self.job.network.collective_s(transfer.op, getattr(self.site, transfer.group), size)
        if not transfer.overlapped:
            return seconds
        cover_s = sum(self._seconds(kernel) for kernel in beside if isinstance(kernel, Gemm | Attention))
        return seconds - self.job.constants.tp_hidden_share * min(seconds, cover_s)
