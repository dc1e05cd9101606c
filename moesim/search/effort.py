"""How much work a search has done. It is counted and not timed, so that a search gives one answer on any machine."""

from math import inf

import numpy as np

from moesim.train.job import Job
from moesim.train.step import Step

DEFAULT_EFFORT = 2250


class Effort:
    """A unit is about a millisecond of one core. The rates below were fitted to the CPU times of seven searches."""

    def __init__(self, limit: float = inf) -> None:
        self.limit, self.spent = limit, 0.0
        self.promised = 0.0
        """To the plans that will be listed, which are simulated again."""
        self._batches: set[object] = set()

    def is_past(self, share: float = 1) -> bool:
        return self.spent + self.promised >= share * self.limit

    def count_legality(self, questions: int) -> None:
        self.spent += 0.1 * questions

    def count_group(self, pp: int) -> None:
        self.spent += 0.6 + 0.04 * pp

    def count_pricing(self, job: Job, routed: bool = False) -> None:
        self.spent += 1.0 if routed else 0.3 * len(set(job.blocks))
        if routed and job.batch not in self._batches:  # its routing is sampled first
            self._batches.add(job.batch)
            self.spent += 5 + 0.3 * job.plan.ep + 0.025 * job.model.experts

    def count_memory(self, job: Job) -> None:
        self.spent += 2 + 0.1 * job.plan.pp + 2e-5 * _events(job) * job.plan.ep

    def count_chunk_bound(self, job: Job) -> None:
        self.spent += 2 + 0.15 * len(job.blocks) / job.plan.stages

    def count_estimate(self, plans: int) -> None:
        self.spent += 0.1 + 2e-5 * plans

    def count_sketch(self, waves: int) -> None:
        self.spent += 1 + 0.02 * waves

    def count_simulation(self, step: Step) -> float:
        job, kinds = step.job, step.program.kinds
        distinct = {step.chunks.content(kind): kind.stages for kind in kinds}
        layers = sum(len(job.layout[stage]) for stages in distinct.values() for stage in stages if stage is not None)
        timing = layers * (0.01 + 5e-5 * np.size(job.expert_rows.rows))
        timing *= 2 if job.plan.scatters_every_micro_batch else 1  # each layer then shares links with its weights
        effort = len(job.pipelines) * (3 + 0.004 * _events(job) + 0.11 * len(kinds) + timing)
        self.spent += effort
        return effort


def _events(job: Job) -> int:
    return job.micro_batches * job.plan.stages * (1 if job.plan.a2a_overlap else 2)
