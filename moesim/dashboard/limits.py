"""What one visitor may ask of the server. The command line has far wider limits."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

from moesim.base.errors import InputError
from moesim.base.files import confined_to
from moesim.scenario.overrides import Overrides
from moesim.scenario.scenario import Scenario
from moesim.scenario.serving import ServingScenario
from moesim.serve.workload import ROUNDS, trace_of
from moesim.train.plan.defaults import complete_plan

MAX_GPUS = 131_072
MAX_LAYERS = 256
MAX_EXPERTS = 2048
MAX_TOP_K = 64
MAX_EP = 512
MAX_CHUNKS = 2**16
MAX_ROUTED_TOKENS = 2**26
MAX_RANK_PAIRS = 2**25
MAX_SERVING_GPUS = 4096
MAX_REQUESTS = 400_000
MAX_USERS = MAX_REQUESTS // ROUNDS
MAX_SWEEP_POINTS = 200
MAX_TABLE_ROWS = 5000
MAX_TABLE_RUNS = 200
MAX_RUNNING_JOBS = 2
MAX_WAITING_JOBS = 32
LONG_S = 300


class TooLarge(InputError):
    pass


def check_limit(what: str, value: int, limit: int) -> None:
    if value > limit:
        raise TooLarge(f"{what}: {value:,} is over the dashboard's limit of {limit:,}. Use less, or the command line.")


def check_size(scenario: Scenario | ServingScenario) -> None:
    model = scenario.model
    check_limit("model.layers", model.layers, MAX_LAYERS)
    check_limit("model.pattern (parts of all layers)", sum(map(len, model.decoder_layers())), 2 * MAX_LAYERS)
    check_limit("model.experts", model.experts, MAX_EXPERTS)
    check_limit("model.top_k", model.top_k, MAX_TOP_K)
    if isinstance(scenario, Scenario):
        _check_training(scenario)
    else:
        _check_serving(scenario)


def _check_serving(scenario: ServingScenario) -> None:
    workload = scenario.workload
    check_limit("gpus", scenario.gpus, MAX_SERVING_GPUS)
    check_limit("workload.concurrency", workload.concurrency or 0, MAX_USERS)
    number = workload.requests or (len(trace_of(workload.trace)) if workload.trace else 0)
    check_limit("workload.requests", number, MAX_REQUESTS)


def _check_training(scenario: Scenario) -> None:
    model, plan, routing = scenario.model, scenario.plan, scenario.routing
    check_limit("gpus", scenario.gpus, MAX_GPUS)
    with suppress(InputError):  # an illegal plan does no work, and gets its own message
        plan = complete_plan(plan, model, scenario.topology, scenario.gpus)
    check_limit("plan.ep x etp", plan.ep * plan.etp, MAX_EP)
    if plan.dp(scenario.gpus):
        check_limit(
            "plan.global_batch (micro-batches x stages)", plan.micro_batches(scenario.gpus) * plan.stages, MAX_CHUNKS
        )
    if routing.trace or routing.policy not in ("natural", "balanced"):
        routed = plan.ep * plan.etp * plan.tokens_per_rank * model.top_k
        check_limit("plan.seq_len (routed tokens in an EP group's micro-batch)", routed, MAX_ROUTED_TOKENS)
        check_limit("plan.ep (pairs of ranks x layers)", plan.ep**2 * model.layers, MAX_RANK_PAIRS)


def check_sweep(scenario: Scenario, axes: Mapping[str, Sequence[Any]]) -> None:
    check_limit("points in the sweep", prod(map(len, axes.values())), MAX_SWEEP_POINTS)
    for values in product(*axes.values()):
        try:
            point = scenario.override(dict(zip(axes, values, strict=True)))
        except InputError:
            continue  # the sweep reports it in its row
        check_size(point)


def check_tables(paths: Sequence[Path], topology: Any = None, hints: Any = None, overrides: Overrides = ()) -> None:
    from moesim.accuracy.rows import read_rows
    from moesim.accuracy.runs import written_scenario
    from moesim.accuracy.tables.serving import scenario_of

    readers: dict[str, Callable[..., Any]] = {"runs": written_scenario, "serving_runs": scenario_of}
    rows, _ = read_rows(paths, topology, hints, overrides)
    runs = [row for row in rows if row.kind.name in readers and not row.error]
    check_limit("rows in the tables", len(rows), MAX_TABLE_ROWS)
    check_limit("training and serving runs in the tables", len(runs), MAX_TABLE_RUNS)
    for row in runs:
        try:
            is_benchmark = isinstance(row.inputs, ServingScenario)
            scenario = row.inputs if is_benchmark else readers[row.kind.name](row.inputs, row.topology, row.path.parent)
        except InputError:
            continue  # validation reports it in its row
        check_size(scenario)


@contextmanager
def guarded(folder: Path) -> Iterator[None]:
    """Work that reads nothing outside `folder`, and fails in words."""
    try:
        with confined_to(folder):
            yield
    except MemoryError:
        raise TooLarge("the server has too little memory for this. Ask for less.") from None
    except OSError as error:
        raise InputError(f"a file cannot be used: {error.strerror}. Check its name.") from None
