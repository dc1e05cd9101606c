"""A workload as the few statistics that a steady state depends on."""

from functools import cached_property
from math import ceil
from typing import Literal

import numpy as np

from moesim.serve.fields import Workload
from moesim.serve.workload import ROUNDS, arrivals_of, requests_of

Kind = Literal["rate", "users", "batch", "open"]
"""Arrivals that do not wait for answers; a closed loop; an offline batch; or a closed loop of any size."""
LENGTH_CLASSES = 4
BURST_WINDOW_S = 20.0  # about a request's life
SAMPLED_REQUESTS = 2000


class Demand:
    def __init__(self, workload: Workload) -> None:
        self.workload, self.requests = workload, requests_of(workload)
        inputs, outputs, times_s = self.requests.input_lens, self.requests.output_lens, self.requests.arrivals_s
        self.number = len(inputs)
        self.rate_per_s = 0.0 if times_s is None or not times_s[-1] else float((self.number - 1) / times_s[-1])
        self.kind: Kind = "open"
        if self.rate_per_s or workload.concurrency:
            self.kind = "rate" if self.rate_per_s else "users"
        elif workload.requests or times_s is not None:
            self.kind = "batch"
        self.has_bursts = self.kind == "rate" and arrivals_of(workload, self.requests) == "trace"
        self.input_len, self.output_len = float(inputs.mean()), float(outputs.mean())
        self.input_spread = float(inputs.std()) / self.input_len
        self.output_spread = float(outputs.std()) / self.output_len
        self.longest_input, self.longest = int(inputs.max()), int((inputs + outputs).max())
        self.context_len = float(np.average(inputs + outputs / 2, weights=outputs))
        """Of a request that is decoding."""
        classes = np.array_split(np.sort(inputs), min(LENGTH_CLASSES, self.number))
        self.prompt_lens = sorted({float(np.sqrt(np.mean(np.square(each, dtype=float)))) for each in classes})
        """Equally likely ones, with the same work in attention."""
        self.p99_over_mean_input = float(np.quantile(inputs, 0.99)) / self.input_len
        self._fills: dict[int, float] = {}

    @cached_property
    def hit_share(self) -> float:
        """A trace's own is that of a cache without a bound."""
        if self.workload.prefix_hit_share is not None or not self.requests.blocks:
            return self.workload.prefix_hit_share or 0
        from moesim.serve.prefix_cache import cached_lens

        return float(cached_lens(self.requests, np.inf).sum() / self.requests.input_lens.sum())

    @cached_property
    def felt_rate_per_s(self) -> float:
        """The rate around the average request, which bursts raise above the mean."""
        times_s = self.requests.arrivals_s
        if not self.has_bursts or times_s is None:
            return self.rate_per_s
        some_s = times_s[:: max(self.number // SAMPLED_REQUESTS, 1)]
        near = np.searchsorted(times_s, some_s + BURST_WINDOW_S / 2) - np.searchsorted(
            times_s, some_s - BURST_WINDOW_S / 2
        )
        return max(float(near.mean() - 1) / BURST_WINDOW_S, self.rate_per_s)

    def backlog_s(self, capacity_per_s: float, p99: bool) -> float:
        """The wait behind a trace's bursts, if prompts are taken in turn at that many mean ones a second."""
        if not self.has_bursts:
            return 0.0
        return float(np.interp(capacity_per_s, self._capacities_per_s, self._backlogs_s[int(p99)]))

    @cached_property
    def _capacities_per_s(self) -> np.ndarray:
        return self.rate_per_s * 2 ** np.arange(0, 10, 0.5)

    @cached_property
    def _backlogs_s(self) -> np.ndarray:
        """[mean or p99, capacities], by Lindley's recursion."""
        assert self.requests.arrivals_s is not None
        work, gaps_s, found = self.requests.input_lens[:-1] / self.input_len, np.diff(self.requests.arrivals_s), []
        for capacity_per_s in self._capacities_per_s:
            ahead_s = np.cumsum(work / capacity_per_s - gaps_s)
            waits_s = ahead_s - np.minimum(np.minimum.accumulate(ahead_s), 0)
            found.append((waits_s.mean(), np.quantile(waits_s, 0.99)))
        return np.array(found).T.copy()

    def whole_prompt_fill(self, step_tokens: int) -> float:
        """The share of a step that prompts fill, where only those longer than a step are split."""
        if step_tokens not in self._fills:
            lens, steps, room = self.requests.input_lens[:SAMPLED_REQUESTS] * (1 - self.hit_share), 0, 0.0
            for length in lens.tolist():
                if length > room:
                    steps += (own_steps := ceil(length / step_tokens))
                    room = own_steps * step_tokens
                room -= length
            self._fills[step_tokens] = float(lens.sum()) / (steps * step_tokens - room)
        return self._fills[step_tokens]

    def requests_for(self, users: float) -> float:
        """That a run of a closed loop sends."""
        return self.number if self.workload.requests or self.workload.trace else ROUNDS * users
