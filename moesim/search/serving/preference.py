"""Which of several simulated deployments comes first."""

from collections.abc import Iterable, Sized

from moesim.results.serving.confidence import intervals_of
from moesim.results.serving.result import ServingResult
from moesim.search.preference import UNSHARED_ERROR
from moesim.serve.service import Service

THROUGHPUT = "tokens_per_s_per_gpu"
LEAST_FRONT_STEP = 1.03


def doubt_of(service: Service, uncalibrated: Sized) -> float:
    """The factor on a cost, once each thing that no measurement covers has added its share of error."""
    _, high = intervals_of(service, {THROUGHPUT: 1})[THROUGHPUT]
    return high ** (UNSHARED_ERROR * len(uncalibrated))


def cost_of(result: ServingResult) -> float:
    """Dollars a request. Under an open loop every deployment serves the same ones, so its GPUs alone count."""
    usd_per_s = result.gpus * result.service.topology.usd_per_gpu_hour / 3600
    return usd_per_s / (result.offered_per_s or result.requests_per_s)


def by_cost(results: Iterable[ServingResult]) -> list[ServingResult]:
    return sorted(results, key=lambda each: (cost_of(each), each.usd_per_million_tokens, each.e2e_ms or 0))


def in_order(results: Iterable[ServingResult]) -> list[ServingResult]:
    """The cheapest with its doubts counted, and then the rest by cost."""
    results = by_cost(results)
    if not results:
        return []
    service = results[0].service  # one width for all, so that only what is uncalibrated tells them apart
    first = min(results, key=lambda each: cost_of(each) * doubt_of(service, each.uncalibrated))
    return sorted(results, key=lambda each: each is not first)


def front_of(results: Iterable[ServingResult]) -> list[ServingResult]:
    """The cheapest, and then each time the cheapest that is noticeably faster for a user, with the wait counted."""
    front: list[ServingResult] = []
    for result in sorted(results, key=lambda each: (cost_of(each), each.tpot_ms or 0)):
        if result.tpot_ms and (not front or _is_faster(result, front[-1])):
            front.append(result)
    return front


def _is_faster(result: ServingResult, other: ServingResult) -> bool:
    """A small batch shortens TPOT too by leaving users in the queue."""
    ends_sooner = (result.e2e_ms or 0) <= (other.e2e_ms or 0)
    return ends_sooner and (result.tpot_ms or 0) * LEAST_FRONT_STEP < (other.tpot_ms or 0)
