"""`what_if` for a serving scenario: the same deployment and workload after one change at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from typing import TYPE_CHECKING, Any

from moesim.base.errors import InputError
from moesim.results.serving.result import ServingResult
from moesim.results.serving.simulate import summarise
from moesim.scenario.overrides import dotted_name
from moesim.scenario.serving import ServingScenario
from moesim.search.changes import RATES, listed_changes, name_of
from moesim.search.serving.launchable import objections
from moesim.serve.experts import BALANCER
from moesim.serve.outcome import outcome_of
from moesim.serve.pools import ALL_TO_ALLS
from moesim.serve.service import Service, ServingSetup

if TYPE_CHECKING:
    import pandas as pd

Changes = dict[str, Any]
_DEGREES = ("tp", "dp", "ep", "etp")
_PREFILL_DEGREES = ("prefill_tp", "prefill_dp", "prefill_ep")
_FIGURES = (
    *("gpus", "tokens_per_s_per_gpu", "usd_per_million_tokens", "ttft_ms", "tpot_ms", "e2e_ms", "ttft_p99_ms"),
    *("tpot_p99_ms", "fits", "overloaded", "caveats"),
)


@dataclass(frozen=True)
class ServingChange:
    name: str
    asked: bool
    """By the caller, beside the usual ones."""
    changes: Changes
    """As `override` takes them, with the degrees that were held."""
    speedup: float
    """In tokens/s per GPU. Under an open loop that it keeps up with, which fixes those, in end-to-end time."""
    gpus: int
    tokens_per_s_per_gpu: float
    usd_per_million_tokens: float
    ttft_ms: float | None
    tpot_ms: float | None
    e2e_ms: float | None
    ttft_p99_ms: float | None
    tpot_p99_ms: float | None
    fits: bool
    overloaded: bool
    caveats: list[str]


@dataclass(frozen=True)
class ServingWhatIf:
    base: ServingResult
    changes: list[ServingChange]
    """Most helpful first. Those that do not fit or keep up come last."""

    @property
    def speedup_of(self) -> str:
        return "e2e_ms" if _is_latency_bound(self.base) else "tokens_per_s_per_gpu"

    def table(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(map(asdict, self.changes))

    def to_dict(self) -> dict[str, Any]:
        return {"base": self.base.to_dict(), "changes": list(map(asdict, self.changes)), "speedup_of": self.speedup_of}


def what_if_served(
    scenario: ServingScenario, changes: Iterable[Mapping[str, Any]], progress: Callable[[int, int], None] | None
) -> ServingWhatIf:
    service, trials = Service(scenario), []
    for asked in listed_changes(changes):
        try:
            trials.append((name_of(asked), True, *_changed(scenario, service, dict(asked))))
        except InputError as error:
            raise InputError(f"with {name_of(asked)}: {error}") from None
    for name, usual in _usual_changes(service):
        with suppress(InputError):
            applied, changed = _changed(scenario, service, usual)
            is_new = all(_choices(changed) != _choices(other) for *_, other in trials)
            if is_new and set(objections(changed)) <= set(objections(service)):
                trials.append((name, False, applied, changed))
    base, found = _simulated(service), []
    for done, (name, is_asked, applied, changed) in enumerate(trials, 1):
        result = _simulated(changed)
        figures = {figure: getattr(result, figure) for figure in _FIGURES}
        found.append(ServingChange(name, is_asked, applied, _speedup(result, base), **figures))
        if progress:
            progress(done, len(trials))
    return ServingWhatIf(base, sorted(found, key=lambda each: (not each.fits, each.overloaded, -each.speedup)))


def _choices(service: Service) -> list[object]:
    return [getattr(service.setup, each.name) for each in fields(ServingSetup)]


def _simulated(service: Service) -> ServingResult:
    assert isinstance(service.setup, ServingScenario)
    return summarise(service.setup, service, outcome_of(service))


def _is_latency_bound(base: ServingResult) -> bool:
    return bool(base.offered_per_s and base.e2e_ms)


def _speedup(result: ServingResult, base: ServingResult) -> float:
    if _is_latency_bound(base) and base.e2e_ms:
        return base.e2e_ms / result.e2e_ms if result.e2e_ms else 0.0
    return result.tokens_per_s_per_gpu / base.tokens_per_s_per_gpu


def _changed(scenario: ServingScenario, service: Service, changes: Changes) -> tuple[Changes, Service]:
    """Degrees that were left open stay as they were resolved, if they can, so that only the change is measured."""
    named = {dotted_name(name).removeprefix("serve.") for name in changes}
    held: Changes = {}
    if not named & {*_DEGREES, "pp", "replicas", "serve"}:
        held |= {f"serve.{name}": getattr(service.serve, name) for name in _DEGREES}
    if service.prefill_pool and not named & {*_PREFILL_DEGREES, "prefill_replicas", "serve"}:
        held |= {f"serve.{name}": getattr(service.serve, name) for name in _PREFILL_DEGREES}
    with suppress(InputError):
        return held | changes, Service(scenario.override(held | changes))
    return changes, Service(scenario.override(changes))


def _usual_changes(service: Service) -> Iterator[tuple[str, Changes]]:
    topology, serve, setup, pool = service.topology, service.serve, service.setup, service.decode_pool
    for name, rates in RATES.items():
        if "nic_gbps" not in rates or service.gpus > topology.gpus_per_domain:
            yield name, {f"topology.{rate}": 2 * getattr(topology, rate) for rate in rates}
    if topology.slow:
        yield "no slow parts", {"topology.slow": []}
    if serve.kv_cache != "fp8":
        yield "FP8 KV cache", {"serve.kv_cache": "fp8"}
    if service.model.mtp_layers and pool.role != "prefill":
        for drafts in (service.drafts - 1, service.drafts + 1):
            if drafts >= 0:
                name = f"{drafts or 'no'} draft{'' if drafts == 1 else 's'}"
                yield name, {"serve.draft_tokens": drafts, "serve.accepted_tokens": None}
    if any(each.ep > 1 for each in service.pools) and setup.routing.policy != "balanced":
        if setup.placement != BALANCER:
            yield "the engine's balancer", {"placement": BALANCER, "prefill_placement": None}
        yield "balanced routing", {"routing": "balanced", "placement": "contiguous", "prefill_placement": None}
    if pool.dispatcher in ALL_TO_ALLS:
        name = "no two-batch overlap" if pool.two_batch_overlap else "two-batch overlap"
        yield name, {"serve.two_batch_overlap": not pool.two_batch_overlap, "serve.dispatcher": pool.dispatcher}
    doubled = {
        name: 2 * count for name in ("replicas", "prefill_replicas", "prefill_gpus") if (count := getattr(serve, name))
    }
    degrees = [*_DEGREES, *(_PREFILL_DEGREES if service.prefill_pool else ())]
    layout = doubled | {name: getattr(serve, name) for name in degrees}
    yield "2x GPUs, as replicas", {"gpus": 2 * service.gpus} | {f"serve.{name}": each for name, each in layout.items()}
