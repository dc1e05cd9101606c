"""The figures of one simulated service."""

from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from moesim.scenario.serving import ServingScenario
from moesim.serve.outcome import Outcome
from moesim.serve.service import Service

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class MeanStep:
    """A step of the average size. Sizes are those of the busiest attention-DP rank."""

    time_ms: float
    steps: int
    """Of one replica."""
    share_of_time: float
    tokens: int
    sequences: int
    breakdown_ms: dict[str, float]


@dataclass(frozen=True)
class PoolResult:
    role: str
    """`both`, `prefill` or `decode`."""
    gpus: int
    fits: bool
    memory_gib: dict[str, float]
    """Of one GPU: `weights`, `activations`, and the `kv_cache` that they leave."""
    kv_capacity_tokens: int
    """Of one attention-DP rank."""
    peak_kv_share: float
    queued_for: dict[str, int]
    """Requests that waited for room in the `batch`, or in the KV `cache`."""
    preemptions: int
    prefill_step: MeanStep | None
    """Any step in which some rank prefills."""
    decode_step: MeanStep | None

    def mean_steps(self) -> dict[str, MeanStep]:
        """The kinds that it ran."""
        steps = {"prefill": self.prefill_step, "decode": self.decode_step}
        return {kind: step for kind, step in steps.items() if step}


@dataclass(frozen=True)
class ServingResult:
    """A latency is None where it has no meaning: in a pool that is timed alone, or behind a queue that grows."""

    name: str
    gpus: int
    tokens_per_s: float
    """Output tokens; prompt tokens with `phase: prefill`."""
    tokens_per_s_per_gpu: float
    tokens_per_s_per_user: float | None
    requests_per_s: float
    usd_per_million_tokens: float
    ttft_ms: float | None
    """The mean over requests, as are `tpot_ms` and `e2e_ms`."""
    tpot_ms: float | None
    e2e_ms: float | None
    ttft_median_ms: float | None
    tpot_median_ms: float | None
    ttft_p99_ms: float | None
    tpot_p99_ms: float | None
    intervals: dict[str, tuple[float, float]]
    """Each holds the real figure in nine cases of ten."""
    overloaded: bool
    """Requests arrive faster than they are served. The other figures are then those of a full server."""
    offered_per_s: float | None
    capacity_per_s: float | None
    """The most requests that it can serve, where that was in question."""
    requests: int
    duration_s: float | None
    """Until the last answer, as of an offline batch or an RL rollout."""
    prefix_hit_share: float
    fits: bool
    gpus_needed: int | None
    """The fewest in which it would fit, if it does not."""
    pools: list[PoolResult]
    serve: dict[str, Any]
    limit: str
    assumptions: list[str]
    uncalibrated: list[str]
    caveats: list[str]

    scenario: ServingScenario = field(repr=False, compare=False)
    service: Service = field(repr=False, compare=False)
    outcome: Outcome = field(repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        figures = {each.name: getattr(self, each.name) for each in fields(self) if each.repr}
        return figures | {"pools": [asdict(pool) for pool in self.pools]}

    def breakdown(self) -> "pd.DataFrame":
        """A row for each part of each pool's mean prefill and decode step."""
        import pandas as pd

        return pd.DataFrame(
            {"pool": pool.role, "step": kind, "part": part, "time_ms": time_ms}
            for pool in self.pools
            for kind, step in pool.mean_steps().items()
            for part, time_ms in step.breakdown_ms.items()
        )

    def latencies(self) -> "pd.DataFrame":
        """A row for each simulated request."""
        import pandas as pd

        run = self.outcome.run
        lengths = {"input_len": run.requests.input_lens, "output_len": run.requests.output_lens}
        return pd.DataFrame({"sent_s": run.sent_s, **lengths, **run.latencies_ms()})

    def steps(self) -> "pd.DataFrame":
        """A row for each prefill step and each run of decode steps, with the batch and the use of the KV cache."""
        from moesim.results.serving.timeline import steps_table

        return steps_table(self.service, self.outcome)

    def write_timeline(self, path: str | Path) -> None:
        """For ui.perfetto.dev."""
        from moesim.results.serving.timeline import write_timeline

        write_timeline(self.service, self.outcome, Path(path), self.scenario.input_files())
