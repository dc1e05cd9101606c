"""vLLM's commands. Its limits are per DP rank, and its experts are either all spread or all split."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from moesim.interop.engines.batches import decode_tokens, launched_batch, uses_low_latency
from moesim.interop.engines.commands import MODEL, QUANTIZATIONS, Command, Options
from moesim.interop.engines.load import Load
from moesim.interop.engines.nodes import Server, prefix_of
from moesim.serve.experts import BALANCER, SERVED_PLACEMENTS
from moesim.serve.pools import ALL_TO_ALLS, Pool
from moesim.serve.service import Service

RELEASE = "vLLM 0.36.0"
ROUTER = "vllm-router"
FIRST_NIXL_PORT, NIXL_PORTS = 22_000, 4096
WIDEST_SPREAD = 0.999  # its benchmark takes none of 1
_BACKENDS = {"alltoall": "alltoall_batched", "nvlink": "flashinfer_nvlink_one_sided"}
_BACKENDS |= dict.fromkeys(("deepep", "deepep-low-latency"), "deepep_high_throughput")


def unsupported(service: Service, pool: Pool) -> Iterator[str]:
    name = prefix_of(service, pool)
    if pool.ep > 1 and pool.etp > 1:
        yield f"{name}ep = {pool.ep} must be 1 or all of tp x dp = {pool.stage_gpus}"
    if pool.dispatcher in ALL_TO_ALLS and pool.dp == 1:
        yield f"serve.dispatcher: {pool.dispatcher} needs {name}dp above 1"
    if uses_low_latency(pool) and pool.role == "both":
        yield "serve.dispatcher: deepep-low-latency would carry prefill too; use deepep, or set serve.prefill_gpus"
    if pool.two_batch_overlap and (pool.pp > 1 or not pool.dispatcher.startswith("deepep")):
        yield "serve.two_batch_overlap needs a mode of DeepEP as serve.dispatcher, and serve.pp = 1"
    field = "prefill_placement" if pool is service.prefill_pool and service.setup.prefill_placement else "placement"
    if pool.ep > 1 and service.placement_of(pool) not in SERVED_PLACEMENTS:
        yield f"{field}: it loads no placement file for this model; use {BALANCER}, or SGLang"
    if _is_round_robin(service, pool) and not _takes_round_robin(service, pool):
        yield (
            f"{field}: round-robin needs a model with expert groups, no redundant experts, and allreduce or a decode "
            "pool's deepep-low-latency"
        )


def _is_round_robin(service: Service, pool: Pool) -> bool:
    return pool.ep > 1 and service.placement_of(pool) == "round-robin"


def _takes_round_robin(service: Service, pool: Pool) -> bool:
    """Elsewhere it falls back to contiguous."""
    return service.model.groups > 1 and not pool.redundant_experts and (pool.dp == 1 or uses_low_latency(pool))


def notes(service: Service, pool: Pool) -> Iterator[str]:
    if pool.dispatcher == "nvlink":
        yield "install FlashInfer: without it, vLLM replaces nvlink with allgather"
    if pool.pp > 1 and pool.dp > 1:
        yield "vLLM keeps each DP rank's stages together, where moesim prices each stage's GPUs together"


def pool_command(service: Service, pool: Pool) -> Command:
    """What all of the pool's servers share."""
    serve = service.serve
    backend = "deepep_low_latency" if uses_low_latency(pool) else _BACKENDS.get(pool.dispatcher)
    # The low-latency buffers are sized by a step's tokens, and such a pool never prefills.
    step_tokens = decode_tokens(service, pool) if uses_low_latency(pool) else pool.max_step_tokens
    options = [
        ("dtype", "bfloat16"),
        ("quantization", QUANTIZATIONS.get(str(serve.weights))),
        ("kv-cache-dtype", "fp8" if serve.kv_cache == "fp8" else "bfloat16"),
        ("tensor-parallel-size", pool.tp),
        ("data-parallel-size", pool.dp),
        ("pipeline-parallel-size", pool.pp),
        ("enable-expert-parallel", pool.ep > 1),
        ("all2all-backend", pool.ep > 1 and (backend or "allgather_reducescatter")),
        ("enable-dbo", pool.two_batch_overlap),
        ("max-num-seqs", launched_batch(service, pool)),
        ("max-num-batched-tokens", step_tokens),
        ("max-model-len", "auto"),  # otherwise it refuses to start unless the model's longest context fits
        ("gpu-memory-utilization", serve.memory_share),
        *_placement_options(service, pool),
    ]
    if service.drafts:  # a prefill pool too, which fills the cache of the MTP layer
        options.append(("speculative-config", _json(method="mtp", num_speculative_tokens=service.drafts)))
    if pool.role != "both":
        role = "kv_producer" if pool.role == "prefill" else "kv_consumer"
        options.append(("kv-transfer-config", _json(kv_connector="NixlConnector", kv_role=role)))
    return Command(f'vllm serve "{MODEL.text}"', options)


def _json(**fields: Any) -> str:
    return json.dumps(fields)


def _placement_options(service: Service, pool: Pool) -> Options:
    rebalances = pool.ep > 1 and service.placement_of(pool) == BALANCER
    if rebalances or pool.redundant_experts:  # only its balancer keeps copies
        config = _json(num_redundant_experts=pool.redundant_experts, rebalance=rebalances)
        return [("enable-eplb", True), ("eplb-config", config)]
    return [("expert-placement-strategy", _is_round_robin(service, pool) and "round_robin")]


def server_command(server: Server) -> Command:
    """What is the server's own."""
    options: list[tuple[str, object]] = [("host", server.host), ("port", server.port)]
    if server.node_rank:
        options = [("headless", True)]
    if server.nodes > 1:
        options += [("nnodes", server.nodes), ("node-rank", server.node_rank)]
        options += [("master-addr", server.leader_host), ("master-port", server.rendezvous_port)]
    if server.pool.dp > 1:
        options.append(("data-parallel-rpc-port", server.port + 1))
    if server.pool.role == "both":
        return Command("", options)
    port = FIRST_NIXL_PORT + server.replica_gpu % NIXL_PORTS  # each DP rank adds its number
    return Command("", options, {"VLLM_NIXL_SIDE_CHANNEL_HOST": server.host, "VLLM_NIXL_SIDE_CHANNEL_PORT": port})


def pools_router_options(leaders: Sequence[Server]) -> Options:
    return [("vllm-pd-disaggregation", True), ("kv-connector", "nixl"), *((at.pool.role, at.url) for at in leaders)]


def benchmark(load: Load) -> Command:
    options = [
        ("backend", "vllm"),
        ("dataset-name", "random"),
        ("random-prefix-len", load.prefix_len or None),
        ("random-input-len", load.input_len - load.prefix_len),
        ("random-output-len", load.output_len),
        ("random-range-ratio", min(load.spread, WIDEST_SPREAD)),
        ("ignore-eos", True),
    ]
    return Command("vllm bench serve", [*options, *load.options])
