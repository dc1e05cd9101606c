"""Checks that an engine can run a service as it is priced, and writes its launch."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from moesim.base.errors import InputError, suggest_name
from moesim.base.units import GIB
from moesim.interop.engines import sglang, vllm
from moesim.interop.engines.batches import LOW_LATENCY_TOKENS, decode_tokens, launched_batch, uses_low_latency
from moesim.interop.engines.load import load_of
from moesim.interop.engines.nodes import Server, servers_of
from moesim.interop.engines.script import launch_script
from moesim.scenario.serving import ServingScenario
from moesim.serve.graph import caches_of
from moesim.serve.pools import Pool
from moesim.serve.service import Service
from moesim.software.engines import ENGINES

EXPORT_ENGINES = {"sglang": sglang, "vllm": vllm}
_DEGREES = {"tp", "dp", "ep", "etp", "pp", "replicas", "prefill_tp", "prefill_dp", "prefill_ep", "prefill_replicas"}


class ServiceLaunch(NamedTuple):
    engine: str
    script: str
    notes: list[str]


def export_service(scenario: ServingScenario, to: str | None = None, allow_oom: bool = False) -> ServiceLaunch:
    own = scenario.serve.engine
    name = (to or own).strip().lower()
    if name not in EXPORT_ENGINES:
        advice = "Move the deployment with --to sglang or --to vllm."
        raise InputError(
            f"there is no export of a serving scenario for {name!r}. "
            + (advice if name in ENGINES else suggest_name(name, EXPORT_ENGINES))
        )
    if scenario.serve.phase != "both":
        raise InputError(
            f"serve.phase: {scenario.serve.phase} times one pool alone, which serves no request. Leave it out, and set "
            "serve.prefill_gpus for two pools."
        )
    engine, service = EXPORT_ENGINES[name], Service(scenario)
    if name != own:  # the same GPUs do the same work; what else is open takes this engine's defaults
        degrees = service.serve.model_dump(include=_DEGREES)
        service = Service(scenario.with_serve(scenario.serve.replace(engine=name, release="latest", **degrees)))
    if reasons := unsupported(service):
        raise InputError(
            f"{name} cannot run this deployment:\n"
            + "".join(f"  - {reason}\n" for reason in dict.fromkeys(reasons))
            + "Change those fields with --set."
        )
    servers, load = list(servers_of(service)), load_of(service)
    if not allow_oom:
        _check_memory(service)
    notes = [*_notes(service, servers, own), *(note for pool in service.pools for note in engine.notes(service, pool))]
    script = launch_script(scenario.name, service, engine, servers, load)
    return ServiceLaunch(name, script, list(dict.fromkeys([*notes, *load.notes])))


def unsupported(service: Service) -> list[str]:
    """Why its engine, which must have an export, cannot run it as it is priced."""
    rules = (_unsupported_by_all, EXPORT_ENGINES[service.serve.engine].unsupported)
    return [reason for pool in service.pools for rule in rules for reason in rule(service, pool)]


def _unsupported_by_all(service: Service, pool: Pool) -> Iterator[str]:
    """In either engine."""
    model = service.model
    if service.drafts and not model.mtp_layers:
        yield f"serve.draft_tokens need an MTP layer; if the checkpoint of {model.name} has one, set model.mtp_layers"
    splits = pool.tp if service.serve.engine == "sglang" else 1  # vLLM sizes the buffers before TP splits a batch
    if uses_low_latency(pool) and decode_tokens(service, pool) > LOW_LATENCY_TOKENS * splits:
        most = LOW_LATENCY_TOKENS * splits // (1 + service.drafts)
        yield f"serve.max_batch = {pool.max_batch} is over the {most} that deepep-low-latency can send"
    if pool.role == "decode" and pool.pp > 1:
        yield "serve.pp above 1 cannot receive the KV cache of a prefill pool"
    if pool.two_batch_overlap and any(cache.state_bytes for cache in caches_of(model)):
        yield "serve.two_batch_overlap cannot split the batches of a model with recurrent layers"
    if pool.dispatcher == "nvlink" and service.serve.weights in ("mxfp4", "int4"):
        yield f"serve.dispatcher: no launch of nvlink is known for serve.weights = {service.serve.weights}"
    if pool.dispatcher == "nvlink" and service.topology.generation.startswith("cdna"):
        yield "serve.dispatcher: nvlink needs NVIDIA's GPUs"


def _check_memory(service: Service) -> None:
    for pool in service.pools:
        if not (memory := service.memory(pool)).fits:
            needed_bytes = memory.weights_bytes + memory.activations_bytes + memory.longest_request_bytes
            raise InputError(
                f"this deployment does not fit in memory: with its longest request, a GPU needs "
                f"{needed_bytes / GIB:,.1f} of {service.usable_bytes / GIB:.1f} GiB. Find one that does with `moesim "
                "search`, or export it as it is with --allow-oom."
            )


def _notes(service: Service, servers: Sequence[Server], own_engine: str) -> Iterator[str]:
    serve, pool, topology = service.serve, service.decode_pool, service.topology
    if serve.engine != own_engine:
        yield f"it was priced for {own_engine}; simulate with --set serve.engine={serve.engine} for this launch"
    if serve.release != "latest":
        yield f"it was priced for a release of {serve.release}, whose options may be spelled otherwise"
    if (batch := launched_batch(service, pool)) < pool.max_batch:
        yield (
            f"serve.max_batch is open, so graphs and buffers are sized for the {batch} requests a rank that this "
            "workload, cache and dispatcher allow; set it for other traffic"
        )
    if service.prefill_pool:
        first = next(server for server in servers if server.pool is service.prefill_pool)
        if first.replica_gpu != service.prefill_pool.first_gpu:
            yield "the prefill pool starts on a new node, where moesim prices it on the next free GPU"
    if serve.weights == "int4":
        yield "MODEL must be an INT4 checkpoint; its config names the format"
    if service.model.experts and service.setup.routing.policy == "balanced":
        yield "the launch does not force balanced routing; a real router runs slower"
    if any(each.dispatcher.startswith("deepep") for each in service.pools) and topology.generation.startswith("cdna"):
        yield "DeepEP itself is written for NVIDIA's GPUs; install its port to ROCm"
