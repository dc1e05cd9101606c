"""What a result says of checkpoints and failures."""

from moesim.base import units
from moesim.train.budget.checkpoint import nodes_of
from moesim.train.budget.fields import Budget
from moesim.train.budget.leg import Leg
from moesim.train.job import Job


def paid_gpus(job: Job, budget: Budget) -> int:
    return job.gpus + (budget.spare_nodes or 0) * job.topology.gpus_per_node


def downtime_assumptions(job: Job, budget: Budget, leg: Leg) -> list[str]:
    """The defaults that were used."""
    checkpoint, size_gb = leg.checkpoint, leg.checkpoint.size_bytes / 1e9
    defaults = {
        "failures_per_1000_node_days": f"{budget.failures_per_1000_node_days:g} (nodes: {nodes_of(job):,})",
        "detection_s": f"{budget.detection_s:g}",
        "restart_s": f"{budget.restart_s:g}",
        "checkpoint_interval_s": f"{leg.interval_s:.0f} (the best)",
        "checkpoint_stall_s": f"{checkpoint.copy_s:.2f}",
        "async_save": "true",
        "save_gb_per_s": f"{size_gb / checkpoint.save_s:.3g}" if size_gb else "-",
        "load_gb_per_s": f"{size_gb / checkpoint.load_s:.3g}" if size_gb else "-",
        "seed": f"{budget.seed}",
    }
    if budget.spare_nodes is not None:
        defaults["repair_hours"] = f"{budget.repair_hours:g}"
    used = ", ".join(f"{name} {value}" for name, value in defaults.items() if name not in budget.model_fields_set)
    notes = [f"the budget's defaults are {used}"] if used else []
    if budget.spare_nodes is None:
        notes.append("budget.spare_nodes is open, so a failed node is replaced at once and for free")
    return notes


def downtime_caveats(budget: Budget, leg: Leg) -> list[str]:
    caveats = [describe_hopeless(leg)] if leg.is_hopeless else []
    if budget.ramp or budget.phases:
        caveats.append("days and costs are for this plan alone; `moesim budget` adds the ramp and the phases")
    return caveats


def describe_hopeless(leg: Leg) -> str:
    return (
        f"the run would hardly advance: it fails every {units.seconds(1 / leg.failures_per_s)}, and needs "
        f"{units.seconds(leg.retry_s)} to recover and store a checkpoint. Use fewer nodes, or lower the budget's "
        "failures_per_1000_node_days, detection_s, restart_s or checkpoint_interval_s"
    )
