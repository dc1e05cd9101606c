"""A service's result in words: what limits it, what was assumed, and what qualifies it."""

from collections.abc import Sequence

from moesim.base.units import GIB, setting
from moesim.results.serving.result import PoolResult
from moesim.serve.outcome import Outcome, is_short
from moesim.serve.pools import Degrees
from moesim.serve.service import Service
from moesim.serve.sizing import Smallest
from moesim.serve.workload import USUAL_LEN

BUSY, OFTEN = 0.9, 0.25
PARTS = {
    "attention": "attention",
    "dense_gemm": "dense GEMMs",
    "expert_gemm": "the experts",
    "elementwise": "small kernels",
    "waiting": "waiting for the most loaded rank's experts",
    "all_to_all": "the all-to-all",
    "tp": "TP's all-reduces",
    "pp": "pipeline sends",
    "drafts": "the drafts",
    "host": "host overhead",
}


def describe_rate(per_s: float | None) -> str:
    """Three digits, or all of a whole number."""
    return f"{per_s:,.0f}" if (per_s or 0) >= 100 else f"{per_s:.3g}"


def describe_degrees(degrees: Degrees, replicas: int = 1) -> str:
    """As in `2 x DP16 EP16`. Expert TP is what EP leaves."""
    named = {name: value for name, value in degrees._asdict().items() if value > 1 and name != "etp"}
    words = " ".join(f"{name.upper()}{value}" for name, value in named.items()) or "one GPU"
    return f"{replicas} x {words}" if replicas > 1 else words


def describe_deployment(service: Service) -> str:
    serve, pools = service.serve, service.pools
    layouts = [describe_degrees(pool.degrees, pool.replicas) for pool in pools]
    words = [f"{pool.role} {each}" if pool.role != "both" else each for pool, each in zip(pools, layouts, strict=True)]
    if service.decode_pool.dispatcher not in ("none", "allreduce"):
        words.append(service.decode_pool.dispatcher)
    if serve.two_batch_overlap:
        words.append("two-batch overlap")
    if serve.draft_tokens:
        words.append(f"{serve.draft_tokens} draft{'s' if serve.draft_tokens > 1 else ''}")
    return ", ".join([serve.engine, *words, f"{serve.weights} weights", f"{serve.kv_cache} KV"])


def limit_of(service: Service, outcome: Outcome, pools: Sequence[PoolResult], smallest: Smallest | None) -> str:
    if crowded := next((pool for pool in pools if not pool.fits), None):
        needed = crowded.memory_gib["weights"] + crowded.memory_gib["activations"]
        remedy = (
            f"{smallest.gpus:,} GPUs would do, as {smallest.layout}." if smallest else "No number of GPUs would do."
        )
        return (
            f"It does not fit: weights and activations take {needed:,.0f} of the {service.usable_bytes / GIB:,.0f} "
            f"GiB that a GPU may use, which leaves no room for the longest request's KV cache. {remedy}"
        )
    cause = _cause(service, pools, len(outcome.run.requests))
    if outcome.overloaded:
        offered, served = map(describe_rate, (outcome.offered_per_s, outcome.capacity_per_s))
        return f"Overloaded: {offered} requests arrive each second, and it serves {served}. {cause}"
    return cause


def _cause(service: Service, pools: Sequence[PoolResult], requests: int) -> str:
    first, last = pools[0], pools[-1]
    room, waited = max(last.queued_for.items(), key=lambda each: each[1], default=("", 0))
    if waited > OFTEN * requests:
        cap = "the KV cache, which caps the batch" if room == "cache" else f"max_batch = {service.serve.max_batch}"
        return f"Limited by {cap}; the excess waits."
    prefill = first.prefill_step if len(pools) > 1 else None
    # Small steps keep a pool busy too, long before it is full.
    if prefill and prefill.share_of_time > BUSY and prefill.tokens >= service.pools[0].max_step_tokens / 2:
        return f"Limited by the prefill pool, which is busy {prefill.share_of_time:.0%} of the time."
    steps = [(kind, step) for pool in pools for kind, step in pool.mean_steps().items()]
    if not steps:
        return "No step runs: every answer is one token long."
    kind, step = max(steps, key=lambda each: each[1].share_of_time)
    part = max(step.breakdown_ms, key=step.breakdown_ms.__getitem__)
    return f"Limited by {PARTS[part]} ({step.breakdown_ms[part] / step.time_ms:.0%} of a {kind} step)."


def assumptions_of(service: Service, outcome: Outcome) -> list[str]:
    setup, workload, engine = service.setup, service.setup.workload, service.engine
    given = {name for name in setup.serve.model_fields_set if getattr(setup.serve, name) is not None}
    notes = [
        f"serve.{name} = {setting(value)}"
        for name, value in service.serve
        if name not in given and value is not None and (name != "accepted_tokens" or service.drafts)
    ]
    if not workload.trace:
        notes += [
            f"workload.{name} = {USUAL_LEN}" for name in ("input_len", "output_len") if not getattr(workload, name)
        ]
    notes.append(
        f"the workload is {_ARRIVALS[outcome.arrivals]}; {len(outcome.run.requests):,} requests were simulated"
    )
    if workload.concurrency and (cold_start_s := service.cold_start_s()):
        notes.append(
            f"the first requests wait {cold_start_s:.2f} s for a cold server; workload.warmed_up = true skips that"
        )
    if outcome.run.parts > 1:
        notes.append(f"they ran on one of {outcome.run.parts:,} equal parts of the service")
    if workload.trace and len(outcome.run.requests) > len(service.requests):
        notes.append(f"the trace's {len(service.requests):,} requests are repeated")
    if outcome.counted != slice(None):
        notes.append("figures are of the steady state, without the run's start and tail")
    if workload.prefix_hit_share is None:
        notes.append(
            "prefixes stay in half of the KV cache, and the router knows where" if service.requests.blocks
            else "workload.prefix_hit_share = 0"
        )  # fmt: skip
    prefill = "shares its steps with decode" if engine.mixes_phases else "goes before decode"
    notes.append(f"{engine.name}: prefill {prefill}; its page size is {engine.page_tokens}; decode runs in CUDA graphs")
    if service.model.experts:
        dtypes = service.precisions
        if dtypes.attention != dtypes.experts:
            notes.append(
                f"routed experts are {dtypes.experts}, other MLPs {dtypes.mlps} and attention {dtypes.attention}"
            )
        notes += service.costs(service.decode_pool).prices.placed.notes
        if isinstance(setup.placement, str) and "placement" not in getattr(setup, "document", ("placement",)):
            notes.append(f"placement = {setup.placement}")
    notes.append(f"a GPU costs ${service.topology.usd_per_gpu_hour:g} an hour")
    return [*notes, *service.requests.notes, *service.model.assumptions, *service.model.notes]


_ARRIVALS = {
    "closed loop": "a closed loop whose users all start at once",
    "poisson": "Poisson arrivals",
    "trace": "the trace's own arrivals",
    "offline": "an offline batch, all queued at once",
}


def caveats_of(service: Service, outcome: Outcome, pools: Sequence[PoolResult]) -> list[str]:
    caveats = []
    if not all(pool.fits for pool in pools):
        caveats.append("it does not fit, so the figures are those of GPUs with more memory")
    workload = service.setup.workload
    if outcome.offered_per_s and not outcome.overloaded and not workload.requests and is_short(outcome.run):
        remedy = f"; workload.rate_per_s = {round(outcome.offered_per_s, 3):g} repeats the trace until there is one"
        caveats.append(f"the arrivals end too soon for a steady state{'' if workload.rate_per_s else remedy}")
    if service.drafts and not service.model.mtp_layers:
        caveats.append(f"{service.model.name} has no MTP layer, so drafts are priced as a draft model of one layer")
    if preemptions := sum(pool.preemptions for pool in pools):
        caveats.append(f"the KV cache ran out {preemptions:,} times, and a request was preempted")
    if service.topology.unexplained:
        caveats.append("what the calibration left unexplained in training steps is not applied to serving")
    return caveats
