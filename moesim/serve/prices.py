"""The parts of one replica's step, each priced through all layers at one size."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from moesim.cost.collectives import Network
from moesim.cost.dispatch import SERVING_DISPATCHERS
from moesim.cost.fused_experts import fused_load
from moesim.cost.kernels import Gpu
from moesim.cost.price import IDLE_LINKS, TRANSFERS, Dispatch, LinkSeconds, Pricer
from moesim.hardware.fabric import Wiring
from moesim.hardware.routes import ring_of
from moesim.model.architecture import Model
from moesim.model.tasks import BF16_BYTES, Collective, EngineGemm, FusedExperts, Memory, Sequences, Task, TokenExchange
from moesim.routing.active import active_rows
from moesim.routing.placement import Placement
from moesim.routing.spec import Routing
from moesim.serve.experts import place_experts
from moesim.serve.graph import Graph, Precisions, head_tasks, least_bytes, step_graph
from moesim.serve.pools import ALL_TO_ALLS, Pool

EXPERT_LAUNCHES, EXCHANGE_LAUNCHES = 4, 1
QUANTISED_LAUNCHES = 3  # the cast, its scales' layout, and the GEMM
Parts = dict[str, float]
"""Seconds, by part of the breakdown."""


class Stack(NamedTuple):
    """What all pools of a service share."""

    model: Model
    precisions: Precisions
    routing: Routing
    gpu: Gpu
    network: Network
    wiring: Wiring
    prompt_len: float
    overhead_scale: float
    """Of the engine's release, against the latest's."""
    step_request_s: float
    """The host's time for each request of a rank's batch."""


class ReplicaPrices:
    def __init__(self, stack: Stack, pool: Pool, placement: Placement | str, replicas: range) -> None:
        """Priced on the worst links and GPUs of `replicas`."""
        self.stack, self.pool, self.model = stack, pool, stack.model
        wiring, size = stack.wiring, pool.stage_gpus
        first = pool.first_gpu + replicas.start * size * pool.pp
        gpus = np.arange(first, first + len(replicas) * size * pool.pp)
        groups = {"tp": ring_of(wiring, gpus.reshape(-1, pool.tp)), "ep": ring_of(wiring, gpus.reshape(-1, size))}
        if pool.pp > 1:
            groups["pp"] = ring_of(wiring, np.array([[first, first + size * (pool.pp - 1)]]))
        self.pricer = Pricer(stack.gpu, stack.network, groups)
        self.slowdown = 1 / (float(wiring.speed("gpu", gpus).min()) * stack.gpu.constants.engine_kernel_speed)
        self.moe_layers = len(self.model.moe_layer_ids)
        if self.moe_layers:
            names = {self.dispatcher(True), self.dispatcher(False)}.intersection(ALL_TO_ALLS)
            ranks = range(first, first + size, pool.etp)
            self.placed = place_experts(
                self.model, stack.routing, placement, pool.redundant_experts, wiring, ranks, tuple(sorted(names))
            )

    def dispatcher(self, decodes: bool) -> str:
        """DeepEP's low-latency buffers hold a decode batch only."""
        return "deepep" if self.pool.dispatcher == "deepep-low-latency" and not decodes else self.pool.dispatcher

    def _graph(self, sequences: Sequences, decodes: bool) -> Graph:
        return step_graph(self.model, self.pool.tp, self.stack.precisions, sequences, decodes)

    def _parts(self, tasks: Iterable[tuple[Task, int]]) -> Parts:
        parts: Parts = defaultdict(float)
        for task, number in tasks:
            price = self.pricer.price(task)
            parts[price.part] += number * price.seconds * (1 if price.part in TRANSFERS else self.slowdown)
        return parts

    def dense(self, tokens: int, decodes: bool) -> Parts:
        """All that one attention-DP rank does for its own tokens, but attention itself."""
        graph = self._graph(Sequences(tokens, 1, 1) if decodes else Sequences(1, tokens, tokens), decodes)
        parts = self._parts((*graph.dense, *graph.shared_experts))
        size = tokens * self.model.hidden * BF16_BYTES
        if self.pool.tp > 1 and self.pool.dispatcher != "allgather":  # the experts' outputs reach every TP rank
            parts["tp"] += (
                self.moe_layers * self.pricer.price(Collective("all_reduce", "tp", size, custom=True)).seconds
            )
        if self.pool.pp > 1:
            send = Collective("sendrecv", "pp", size * self.model.residual_streams / self.pool.tp)
            parts["pp"] += (self.pool.pp - 1) * self.pricer.price(send).seconds
        for part, seconds in self._hidden_s.items():
            parts[part] -= min(seconds, parts[part])
        return parts

    @cached_property
    def _hidden_s(self) -> Parts:
        """Of the time to start and drain kernels, what an engine saves by fusing them, less what it adds.

        The shared experts run on a stream of their own, so only their traffic and arithmetic count.
        """
        graph, c = self._graph(Sequences(1, 1, 1), True), self.stack.gpu.constants
        kept = c.small_kernel_share * c.small_kernel_slowdown * self.stack.overhead_scale
        hidden_s: Parts = defaultdict(float)
        for tasks, share in ((graph.dense, 1 - kept), (graph.shared_experts, 1)):
            for task, number in tasks:
                if isinstance(task, EngineGemm | Memory):
                    price = self.pricer.price(task)
                    fixed_s = price.seconds - least_bytes(task) / (self.stack.gpu.hbm_bytes_per_s * c.stream_efficiency)
                    hidden_s[price.part] += number * share * max(fixed_s, 0) * self.slowdown
        return hidden_s

    @cached_property
    def launches(self) -> int:
        """Library calls of the host in a step without a CUDA graph. Small kernels cost it little beside them."""
        graph = self._graph(Sequences(1, 1, 1), False)
        launches = self.moe_layers * (EXPERT_LAUNCHES + (EXCHANGE_LAUNCHES if self.pool.stage_gpus > 1 else 0))
        for task, number in (*graph.dense, *graph.shared_experts, *graph.attention):
            if isinstance(task, EngineGemm) and task.dtype != "bf16":
                launches += number * QUANTISED_LAUNCHES
            elif not isinstance(task, Memory):
                launches += number
        return launches

    def attention(self, sequences: Sequences, decodes: bool) -> Parts:
        return self._parts(self._graph(sequences, decodes).attention)

    def head(self, sequences: int) -> Parts:
        return self._parts(head_tasks(self.model, self.pool.tp, sequences))

    def experts(self, group_tokens: int, decodes: bool) -> Parts:
        """The mean rank's time, and its wait for the slowest in each layer."""
        if not self.moe_layers:
            return {}
        model, pool, placed = self.model, self.pool, self.placed
        sequences = group_tokens if decodes else max(group_tokens / self.stack.prompt_len, 1)
        load = fused_load(active_rows(placed.slot_rates, group_tokens, placed.sequence_variance / sequences))
        arrivals: float = group_tokens
        if dispatched := pool.dispatcher in ALL_TO_ALLS:
            arrivals *= 1 - (1 - 1 / pool.ep) ** model.top_k
        width, dtype = model.expert_width // pool.etp, self.stack.precisions.experts
        kernel = FusedExperts(model.token_width, width, model.gated, dtype, arrivals, model.top_k, dispatched)
        seconds = self.stack.gpu.price(kernel, load).seconds * self.slowdown
        mean_s = float(seconds.mean(1).sum())
        return {"expert_gemm": mean_s, "waiting": max(float(seconds.max(1).sum()) - mean_s, 0)}

    def exchange(self, rank_tokens: int, decodes: bool) -> tuple[float, LinkSeconds]:
        """Tokens go to their experts and come back. With the time for which that keeps each kind of link busy."""
        pool, name, width = self.pool, self.dispatcher(decodes), self.model.token_width
        if name == "allgather":
            size = rank_tokens * pool.dp * width * BF16_BYTES
            prices = [self.pricer.price(Collective(op, "ep", size)) for op in ("all_gather", "reduce_scatter")]
        elif name in ALL_TO_ALLS:
            dispatcher, tokens = SERVING_DISPATCHERS[name], max(rank_tokens / pool.tp, 1)
            loads = [
                load._replace(link_copies=load.link_copies * tokens, rank_copies=load.rank_copies * tokens)
                for load in self.placed.loads[name]
            ]
            dispatch = Dispatch(dispatcher, dispatcher.usual_sms(self.stack.gpu), loads)
            pricer, dtype = replace(self.pricer, dispatch=dispatch, _known={}), self.stack.precisions.experts
            narrows = dispatcher.can_send_fp8
            out = TokenExchange(width, fp8=narrows and "fp8" in dtype, fp4=narrows and dtype == "nvfp4")
            prices = [pricer.price(out), pricer.price(TokenExchange(width, returns=True))]
        else:
            return 0.0, IDLE_LINKS
        out_price, back_price = prices
        seconds, link_s = out_price.seconds + back_price.seconds, out_price.link_s + back_price.link_s
        return self.moe_layers * seconds, self.moe_layers * link_s

    def overlap_loss(self, decodes: bool) -> float:
        """How much longer compute takes while the all-to-all holds some of its SMs."""
        gpu = self.stack.gpu
        return gpu.sm_loss(SERVING_DISPATCHERS[self.dispatcher(decodes)].usual_sms(gpu))
