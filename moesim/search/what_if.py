"""`what_if`: what would help a plan most, and how much more skew its memory can take."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

from moesim.base.errors import InputError
from moesim.model.layout import is_layout_string
from moesim.results.explain import better_fabrics
from moesim.results.result import Result
from moesim.results.simulate import ScenarioSource, as_scenario, summarise
from moesim.scenario.scenario import Scenario
from moesim.search.changes import RATES, listed_changes, name_of
from moesim.search.skew_limit import SkewLimit, skew_limit
from moesim.search.sweeps import Progress
from moesim.search.switches import gains, switched_jobs
from moesim.train.job import Job
from moesim.train.step import Step, prepare

if TYPE_CHECKING:
    import pandas as pd

_OFFLOAD_RATES = {"2x host link rate": ("host_link_gb_per_s",)}


@dataclass(frozen=True)
class Change:
    """The same plan after one change. Differences are against the scenario as it stands; negative is better."""

    name: str
    asked: bool
    """By the caller, beside the usual ones."""
    step_time_s: float
    speedup: float
    """In tokens a second."""
    days: float
    cost_usd: float
    extra_days: float
    extra_cost_usd: float
    peak_memory_gib: float
    peak_reserved_gib: float
    host_memory_gib: float
    fits: bool
    caveats: list[str]


@dataclass(frozen=True)
class WhatIf:
    base: Result
    changes: list[Change]
    """Most helpful first."""
    skew_limit: SkewLimit | None
    """None where experts are not spread over ranks, or where the host's memory rules the plan out anyway."""

    def table(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(map(asdict, self.changes))

    def to_dict(self) -> dict[str, Any]:
        return {
            "base": self.base.to_dict(),
            "changes": [asdict(change) for change in self.changes],
            "skew_limit": self.skew_limit and asdict(self.skew_limit),
        }


def what_if(
    scenario: ScenarioSource, changes: Iterable[Mapping[str, Any]] = (), progress: Progress | None = None
) -> WhatIf:
    """`changes` are tried beside the usual ones, each as `{"topology.nic_gbps": 200}`."""
    asked = listed_changes(changes)
    step = prepare(scenario := as_scenario(scenario))
    trials = [(name_of(each), True, _asked_job(scenario, step.job, each)) for each in asked]
    trials += [(name, False, job) for name, job in _usual_jobs(step.job)]
    switched = dict(switched_jobs(step.job))
    trials += [(name, False, job) for name, job in switched.items() if f"plan.{name}" not in map(name_of, asked)]
    base, found = summarise(step), []
    for done, (name, is_asked, job) in enumerate(trials, 1):
        changed = Step(job)
        if is_asked or name not in switched or gains(changed, step):
            found.append(_change(name, is_asked, summarise(changed), base))
        if progress:
            progress(done, len(trials) + 1)
    limit = skew_limit(step.job) if step.job.plan.ep > 1 and step.fits_host else None
    if progress:
        progress(len(trials) + 1, len(trials) + 1)
    return WhatIf(base, sorted(found, key=lambda change: -change.speedup), limit)


def _asked_job(scenario: Scenario, job: Job, changes: Mapping[str, Any]) -> Job:
    """Degrees that were left open stay as they were resolved, so that only the change is measured."""
    held = {f"plan.{name}": getattr(job.plan, name) for name in ("tp", "pp")}
    try:
        changed = scenario.override(changes)
        if not changed.plan.names_a_degree and not is_layout_string(changed.plan.layout):
            changed = changed.override(held)
        return prepare(changed, job.shared if changed.model == job.model else None).job
    except InputError as error:
        raise InputError(f"with {name_of(changes)}: {error}") from None


def _varied(job: Job, **changes: Any) -> Job:
    return Job(replace(job.setup, **changes), job.plan, job.shared)


def _usual_jobs(job: Job) -> Iterator[tuple[str, Job]]:
    topology = job.topology
    for name, fields in (RATES | (_OFFLOAD_RATES if job.plan.offload else {})).items():
        doubled = {field: 2 * getattr(topology, field) for field in fields}
        yield name, _varied(job, topology=topology.model_copy(update=doubled))
    for name, changes in better_fabrics(topology).items():
        yield name, _varied(job, topology=topology.model_copy(update=changes))
    if 0 < topology.power_limit_w < topology.rated_power_w:
        yield "no power cap", _varied(job, topology=topology.model_copy(update={"power_limit_w": 0}))
    if job.model.experts:
        yield "perfect balance", job.balanced()
    # No real host is this fast, so the constants' plausible ranges are passed over. The profile's scope wins over all.
    instant = {f"{job.software.name}.{name}": 0.0 for name in ("host_slowdown", "step_overhead_ms")}
    constants = tuple((dict(topology.constants) | instant).items())
    yield "no host overhead", _varied(job, topology=topology.model_copy(update={"constants": constants}))
    if topology.slow:
        yield "no slow parts", _varied(job, topology=topology.model_copy(update={"slow": ()}))


def _change(name: str, asked: bool, result: Result, base: Result) -> Change:
    return Change(
        name=name,
        asked=asked,
        step_time_s=result.step_time_s,
        speedup=result.tokens_per_s / base.tokens_per_s,
        days=result.days,
        cost_usd=result.cost_usd,
        extra_days=result.days - base.days,
        extra_cost_usd=result.cost_usd - base.cost_usd,
        peak_memory_gib=result.peak_memory_gib,
        peak_reserved_gib=result.peak_reserved_gib,
        host_memory_gib=result.host_memory_gib,
        fits=result.fits,
        caveats=result.caveats,
    )
