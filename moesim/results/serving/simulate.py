"""`simulate` for a serving scenario."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import fields

import numpy as np

from moesim.base.units import GIB
from moesim.results.serving.confidence import intervals_of, unmeasured_of
from moesim.results.serving.explain import assumptions_of, caveats_of, limit_of
from moesim.results.serving.result import MeanStep, PoolResult, ServingResult
from moesim.scenario.serving import ServingScenario
from moesim.serve.outcome import Outcome, outcome_of
from moesim.serve.pools import Pool
from moesim.serve.records import Totals
from moesim.serve.replica import Replica
from moesim.serve.service import Service
from moesim.serve.sizing import smallest_that_fits
from moesim.serve.step import StepShape

MS = 1e-3


def simulate_serving(scenario: ServingScenario) -> ServingResult:
    service = Service(scenario)
    return summarise(scenario, service, outcome_of(service))


def figures_of(service: Service, outcome: Outcome) -> dict[str, float]:
    """Throughput, the mean of each latency that has a meaning, and the median TTFT."""
    requests, phase = service.requests if service.setup.workload.trace else outcome.run.requests, service.serve.phase
    lengths = requests.input_lens if phase == "prefill" else requests.output_lens - (1 if phase == "decode" else 0)
    figures = {"tokens_per_s_per_gpu": float(outcome.requests_per_s * lengths.mean() / service.gpus)}
    latencies_ms = _latencies_ms(service, outcome)
    if "ttft_ms" in latencies_ms:
        figures["ttft_median_ms"] = float(np.median(latencies_ms["ttft_ms"]))
    return figures | {name: float(each.mean()) for name, each in latencies_ms.items()}


def _latencies_ms(service: Service, outcome: Outcome) -> dict[str, np.ndarray]:
    found = {name: each[outcome.counted] for name, each in outcome.run.latencies_ms().items()}
    found["tpot_ms"] = found["tpot_ms"][~np.isnan(found["tpot_ms"])]
    phase = service.serve.phase
    has_queue_of_ours = outcome.concurrency != service.setup.workload.concurrency
    meant = {
        "ttft_ms": phase != "decode" and not has_queue_of_ours,
        "tpot_ms": phase != "prefill" and len(found["tpot_ms"]) > 0,
        "e2e_ms": phase == "both" and not has_queue_of_ours,
    }
    return {name: each for name, each in found.items() if meant[name]}


def summarise(scenario: ServingScenario, service: Service, outcome: Outcome) -> ServingResult:
    run, figures = outcome.run, figures_of(service, outcome)
    quantiles_ms = {
        name.removesuffix("ms") + suffix: value
        for name, each in _latencies_ms(service, outcome).items()
        for suffix, value in zip(("median_ms", "p99_ms"), np.quantile(each, (0.5, 0.99)).tolist(), strict=True)
    }
    duration_s = float(run.done_s.max())
    pools = [_pool_result(service, pool, replicas, duration_s) for pool, replicas in run.replicas.items()]
    fits = all(pool.fits for pool in pools)
    smallest = None if fits else smallest_that_fits(service)
    per_gpu, tpot_ms = figures["tokens_per_s_per_gpu"], figures.get("tpot_ms")
    return ServingResult(
        name=scenario.name,
        gpus=service.gpus,
        tokens_per_s=per_gpu * service.gpus,
        tokens_per_s_per_gpu=per_gpu,
        tokens_per_s_per_user=1 / (tpot_ms * MS) if tpot_ms else None,
        requests_per_s=float(outcome.requests_per_s),
        usd_per_million_tokens=service.topology.usd_per_gpu_hour / 3600 / per_gpu * 1e6,
        ttft_ms=figures.get("ttft_ms"),
        tpot_ms=tpot_ms,
        e2e_ms=figures.get("e2e_ms"),
        ttft_median_ms=quantiles_ms.get("ttft_median_ms"),
        tpot_median_ms=quantiles_ms.get("tpot_median_ms"),
        ttft_p99_ms=quantiles_ms.get("ttft_p99_ms"),
        tpot_p99_ms=quantiles_ms.get("tpot_p99_ms"),
        intervals=_intervals(service, outcome, figures),
        overloaded=outcome.overloaded,
        offered_per_s=outcome.offered_per_s,
        capacity_per_s=outcome.capacity_per_s,
        requests=len(run.requests),
        duration_s=duration_s if outcome.counted == slice(None) else None,
        prefix_hit_share=float(run.cached_lens.sum() / run.requests.input_lens.sum()),
        fits=fits,
        gpus_needed=smallest.gpus if smallest else None,
        pools=pools,
        serve=service.serve.model_dump(mode="json"),
        limit=limit_of(service, outcome, pools, smallest),
        assumptions=assumptions_of(service, outcome),
        uncalibrated=unmeasured_of(service),
        caveats=caveats_of(service, outcome, pools),
        scenario=scenario,
        service=service,
        outcome=outcome,
    )


def _intervals(service: Service, outcome: Outcome, figures: dict[str, float]) -> dict[str, tuple[float, float]]:
    """However fast a service turns out to be, it serves no more than arrives."""
    intervals, name = intervals_of(service, figures), "tokens_per_s_per_gpu"
    if outcome.offered_per_s:
        low, high = intervals[name]
        intervals[name] = low, min(high, figures[name] * max(float(outcome.offered_per_s / outcome.requests_per_s), 1))
    return intervals


def _summed(replicas: Sequence[Replica]) -> Totals:
    return Totals(**{each.name: sum(getattr(one.totals, each.name) for one in replicas) for each in fields(Totals)})


def mean_shape(replicas: Sequence[Replica], decodes: bool) -> StepShape | None:
    """Of a pool's decode steps, or of its others; None if it ran none."""
    total = _summed(replicas)
    if not (steps := total.decode_steps if decodes else total.prefill_steps):
        return None
    if decodes:
        batch, group_batch = (round(each / steps) for each in (total.decode_batch, total.decode_group_batch))
        return replicas[0].costs.decode_shape(batch, group_batch, total.decode_context_len / steps)
    sums = (total.prefill_rank_tokens, total.prefill_group_tokens, total.prefill_sequences)
    rank_tokens, group_tokens, sequences = (round(each / steps) for each in sums)
    attention_s, drafting_s = total.prefill_attention_s / steps, total.prefill_drafting_s / steps
    return StepShape(rank_tokens, group_tokens, sequences, attention_s, False, drafting_s)


def _pool_result(service: Service, pool: Pool, replicas: Sequence[Replica], duration_s: float) -> PoolResult:
    memory, rules = service.memory(pool), replicas[0].rules
    total, prefill, decode = _summed(replicas), None, None
    if shape := mean_shape(replicas, decodes=False):
        prefill = _mean_step(replicas, shape, total.prefill_steps, total.prefill_s, duration_s)
    if shape := mean_shape(replicas, decodes=True):
        decode = _mean_step(replicas, shape, total.decode_steps, total.decode_s, duration_s)
    sizes = {"weights": memory.weights_bytes, "activations": memory.activations_bytes}
    return PoolResult(
        role=pool.role,
        gpus=pool.gpus,
        fits=memory.fits,
        memory_gib={part: size / GIB for part, size in (sizes | {"kv_cache": max(memory.kv_cache_bytes, 0)}).items()},
        kv_capacity_tokens=int(rules.capacity_tokens) if memory.fits else 0,
        peak_kv_share=min(max(each.totals.peak_tokens for each in replicas) / rules.capacity_tokens, 1),
        queued_for=dict(sum((Counter(rank.queued_for) for each in replicas for rank in each.ranks), Counter())),
        preemptions=total.preemptions,
        prefill_step=prefill,
        decode_step=decode,
    )


def _mean_step(
    replicas: Sequence[Replica], shape: StepShape, steps: int, total_s: float, duration_s: float
) -> MeanStep:
    """The mean time is split as a step of the mean size is."""
    parts_s, time_ms = replicas[0].costs.breakdown_s(shape), total_s / steps / MS
    return MeanStep(
        time_ms=time_ms,
        steps=round(steps / len(replicas)),
        share_of_time=total_s / len(replicas) / duration_s,
        tokens=shape.rank_tokens,
        sequences=shape.sequences,
        breakdown_ms={part: time_ms * seconds / sum(parts_s.values()) for part, seconds in parts_s.items()},
    )
