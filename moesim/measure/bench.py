"""Times work on every rank at once, and reports the slowest."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate
from math import ceil
from statistics import median
from time import perf_counter
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from moesim.measure.exchange import Peers
from moesim.measure.ranks import Ranks

Run = Callable[[], Any]
Launch = Literal["graph", "queued", "eager"]
"""How calls reach a GPU: from a CUDA graph, queued ahead so that the host's time is hidden, or as they come."""
Transfers = Callable[[float], Sequence[Any]]
"""Starts transfers that outlast so many seconds, and returns their handles."""

SAMPLES = 5
SHRINK_ON_CPU = 16
CACHE_BYTES = 2**28  # inputs are rotated through this much, which is past any GPU's L2
MAX_COPIES = 64
MAX_QUEUED_CALLS = 100  # a stream holds about a thousand launches
HOST_CALL_S = 150e-6
CLOCK_HZ = 2e9


class Timing(NamedTuple):
    seconds: float
    """The median of the samples, in each of which the slowest rank counts."""
    spread: float
    """Their range over that median."""

    def cells(self, column: str = "time_us") -> dict[str, float]:
        return {column: round(self.seconds * 1e6, 2), "spread": self.spread}


class Bench:
    def __init__(self, ranks: Ranks, quick: bool) -> None:
        self.ranks, self.quick, self.device = ranks, quick, ranks.device
        self.on_gpu = self.device.type == "cuda"
        # An H100 falls from its burst clock to its sustained one within 0.2 s.
        self.warm_s = (0.2 if self.on_gpu else 0.01) * (1 if quick else 2.5)
        self.sample_s = self.warm_s / 10 if self.on_gpu else self.warm_s
        self._rehearsing = False

    @cached_property
    def capability(self) -> tuple[int, int]:
        """Of an NVIDIA GPU, and otherwise zeros."""
        return torch.cuda.get_device_capability(self.device) if self.on_gpu and not torch.version.hip else (0, 0)

    @property
    def experts_launch(self) -> Launch:
        """Other than on Hopper and Blackwell, PyTorch's grouped GEMM may read its row counts on the host."""
        return "graph" if self.capability[0] in (9, 10) else "eager"

    def sized(self, size: int) -> int:
        """Shapes are written for a GPU."""
        return size if self.on_gpu else ceil(size / SHRINK_ON_CPU / 8) * 8

    def random(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        """Not zeros, which draw less power and so run at a higher clock."""
        return torch.randn(shape, device=self.device, dtype=dtype)

    def copies(self, size_bytes: float) -> range:
        return range(min(ceil(CACHE_BYTES / size_bytes), MAX_COPIES) if self.on_gpu else 1)

    def peers(self, size: int) -> Peers | None:
        def check() -> None:
            if self._rehearsing:
                self.ranks.largest()

        return Peers(self.ranks.group(size), check) if size > 1 else None

    def time(self, *runs: Run, launch: Launch = "eager", overlapping: Transfers | None = None) -> Timing:
        """Of one of `runs`, which do the same work on different inputs."""
        largest = self.ranks.largest

        def each_once() -> list[Any]:
            return [run() for run in runs]  # results are held, so that they too leave the cache

        largest()
        self._rehearse(each_once)
        once = self._captured(each_once) if launch == "graph" and self.on_gpu else each_once
        largest()
        call_s = largest(self._elapsed_s(once, 1))
        if call_s < self.warm_s:
            call_s = largest(self._elapsed_s(once, ceil(self.warm_s / call_s)))
        calls, hold_s = ceil(self.sample_s / call_s), 0.0
        if launch == "queued" and self.on_gpu and call_s < HOST_CALL_S:
            calls = min(calls, MAX_QUEUED_CALLS)
            hold_s = calls * HOST_CALL_S
        samples = []
        for _ in range(SAMPLES):
            transfers = overlapping((calls + 1) * call_s) if overlapping else ()
            elapsed_s = self._elapsed_s(once, calls, hold_s)
            for transfer in transfers:
                transfer.wait()
            self._synchronize()
            samples.append(largest(elapsed_s) / len(runs))
        return Timing(median(samples), round((max(samples) - min(samples)) / median(samples), 4))

    def _rehearse(self, once: Run) -> None:
        """Compile and allocate, while ranks still check on each other before every transfer."""
        self._rehearsing = True
        try:
            once()
            self._synchronize()
        finally:
            self._rehearsing = False

    def _synchronize(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()

    @cached_property
    def _capture_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream()

    def _captured(self, once: Run) -> Run:
        with torch.cuda.stream(self._capture_stream):  # libraries set up each stream on first use
            once()
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread polls events, which the default mode would count as breaking the capture.
        with torch.cuda.graph(graph, stream=self._capture_stream, capture_error_mode="thread_local"):
            once()
        return graph.replay

    def _elapsed_s(self, once: Run, calls: int, hold_s: float = 0) -> float:
        """For each call. Before several, an untimed one fills the queue and brings the ranks into step."""
        if hold_s:
            torch.cuda._sleep(int(hold_s * CLOCK_HZ))
        if calls > 1:
            once()
        start = self._mark()
        for _ in range(calls):
            once()
        end = self._mark()
        if self.on_gpu:
            end.synchronize()
        return (start.elapsed_time(end) / 1e3 if self.on_gpu else end - start) / calls

    def _mark(self) -> Any:
        if not self.on_gpu:
            return perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def peak_bytes(self, run: Run) -> float:
        """The most that `run` allocates on any rank, beyond what was allocated before."""
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            run()
            return self.ranks.largest(torch.cuda.max_memory_allocated() - before)
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            run()
        events: list[Any] = profile.function_events
        # An operator's net allocation counts at its end, and what is freed between operators at that moment.
        changes = [event.self_cpu_memory_usage for event in sorted(events, key=lambda event: event.time_range.end)]
        return self.ranks.largest(max(accumulate(changes)))
