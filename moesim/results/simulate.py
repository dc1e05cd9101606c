"""`simulate` for a training scenario."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from moesim.base.units import GIB
from moesim.hardware.topology import NAMED_ALLOCATIONS
from moesim.model.layout import format_layout
from moesim.results.accounting import account, all_to_all_of, bottleneck_of, imbalance_of
from moesim.results.caveats import caveats_of
from moesim.results.confidence import interval_of, unmeasured_of
from moesim.results.downtime import downtime_assumptions, downtime_caveats, paid_gpus
from moesim.results.explain import assumptions_of, limit_of
from moesim.results.result import NETWORK_CASES, Result
from moesim.scenario.scenario import Scenario, load
from moesim.train.budget.checkpoint import checkpoint_of, nodes_of
from moesim.train.budget.leg import DAY_S, leg_of
from moesim.train.counts import trainable_parameters, trained_flops_per_token
from moesim.train.job import Job
from moesim.train.step import Step, prepare

ScenarioSource = Scenario | str | Path | Mapping[str, Any]
NOTABLY_SLOWER = 1.01


def as_scenario(source: ScenarioSource) -> Scenario:
    return source if isinstance(source, Scenario) else load(source)


def simulate(scenario: ScenarioSource) -> Result:
    """One training step."""
    return summarise(prepare(as_scenario(scenario)))


def summarise(step: Step) -> Result:
    job, plan, scenario = step.job, step.job.plan, step.job.setup
    assert isinstance(scenario, Scenario)
    if len(job.pipelines) == 1:  # so that no chunk is timed first without its breakdown, and then with it
        step.chunks_of(job.pipelines[0], explain=True)
    seconds, time = step.seconds, account(step)
    all_to_all, imbalance = all_to_all_of(step, time), imbalance_of(step)
    bottleneck, by_network_s = bottleneck_of(step, all_to_all), _by_network_s(step)
    most_loaded = max(range(plan.pp), key=lambda rank: step.memory[rank].gib)
    tokens_per_s = plan.global_batch * plan.seq_len / seconds
    tflops = tokens_per_s / job.gpus * trained_flops_per_token(job) / 1e12
    hours = scenario.train_tokens / tokens_per_s / 3600
    budget, trained = scenario.budget, trainable_parameters(job)
    leg = leg_of(budget, nodes_of(job), checkpoint_of(job, budget, trained), hours * 3600, seconds)
    calendar_gpu_hours = leg.calendar_s / 3600 * paid_gpus(job, budget)
    return Result(
        name=scenario.name,
        step_time_s=seconds,
        step_time_interval_s=interval_of(step, time.breakdown_s),
        step_time_by_network_s=by_network_s,
        step_time_by_cause_s=step.estimate.by_cause_s if step.estimate else {},
        tokens_per_s=tokens_per_s,
        tokens_per_s_per_gpu=tokens_per_s / job.gpus,
        tflops_per_gpu=tflops,
        mfu=tflops / job.topology.bf16_tflops,
        gpus=job.gpus,
        train_tokens=scenario.train_tokens,
        gpu_hours=hours * job.gpus,
        days=hours / 24,
        cost_usd=hours * job.gpus * job.topology.usd_per_gpu_hour,
        goodput=leg.work_s / leg.calendar_s,
        calendar_days=leg.calendar_s / DAY_S,
        calendar_gpu_hours=calendar_gpu_hours,
        calendar_cost_usd=calendar_gpu_hours * job.topology.usd_per_gpu_hour,
        failures=leg.failures,
        checkpoint_bytes=leg.checkpoint.size_bytes,
        checkpoint_interval_s=leg.interval_s,
        peak_memory_gib=step.peak_memory_gib,
        peak_reserved_gib=step.peak_reserved_gib,
        memory_limit_gib=step.memory_limit_gib,
        fits=step.fits,
        memory_gib={part: size / GIB for part, size in step.memory[most_loaded].parts_bytes.items()},
        fullest_rank=job.gpu_of(most_loaded, step.memory[most_loaded].ep_rank),
        host_memory_gib=step.host_memory_gib,
        trainable_parameters=trained,
        breakdown_s=time.breakdown_s,
        schedule_s=time.schedule_s,
        all_to_all_s=max(time.all_to_all_s),
        all_to_all=all_to_all,
        bottleneck_link=bottleneck,
        imbalance=imbalance,
        plan=plan.model_dump(mode="json"),
        layout=format_layout(job.layout),
        limit=limit_of(step, time.breakdown_s, all_to_all, imbalance, bottleneck),
        assumptions=assumptions_of(step, scenario.train_tokens) + downtime_assumptions(job, budget, leg),
        uncalibrated=unmeasured_of(job)[1],
        caveats=caveats_of(step)
        + downtime_caveats(budget, leg)
        + [
            f"{case_s / seconds - 1:.0%} slower {NETWORK_CASES[case]}"
            for case, case_s in by_network_s.items()
            if case_s > NOTABLY_SLOWER * seconds
        ],
        scenario=scenario,
        step=step,
        leg=leg,
    )


def _by_network_s(step: Step) -> dict[str, float]:
    """Only thin or colliding uplinks make a step depend on where its nodes are."""
    job, topology = step.job, step.job.topology
    has_ecmp = topology.load_balancing == "ecmp"
    if job.gpus <= job.wiring.gpus_per_domain or not (has_ecmp or topology.oversubscription > 1):
        return {}
    found = {}
    for allocation in NAMED_ALLOCATIONS:
        moved = replace(job.setup, topology=topology.model_copy(update={"allocation": allocation}))
        found[allocation] = (step if moved.topology == topology else Step(Job(moved, job.plan, job.shared))).seconds
    if has_ecmp:
        found["bad_ecmp_hashes"] = Step(Job(job.setup, job.plan, job.shared, bad_hashes=True)).seconds
    return found
