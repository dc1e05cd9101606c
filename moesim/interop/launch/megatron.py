"""Writes a scenario as a Megatron-LM launch script."""

import shlex
from collections.abc import Iterator
from typing import Any

from moesim.base.errors import InputError
from moesim.hardware.topology import Topology, load_topology, topology_presets
from moesim.interop.launch.flags import ASSUMED, ASSUMED_WITH_EXPERTS, ROUTING_FLAGS, Flags, as_words, write_flags
from moesim.interop.launch.importing import DOCUMENT_FIELDS, Remark
from moesim.interop.launch.model_flags import model_flags, parts_per_layer
from moesim.interop.launch.plan_flags import companion_flags, plan_flags
from moesim.interop.launch.switch_flags import switch_flags
from moesim.model.layout import is_layout_string, parse_layout
from moesim.scenario.scenario import Scenario
from moesim.train.plan.support import needs_hybrid_stack


def megatron_flags(scenario: Scenario) -> Flags:
    """Of a scenario whose plan is complete and whose layout is not `auto`, and for a hybrid is spelled out."""
    model, plan, routing = scenario.model, scenario.plan, scenario.routing
    return (
        model_flags(model, parse_layout(plan.layout) if is_layout_string(plan.layout) else ())
        | plan_flags(plan, model, scenario.gpus, routing.capacity_factor is not None)
        | switch_flags(plan, model, scenario.topology)
        | write_flags(ROUTING_FLAGS, routing.__dict__)
        | companion_flags(plan, model)
        | ASSUMED
        | (ASSUMED_WITH_EXPERTS if model.experts else {})
    )


def beyond_scripts(scenario: Scenario) -> Iterator[str]:
    """What no script of Megatron 0.21 can say, and what it asks of the plan of some models."""
    model, plan = scenario.model, scenario.plan
    if plan.lora_rank:
        yield "Megatron-LM has no flags for LoRA: launch from Megatron-Bridge or ms-swift, or set lora_rank to 0"
    if plan.packed and {"on", "attn", "full_iteration"}.intersection(plan.cuda_graphs):
        yield "megatron graphs packed attention only under its packing scheduler, so cuda_graphs must leave out attn"
    if any(part.__dict__.get("index_pool", 1) > 1 for part in model.used_parts):
        yield "megatron cannot train an indexer that pools its keys"


def megatron_environment(scenario: Scenario) -> dict[str, str]:
    plan, topology = scenario.plan, scenario.topology
    # With one queue, TP's and CP's transfers start before the kernels that hide them. EP overlap and FSDP need several.
    one_queue = not plan.a2a_overlap and plan.zero < 2 and topology.generation != "blackwell"
    environment = {"CUDA_DEVICE_MAX_CONNECTIONS": "1" if one_queue else "32"}
    if plan.expert_kernel == "fused" and scenario.model.experts:
        environment["NVTE_CUTEDSL_FUSED_GROUPED_MLP"] = "1"  # older releases of Transformer Engine ask for it
    if "activations" in plan.offload:
        environment["NVTE_CPU_OFFLOAD_V1"] = "1"  # or Transformer Engine would offload weights as well
    return environment | torch_environment(scenario)


def torch_environment(scenario: Scenario) -> dict[str, str]:
    """For PyTorch's allocator and NCCL, under any framework."""
    topology = scenario.topology
    environment = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    if scenario.plan.cuda_graphs:  # NCCL must not register a graph's buffers in expandable segments
        environment["NCCL_GRAPH_REGISTER"] = "0"
    if not topology.pxn:
        environment["NCCL_PXN_DISABLE"] = "1"
    if topology.qps_per_connection > 1:
        environment["NCCL_IB_QPS_PER_CONNECTION"] = str(topology.qps_per_connection)
    return environment


def export_lines(environment: dict[str, str]) -> list[str]:
    return [f"export {name}={shlex.quote(value)}" for name, value in environment.items()]


def torchrun(scenario: Scenario) -> str:
    per_node = min(scenario.topology.gpus_per_node, scenario.gpus)
    if scenario.gpus % per_node:
        raise InputError(f"torchrun needs equal nodes, but {scenario.gpus} GPUs do not fill nodes of {per_node}.")
    nodes = scenario.gpus // per_node
    meeting = ' \\\n  --node-rank "${NODE_RANK:?}" --master-addr "${MASTER_ADDR:?}"' if nodes > 1 else ""
    binding = " --numa-binding node" if scenario.plan.cpu_binding else ""
    return f"torchrun --nnodes {nodes} --nproc-per-node {per_node}{binding}{meeting}"


def megatron_script(scenario: Scenario, flags: Flags, environment: dict[str, str]) -> str:
    program = "pretrain_hybrid.py" if needs_hybrid_stack(scenario.model) else "pretrain_gpt.py"
    lines = [
        "#!/usr/bin/env bash",
        "# Run on every node. Pass data, tokenizer, schedule and the router's balancing",
        "# as further arguments. `moesim import` reads the next line.",
        _remark(scenario).comment(),
        "",
        *export_lines(environment),
        "",
        "MEGATRON_ARGS=(",
        *(f"  {shlex.join(as_words(name, value))}" for name, value in flags.items()),
        ")",
        "",
        f"{torchrun(scenario)} \\",
        f'  {program} "${{MEGATRON_ARGS[@]}}" "$@"',
    ]
    return "\n".join(lines) + "\n"


def _remark(scenario: Scenario) -> Remark:
    model = scenario.model
    chunked = {"window", "window_kind", "window_pattern"} if model.window_kind == "chunked" else set()
    capacity = {flag.field for flag in ROUTING_FLAGS}
    return Remark(
        topology=_without_files(scenario.topology),
        model=model.model_dump(include=chunked),
        parts_per_layer=parts_per_layer(model),
        routing={field: value for field, value in scenario.routing.given().items() if field not in capacity},
        documents={name: value for name, value in scenario.plan.given().items() if name in DOCUMENT_FIELDS},
        release=scenario.plan.release,
        train_tokens=scenario.train_tokens if "train_tokens" in scenario.document else None,
        budget=scenario.budget.given(),
    )


def _without_files(topology: Topology) -> Any:
    """The nearest preset and what differs from it, so that the script stands alone."""
    changes = {preset: topology.changes_from(load_topology(preset)) for preset in topology_presets()}
    nearest = min(changes, key=lambda preset: len(changes[preset]))
    return {"base": nearest, **changes[nearest]} if changes[nearest] else nearest
