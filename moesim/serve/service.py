"""A serving job with every choice resolved, and what follows from it before any request is simulated."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import floor, tanh
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moesim.base.errors import InputError
from moesim.base.units import GIB
from moesim.cost.collectives import Network
from moesim.cost.kernels import Gpu
from moesim.cost.limits import US
from moesim.hardware.constants import resolve_constants
from moesim.hardware.fabric import wire
from moesim.hardware.topology import Topology
from moesim.model.architecture import Model
from moesim.routing.placement import Placement, count_slots
from moesim.routing.spec import Routing
from moesim.serve.experts import BALANCER, SERVED_PLACEMENTS
from moesim.serve.fields import Deployment, Weights, Workload
from moesim.serve.graph import precisions_of
from moesim.serve.memory import KvSize, activation_bytes, kv_size, weight_bytes
from moesim.serve.pools import Crowding, Degrees, Pool, pools_of
from moesim.serve.prices import ReplicaPrices, Stack
from moesim.serve.rank import Rules
from moesim.serve.requests import Requests
from moesim.serve.step import StepCosts
from moesim.serve.workload import requests_of
from moesim.software.engines import ENGINES
from moesim.software.frameworks import is_before

# A draft's chance of being accepted; together they give the 1.84, 2.3 and 2.6 tokens a step that DeepSeek's MTP shows.
FIRST_DRAFT_ACCEPTED, LATER_DRAFT_ACCEPTED = 0.84, 0.57
ROOMY_WEIGHT_SHARE = 0.8  # of the usable memory; open degrees leave the rest to the KV cache
WANTED_KV_SHARE = 0.2
LATEST_MEASURED = 2026 + 4 / 12
RELEASE_YEARS = 0.25  # releases that are much older than this count alike
BLOCKWISE_FP8_SINCE = "2025-01"


@dataclass(frozen=True)
class ServingSetup:
    """What a user decides about a service. Its deployment may leave fields open."""

    model: Model
    topology: Topology
    gpus: int
    serve: Deployment
    workload: Workload
    routing: Routing
    placement: Placement | str
    """A name, the absolute path of a file, or a placement made in memory."""
    prefill_placement: Placement | str | None


class PoolMemory(NamedTuple):
    """Of one GPU."""

    weights_bytes: float
    activations_bytes: float
    kv_cache_bytes: float
    """What is left for it; below zero if the rest is too large."""
    kv: KvSize
    longest_request_bytes: float

    @property
    def fits(self) -> bool:
        return self.kv_cache_bytes >= self.longest_request_bytes


class Service:
    def __init__(self, setup: ServingSetup) -> None:
        self.setup, self.model, self.topology, self.gpus = setup, setup.model, setup.topology, setup.gpus
        given, model, topology = _with_placed_slots(setup), setup.model, setup.topology
        self.engine, self.requests = ENGINES[given.engine], requests_of(setup.workload)
        check_answers(given, self.requests)
        self.constants = resolve_constants((*topology.scopes, given.engine), topology.constants)
        weights = given.weights or _usual_weights(model, topology)
        blockwise = given.release == "latest" or not is_before(given.release, BLOCKWISE_FP8_SINCE)
        # NVIDIA's checkpoints ask for an FP8 cache, and engines follow them.
        follows_nvidia = weights == "nvfp4" or (weights, given.engine) == ("fp8", "trtllm")
        kv_cache = given.kv_cache or ("fp8" if follows_nvidia else "bf16")
        self.precisions = precisions_of(model, weights, kv_cache, blockwise)
        self.drafts, share = given.draft_tokens or 0, given.memory_share or self.engine.memory_share
        self.usable_bytes = share * topology.memory_gib * GIB
        pool, other = pools_of(given, model, topology, self.gpus, self._crowding)
        if other:  # the decode pool's file says nothing of this one's slots
            redundant = _redundant_in(setup.prefill_placement, model)
            if redundant is None and given is not setup.serve and not setup.serve.redundant_experts:
                redundant = -model.experts % other.ep
            other = other if redundant is None else replace(other, redundant_experts=redundant)
        self.decode_pool, self.prefill_pool = pool, other
        self.pools = (other, pool) if other else (pool,)
        """In the order that a request passes them."""
        if not given.memory_share:
            share = max(share, *map(self._share_with_room, self.pools))
            self.usable_bytes = share * topology.memory_gib * GIB
        resolved = {
            **pool.degrees._asdict(),
            **{name: getattr(pool, name) for name in _POOL_FIELDS},
            **{f"prefill_{name}": getattr(other, name) for name in _PREFILL_FIELDS if other},
            "weights": weights,
            "kv_cache": kv_cache,
            "draft_tokens": self.drafts,
            "accepted_tokens": given.accepted_tokens or usual_accepted_tokens(self.drafts),
            "memory_share": share,
        }
        self.serve = given.model_copy(update=resolved)
        self.wiring = wire(topology, self.gpus, pool.stage_gpus)
        self._costs: dict[tuple[Pool, int], StepCosts] = {}

    def _crowding(self, degrees: Degrees) -> Crowding:
        weights = weight_bytes(self.model, degrees, self.precisions, 0, self.drafts > 0)
        _, longest = self._kv(degrees, self.requests.input_lens + self.requests.output_lens)
        share = (weights + longest) / self.usable_bytes
        return Crowding(weights <= ROOMY_WEIGHT_SHARE * self.usable_bytes and share <= 1, share)

    def _kv(self, degrees: Degrees, lengths: NDArray[np.int64]) -> tuple[KvSize, float]:
        """With the bytes of the longest request."""
        engine, dtype = self.engine, self.precisions.kv_cache
        kv = kv_size(self.model, degrees, dtype, float(lengths.mean()), self.drafts > 0, engine.window_share)
        return kv, kv.bytes_of(int(lengths.max()) + engine.page_tokens)

    def _share_with_room(self, pool: Pool) -> float:
        """Where the weights nearly fill a GPU, its user raises the engine's share. Redundant experts get no more."""
        memory = self.memory(replace(pool, redundant_experts=-self.model.experts % pool.ep))
        gib = self.topology.memory_gib
        wanted = (memory.weights_bytes + memory.activations_bytes) / GIB / gib + WANTED_KV_SHARE
        return floor(100 * min(wanted, 1 - self.constants.runtime_reserve_gib / gib)) / 100

    @cached_property
    def stack(self) -> Stack:
        gpu, network = Gpu(self.topology, self.constants), Network(self.topology, self.constants)
        prompt_len = float(self.requests.input_lens.mean())
        overheads = self.overhead_scale, self._step_request_s
        return Stack(self.model, self.precisions, self.setup.routing, gpu, network, self.wiring, prompt_len, *overheads)

    def memory(self, pool: Pool) -> PoolMemory:
        model, degrees, lengths = self.model, pool.degrees, self.requests.input_lens
        if pool.role != "prefill":
            lengths = lengths + self.requests.output_lens
        weights = weight_bytes(model, degrees, self.precisions, pool.redundant_experts, self.drafts > 0)
        step_tokens = pool.max_step_tokens
        if pool.role == "decode":
            step_tokens = min(step_tokens, pool.max_batch * (1 + self.drafts))
        activations = activation_bytes(model, degrees, step_tokens, 1 if pool.role == "prefill" else pool.max_batch)
        kv, longest = self._kv(degrees, lengths)
        return PoolMemory(weights, activations, self.usable_bytes - weights - activations, kv, longest)

    @property
    def fits(self) -> bool:
        return all(self.memory(pool).fits for pool in self.pools)

    def rules(self, pool: Pool) -> Rules:
        """A pool that does not fit is simulated with the cache that a roomy one has."""
        memory = self.memory(pool)
        cache_bytes = memory.kv_cache_bytes
        if not memory.fits:
            cache_bytes = max((1 - ROOMY_WEIGHT_SHARE) * self.usable_bytes, memory.longest_request_bytes)
        token_bytes = max(memory.kv.token_bytes, 1)  # a model of states and windows alone has none
        headroom_tokens = self.engine.decode_pool_headroom_tokens if pool.role == "decode" else 0
        return Rules(
            max_batch=pool.max_batch,
            capacity_tokens=cache_bytes / token_bytes,
            request_tokens=memory.kv.fixed_bytes / token_bytes + self.engine.page_tokens / 2,
            reserved_output_share=0 if headroom_tokens else self.engine.reserved_output_share,
            gain=self.serve.accepted_tokens or 1,
            decodes=pool.role != "prefill",
            headroom_tokens=headroom_tokens,
            swaps=pool.role == "decode" and self.engine.decode_pool_swaps,
        )

    def placement_of(self, pool: Pool) -> Placement | str:
        """A file is made for one size of group, so a prefill pool takes only a name from the other."""
        setup = self.setup
        if pool is not self.prefill_pool:
            return setup.placement
        return setup.prefill_placement or (setup.placement if setup.placement in SERVED_PLACEMENTS else "contiguous")

    def costs(self, pool: Pool, replica: int = 0) -> StepCosts:
        """Replicas share them, unless some part of the cluster is slow."""
        replicas = range(replica, replica + 1) if self.topology.slow else range(pool.replicas)
        if (key := (pool, replicas.start)) not in self._costs:
            prices = ReplicaPrices(self.stack, pool, self.placement_of(pool), replicas)
            drafts = self.drafts if pool.role != "prefill" else 0
            self._costs[key] = StepCosts(prices, self.engine, drafts)
        return self._costs[key]

    @property
    def overhead_scale(self) -> float:
        """An engine's overheads shrink from release to release."""
        year, _, month = self.serve.release.partition("-")
        age_years = 0 if year == "latest" else max(LATEST_MEASURED - int(year) - (int(month or 7) - 1) / 12, 0)
        return 1 + self.constants.old_release_overhead * tanh(age_years / RELEASE_YEARS)

    def cold_start_s(self, first_pool: StepCosts | None = None) -> float:
        """For which a closed loop's first requests wait. A pool that is timed alone is warm."""
        if self.serve.phase != "both" or self.setup.workload.warmed_up:
            return 0.0
        c, calls = self.constants, (first_pool or self.costs(self.pools[0])).prices.launches
        return (calls * c.first_call_us + (c.first_connection_us if self.prefill_pool else 0)) * US

    @property
    def _step_request_s(self) -> float:
        release, since = self.serve.release, self.engine.compiled_before
        if since and release != "latest" and is_before(release, since):
            return self.constants.compiled_step_request_us * US
        return self.constants.step_request_us * US * self.overhead_scale


_POOL_FIELDS = ("replicas", "redundant_experts", "dispatcher", "two_batch_overlap", "max_batch", "max_step_tokens")
_PREFILL_FIELDS = ("gpus", "replicas", "tp", "dp", "ep", "max_step_tokens")


def check_answers(serve: Deployment, requests: Requests) -> None:
    if serve.phase == "decode" and requests.output_lens.max() == 1:
        raise InputError("serve.phase: decode has nothing to do, as every answer is one token long. Leave it out.")


def _usual_weights(model: Model, topology: Topology) -> Weights:
    if model.expert_bias:  # gpt-oss is published in no other format
        return "mxfp4"
    return "fp8" if topology.fp8_tflops else "bf16"


def usual_accepted_tokens(drafts: int) -> float:
    return round(1 + sum(FIRST_DRAFT_ACCEPTED * LATER_DRAFT_ACCEPTED**later for later in range(drafts)), 2)


def _redundant_in(placement: Placement | str | None, model: Model) -> int | None:
    """None for a name, which takes any number."""
    if placement is None or placement in SERVED_PLACEMENTS:
        return None
    return count_slots(placement, model) - model.experts


def _with_placed_slots(setup: ServingSetup) -> Deployment:
    """A placement file decides how many experts are redundant."""
    serve, model = setup.serve, setup.model
    if setup.routing.capacity_factor is not None:
        raise InputError("routing: inference engines drop no tokens. Leave capacity_factor out.")
    if setup.prefill_placement and not serve.prefill_gpus:
        raise InputError("prefill_placement needs a prefill pool. Set serve.prefill_gpus, or leave it out.")
    if not model.experts and (setup.placement == BALANCER or serve.redundant_experts):
        raise InputError(f"{model.name} has no experts to place. Leave placement and redundant_experts out.")
    if (redundant := _redundant_in(setup.placement, model)) is None:
        return serve
    if serve.redundant_experts not in (None, redundant):
        raise InputError(
            f"serve.redundant_experts = {serve.redundant_experts}, but the placement has {redundant}. Leave it out."
        )
    return serve.model_copy(update={"redundant_experts": redundant})
