"""What a checkpoint holds, and how long it takes to save and to load."""

from dataclasses import dataclass
from math import ceil

from moesim.model.tasks import BF16_BYTES, FP32_BYTES
from moesim.train.budget.fields import Budget
from moesim.train.counts import trained_table_parameters
from moesim.train.job import Job
from moesim.train.weights import MOMENT_BYTES

# arXiv:2407.20143: a 405B model, which is 5.68 TB here, stalls for 0.6 s, saves in 51 s and loads in 129 s.
LEAST_STALL_S = 0.6
STORAGE_SAVE_GB_PER_S = 111
STORAGE_LOAD_GB_PER_S = 44
NODE_GB_PER_S = 2  # a judgement: one NVMe drive, or one client of a parallel file system


@dataclass(frozen=True)
class Checkpoint:
    size_bytes: float
    copy_s: float
    """From the GPUs to their hosts."""
    save_s: float
    """From there to storage."""
    load_s: float
    async_save: bool = True

    @property
    def stall_s(self) -> float:
        """Training stands still."""
        return self.copy_s if self.async_save else self.copy_s + self.save_s

    @property
    def background_s(self) -> float:
        """After the stall, until it is stored."""
        return self.save_s if self.async_save else 0.0


def nodes_of(job: Job) -> int:
    return ceil(job.gpus / job.topology.gpus_per_node)


def checkpoint_bytes(job: Job, trained_parameters: int) -> float:
    """One copy of the trained weights and their optimizer state. FSDP2 has no weights but the optimizer's."""
    plan = job.plan
    master_bytes = FP32_BYTES if plan.master_weights else 0
    weight_bytes = master_bytes + (0 if master_bytes and job.software.fsdp2 else BF16_BYTES)
    second_moments = trained_table_parameters(job) if plan.optimizer == "muon" else trained_parameters
    moments = trained_parameters + second_moments
    return trained_parameters * weight_bytes + moments * MOMENT_BYTES[plan.optimizer_precision]


def checkpoint_of(job: Job, budget: Budget, trained_parameters: int) -> Checkpoint:
    size_bytes = checkpoint_bytes(job, trained_parameters)
    size_gb, nodes_gb_per_s = size_bytes / 1e9, nodes_of(job) * NODE_GB_PER_S
    save_s = size_gb / (budget.save_gb_per_s or min(nodes_gb_per_s, STORAGE_SAVE_GB_PER_S))
    load_s = size_gb / (budget.load_gb_per_s or min(nodes_gb_per_s, STORAGE_LOAD_GB_PER_S))
    stall_s = budget.checkpoint_stall_s
    if stall_s is None:
        stall_s = LEAST_STALL_S + size_gb / job.gpus / job.topology.host_link_gb_per_s
    return Checkpoint(size_bytes, stall_s, save_s, load_s, budget.async_save)
