"""Limits on the work that one command takes on, checked before any row is predicted."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from moesim.base.errors import InputError
from moesim.base.files import locate
from moesim.base.schema import parse
from moesim.scenario.serving import ServingScenario
from moesim.serve.fields import MAX_REQUESTS, Workload
from moesim.serve.outcome import MOST_OWN_REQUESTS
from moesim.serve.workload import ROUNDS, USUAL_REQUESTS, trace_of

if TYPE_CHECKING:
    from moesim.accuracy.rows import Row

MAX_ROWS = 100_000
MAX_RUNS = 2_000
MAX_SERVED_REQUESTS = 20_000_000
MAX_FITTED_SERVING_RUNS = 500
MAX_FITTED_REQUESTS = 2_000_000  # a fit simulates each about twenty times
ENDLESS_ARRIVALS_S = 600  # about as long as Poisson arrivals are simulated where no number is stated


def check_work(rows: Sequence["Row"]) -> None:
    if len(rows) > MAX_ROWS or sum(row.kind.name == "runs" for row in rows) > MAX_RUNS:
        raise InputError(
            f"the tables are over the limit of {MAX_ROWS:,} rows or {MAX_RUNS:,} runs. Give fewer at once."
        )
    _check_serving(rows, MAX_RUNS, MAX_SERVED_REQUESTS, "Give fewer at once.")


def check_fitted_work(rows: Sequence["Row"]) -> None:
    _check_serving(rows, MAX_FITTED_SERVING_RUNS, MAX_FITTED_REQUESTS, "A fit needs only some tens of short runs.")


def _check_serving(rows: Sequence["Row"], most_runs: int, most_requests: int, remedy: str) -> None:
    runs, requests = [row for row in rows if row.kind.name == "serving_runs" and not row.error], 0
    for row in runs:
        requests += _requests(row.inputs, row.path.parent)
        if len(runs) > most_runs or requests > most_requests:
            raise InputError(
                f"the serving runs are over the limit of {most_runs:,} runs or {most_requests:,} requests in all. "
                + remedy
            )


def _requests(inputs: Any, folder: Path) -> int:
    """About how many are simulated."""
    try:
        if isinstance(inputs, ServingScenario):
            workload = inputs.workload
        else:
            workload = parse(Workload, {k: v for k, v in inputs.given().items() if k in Workload.model_fields})
        if workload.trace and (trace := locate(workload.trace, folder)).is_file():
            return min(len(trace_of(trace)), workload.requests or MAX_REQUESTS)
    except InputError:
        return 0  # the row will report it
    arriving = min(round(ENDLESS_ARRIVALS_S * (workload.rate_per_s or 0)), MOST_OWN_REQUESTS)
    return workload.requests or ROUNDS * (workload.concurrency or 0) or max(arriving, USUAL_REQUESTS)
