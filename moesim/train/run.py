"""One pipeline through one step: its chunks, its sends and its data-parallel traffic, all on the event simulation."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import count

from moesim.cost.price import IDLE_LINKS, LinkSeconds, Price, Pricer
from moesim.hardware.routes import Ring
from moesim.model.blocks import table_parameters
from moesim.model.tasks import BF16_BYTES, Collective
from moesim.sim.events import Activity, Send, Simulation, Worker
from moesim.sim.links import Flow
from moesim.train.chunks import ChunkTime, link_use
from moesim.train.job import Job
from moesim.train.program import Kind, Program
from moesim.train.rank_groups import Pipeline
from moesim.train.weights import RankWeights

# Layers that share a pool of routing samples start at different places in it on each rank. A prime keeps those apart.
SAMPLE_STRIDE = 37
SEND_STREAMS = ("pipeline forward", "pipeline backward")
DP_STREAM = "data-parallel"


def flow_of(stream: str, price: Price) -> Flow:
    return Flow(stream, price.seconds, link_use(price.link_s, price.seconds))


def send_price(job: Job, pipeline: Pipeline, rank: int, to_rank: int) -> Price:
    """Of one micro-batch's activations, or their gradients."""
    link = Ring(1, 1, 0) if rank == to_rank else pipeline.links[min(rank, to_rank) if abs(rank - to_rank) == 1 else -1]
    pricer = job.shared.get(("sends", job.gpu, link), lambda: Pricer(job.gpu, job.network, {"pp": link}))
    return pricer.price(Collective("sendrecv", "pp", job.plan.tokens_per_rank * job.model.residual_width * BF16_BYTES))


class Run:
    """A rank's sends and receives are posted together and are equally large, so its links are counted one way."""

    def __init__(
        self, job: Job, program: Program, weights: Sequence[RankWeights], pipeline: Pipeline, chunks: list[ChunkTime]
    ) -> None:
        self.job, self.program, self.weights, self.pipeline, self.chunks = job, program, weights, pipeline, chunks
        self._messages = count(program.messages)
        self._sends: dict[tuple[int, bool, int], tuple[Price, Flow]] = {}
        self._known: dict[object, Activity] = {}
        self.activities = [self._activity(kind, chunk) for kind, chunk in zip(program.kinds, chunks, strict=True)]
        """For each kind of action, and then for the actions that also start a reduction."""
        self._dp_link_s = [IDLE_LINKS] * job.plan.pp
        self._reductions: list[list[int]] = [[] for _ in program.ranks]
        self.gathered_for: list[tuple[int, int]] = []
        """The rank and the action of each wait for weights."""
        self.workers = [self._worker(rank) for rank in range(job.plan.pp)]
        self.events = Simulation().run(self.workers)
        self.own_reduced_s = [
            max(ends_s[-1], *(self.events.arrivals_s[message] for message in messages))
            for ends_s, messages in zip(self.events.ends_s, self._reductions, strict=True)
        ]
        self.reduced_s = self._sum_embeddings()
        """For each rank: when its gradients are reduced."""

    def _activity(self, kind: Kind, chunk: ChunkTime) -> Activity:
        plan, sends = self.job.plan, []
        blocks = plan.pipeline_schedule.blocks_on_sends(plan.a2a_overlap)
        for gradient, to_rank in kind.sends:
            if (key := (kind.rank, gradient, to_rank)) not in self._sends:
                price = send_price(self.job, self.pipeline, kind.rank, to_rank)
                self._sends[key] = price, flow_of(SEND_STREAMS[gradient] if price.seconds else "same rank", price)
            sends.append(Send(self._sends[key][1], 0.0 if blocks else chunk.leads_s[gradient], blocks))
        if (alike := (chunk, *sends)) not in self._known:
            self._known[alike] = Activity(chunk.seconds, chunk.use, tuple(sends))
        return self._known[alike]

    def _worker(self, rank: int) -> Worker:
        """With `dp_overlap`, weights arrive during a stage's first forward, and gradients leave in its last backward.

        They move a block at a time, so one block's share of that traffic cannot hide.
        """
        job, program, weights = self.job, self.program.ranks[rank], self.weights[rank]
        steps, opening = list(program.steps), []
        first_sample = rank * SAMPLE_STRIDE if job.layers_share_samples else 0

        def hidden_s(stage: int, price: Price, seconds: float) -> float:
            return (1 - 1 / max(len(job.stage_blocks[stage]), 1)) * min(price.seconds, seconds)

        def flow(price: Price) -> Flow:
            self._dp_link_s[rank] = self._dp_link_s[rank] + price.link_s
            return flow_of(DP_STREAM, price)

        def gather(stage: int, at: int, price: Price) -> None:
            whole, late_s = flow(price), hidden_s(stage, price, self.chunks[steps[at].activity].seconds[0])
            for needed_by, seconds in ((at, price.seconds - late_s), (at + 1, late_s)):
                self.gathered_for.append((rank, needed_by))
                opening.append((message := next(self._messages), whole._replace(seconds=seconds)))
                steps[needed_by] = steps[needed_by]._replace(needs=(*steps[needed_by].needs, message))

        def reduce(at: int, price: Price, stage: int | None) -> None:
            step, activity = steps[at], self.activities[steps[at].activity]
            seconds = activity.seconds[(step.sample + first_sample) % len(activity.seconds)]
            held_s = activity.held_s
            lead_s = 0.0 if stage is None else max(hidden_s(stage, price, seconds + held_s) - held_s, 0.0)
            self._reductions[rank].append(message := next(self._messages))
            steps[at] = step._replace(activity=len(self.activities), gives=(*step.gives, message))
            self.activities.append(Activity([seconds], activity.use, (*activity.sends, Send(flow(price), lead_s))))

        if not job.plan.gathers_every_micro_batch and not job.plan.dp_overlap:
            flow(weights.gather(weights.total))  # after the optimizer, with the links to itself
        elif not job.plan.gathers_every_micro_batch:
            for stage, parameters in weights.by_stage.items():
                if (price := weights.gather(parameters)).seconds:
                    gather(stage, program.first_forward[stage], price)
        if job.plan.dp_overlap:
            for stage, at in program.last_weight.items():
                reduce(at, weights.final_reduce(weights.by_stage[stage]), stage)
        else:
            reduce(len(steps) - 1, weights.final_reduce(weights.total), None)
        return Worker(steps, self.activities, first_sample, opening)

    def _sum_embeddings(self) -> list[float]:
        """A tied head or MTP keeps a copy of the embedding. A mirrored stage is already among the replicas."""
        job, holders = self.job, [rank for rank, weights in enumerate(self.weights) if weights.trains_embedding]
        if len(holders) <= (2 if job.plan.pipeline_schedule.mirrored else 1):
            return self.own_reduced_s
        task = Collective("all_reduce", "ends", table_parameters(job.model, job.plan.tp) * job.grad_bytes)
        price = Pricer(job.gpu, job.network, {"ends": self.pipeline.links[-1]}).price(task)
        summed_s = max(self.own_reduced_s[rank] for rank in holders) + price.seconds
        for rank in holders:
            self._dp_link_s[rank] = self._dp_link_s[rank] + price.link_s
        return [summed_s if rank in holders else seconds for rank, seconds in enumerate(self.own_reduced_s)]

    @cached_property
    def link_s(self) -> list[dict[str, LinkSeconds]]:
        """For each rank and kind of traffic: for how long it keeps the links busy in the whole step."""
        totals = [defaultdict(lambda: IDLE_LINKS, dp=link_s) for link_s in self._dp_link_s]
        for kind, runs, chunk in zip(self.program.kinds, self.program.counts, self.chunks, strict=True):
            sends = [("pp", self._sends[kind.rank, *send][0].link_s) for send in kind.sends]
            for traffic, link_s in (*chunk.link_s.items(), *sends):
                totals[kind.rank][traffic] = totals[kind.rank][traffic] + runs * link_s
        return list(map(dict, totals))
