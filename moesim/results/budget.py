"""`budget`: the days and money of a whole run, over its ramp, its phases and its spares."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

from moesim.base.errors import InputError
from moesim.results.downtime import describe_hopeless
from moesim.results.ranges import PricedLeg, Ranges, ranges_of
from moesim.results.result import Result
from moesim.results.simulate import ScenarioSource, as_scenario, simulate
from moesim.scenario.phases import phases_of, ramp_of
from moesim.scenario.scenario import Scenario, errors_within
from moesim.train.budget.leg import DAY_S

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Part:
    """A phase, or one batch size of the ramp. Its money is for the job's own GPUs, without spares."""

    name: str
    gpus: int
    global_batch: int
    seq_len: int
    train_tokens: float
    step_time_s: float
    fits: bool
    checkpoint_bytes: float
    checkpoint_interval_s: float
    days: float
    goodput: float
    calendar_days: float
    failures: float
    cost_usd: float
    calendar_cost_usd: float
    caveats: list[str]


@dataclass(frozen=True)
class RunBudget:
    """Totals are expected values, under the names that a `Result` has."""

    name: str
    parts: list[Part]
    train_tokens: float
    fits: bool
    days: float
    goodput: float
    calendar_days: float
    failures: float
    cost_usd: float
    spares_cost_usd: float
    calendar_cost_usd: float
    """Of the parts and the spares."""
    ranges: Ranges
    assumptions: list[str]

    def to_dict(self) -> dict[str, Any]:
        values = asdict(self)
        return {name: value for name, value in values.items() if name != "ranges"} | values["ranges"]

    def table(self) -> "pd.DataFrame":
        """A row for each part, one for any spares, and the total."""
        import pandas as pd

        rows = [asdict(part) for part in self.parts]
        spares = [{"name": "spares", "calendar_cost_usd": self.spares_cost_usd}] if self.spares_cost_usd else []
        total = {name: getattr(self, name) for name in rows[0] if hasattr(self, name)} | {"name": "total"}
        return pd.DataFrame([*rows, *spares, total])


def budget(scenario: ScenarioSource) -> RunBudget:
    """Calendar days and money of the whole run, with 90% ranges that include the step time's own interval."""
    scenario = as_scenario(scenario)
    results, priced = zip(*_priced_results(scenario), strict=True)
    priced = (priced[0], *(each._replace(leg=replace(each.leg, starts_with_all_spares=False)) for each in priced[1:]))
    parts = list(map(_part, results, priced))
    days, calendar_days = sum(part.days for part in parts), sum(part.calendar_days for part in parts)
    spares_usd = sum(map(_spares_usd, results, priced))
    return RunBudget(
        name=scenario.name,
        parts=parts,
        train_tokens=scenario.train_tokens,
        fits=all(part.fits for part in parts),
        days=days,
        goodput=days / calendar_days,
        calendar_days=calendar_days,
        failures=sum(part.failures for part in parts),
        cost_usd=sum(part.cost_usd for part in parts),
        spares_cost_usd=spares_usd,
        calendar_cost_usd=sum(part.calendar_cost_usd for part in parts) + spares_usd,
        ranges=ranges_of(priced, scenario.budget.seed),
        assumptions=_assumptions(scenario, results),
    )


def _priced_results(scenario: Scenario) -> Iterator[tuple[Result, PricedLeg]]:
    for at, (where, phase) in enumerate(phases_of(scenario).items()):
        if at == 0 and scenario.budget.ramp:
            with errors_within(where):
                resolved = simulate(phase).step.job.plan
            with errors_within("budget.ramp"):
                stages = ramp_of(scenario, phase, resolved)
            for stage in stages:
                yield _priced(stage, f"budget.{stage.name}", is_relaunch=False)
            phase = replace(phase, train_tokens=phase.train_tokens - scenario.budget.ramp.tokens)
        yield _priced(phase, where, is_relaunch=at > 0)


def _priced(scenario: Scenario, where: str, is_relaunch: bool) -> tuple[Result, PricedLeg]:
    with errors_within(where):
        result = simulate(scenario)
        if result.leg.is_hopeless:
            raise InputError(f"{describe_hopeless(result.leg)}.")
    launch_s = scenario.budget.restart_s + result.leg.checkpoint.load_s if is_relaunch else 0.0
    return result, result.priced_leg._replace(leg=replace(result.leg, launch_s=launch_s))


def _part(result: Result, priced: PricedLeg) -> Part:
    calendar_days = priced.leg.calendar_s / DAY_S
    goodput = result.days / calendar_days
    return Part(
        name=result.name,
        gpus=result.gpus,
        global_batch=result.plan["global_batch"],
        seq_len=result.plan["seq_len"],
        train_tokens=result.train_tokens,
        step_time_s=result.step_time_s,
        fits=result.fits,
        checkpoint_bytes=result.checkpoint_bytes,
        checkpoint_interval_s=result.checkpoint_interval_s,
        days=result.days,
        goodput=goodput,
        calendar_days=calendar_days,
        failures=priced.leg.failures,
        cost_usd=result.cost_usd,
        calendar_cost_usd=result.cost_usd / goodput,
        caveats=result.caveats,
    )


def _spares_usd(result: Result, priced: PricedLeg) -> float:
    topology = result.scenario.topology
    spare_gpus = (priced.leg.spare_nodes or 0) * topology.gpus_per_node
    return spare_gpus * topology.usd_per_gpu_hour * priced.leg.calendar_s / 3600


def _assumptions(scenario: Scenario, results: tuple[Result, ...]) -> list[str]:
    """Those of every part once, and the others under their part's name."""
    common = [note for note in results[0].assumptions if all(note in each.assumptions for each in results)]
    own = [f"{each.name}: {note}" for each in results for note in each.assumptions if note not in common]
    if (ramp := scenario.budget.ramp) and not ramp.increment:
        common.append(f"budget.ramp.increment is {ramp.start_batch}, as start_batch")
    return common + own
