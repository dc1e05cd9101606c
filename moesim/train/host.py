"""The time that the host takes to launch work, and what CUDA graphs take away from it."""

from moesim.cost.kernels import US
from moesim.model.kernels import Attention, GroupedGemm, Kernel, Memory
from moesim.train.job import Job

GEMM_LAUNCHES = 2  # a library call costs the host about twice a plain kernel
ATTENTION_LAUNCHES = 4
GRAPH_REPLAY_LAUNCHES = 3


class Host:
    def __init__(self, job: Job) -> None:
        self.job, self.constants = job, job.constants
        self.second_per_us = job.constants.host_slowdown * US
        self.launch_s = job.constants.launch_us * self.second_per_us
        self.replays_everything = "full_iteration" in job.plan.cuda_graphs

    def is_graphed(self, scope: str) -> bool:
        graphs = self.job.plan.cuda_graphs
        if "on" in graphs:  # whatever has fixed shapes
            return scope != "ends" and (scope != "moe" or self.job.routing.capacity_factor is not None)
        return self.replays_everything or scope in graphs or ("moe" in graphs and scope.startswith("moe"))

    def kernel_s(self, kernel: Kernel) -> float:
        c, experts_s = self.constants, self.job.local_experts * self.second_per_us
        match kernel:
            case Memory(purpose="expert_cast"):
                return kernel.launches * self.launch_s + experts_s * c.fp8_expert_launch_us
            case Memory():
                return kernel.launches * self.launch_s
            case GroupedGemm():
                return GEMM_LAUNCHES * self.launch_s + experts_s * c.expert_launch_us
            case Attention():
                return ATTENTION_LAUNCHES * kernel.ring * self.launch_s
        return GEMM_LAUNCHES * self.launch_s

    @property
    def graph_replay_s(self) -> float:
        return 0.0 if self.replays_everything else GRAPH_REPLAY_LAUNCHES * self.launch_s

    @property
    def scheduling_s(self) -> float:
        """Overlap runs each segment as a node of its own, with its own events and its own autograd call."""
        overlaps = self.job.plan.a2a_overlap and not self.replays_everything
        return self.constants.overlap_node_us * self.second_per_us * overlaps

    @property
    def all_to_all_s(self) -> float:
        return 0.0 if self.is_graphed("moe") else self.job.dispatcher.launches * self.launch_s + self.scheduling_s

    @property
    def sync_s(self) -> float | None:
        """After the token counts are ready; None if the host need not read them before it dispatches."""
        job = self.job
        reads_counts = job.dispatcher.host_reads_counts and not job.padded_rows and not self.is_graphed("moe")
        return self.constants.sync_us * self.second_per_us if reads_counts else None
