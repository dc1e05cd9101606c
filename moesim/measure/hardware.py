"""Records what a measurement ran on, and drafts the topology file that calibration starts from."""

import os
import platform
from typing import Any

import torch

from moesim.base.documents import to_yaml
from moesim.base.errors import InputError
from moesim.base.units import GIB
from moesim.hardware.topology import Topology, load_topology, topology_presets
from moesim.interop.discover import preset_of_gpu
from moesim.measure.bench import Bench
from moesim.measure.ranks import Ranks
from moesim.measure.suites import kernels, network

# Efficiencies are shares of a peak and cannot pass 1, so a CPU's "data sheet" stands above what was measured.
HEADROOM = 1.5


def describe(ranks: Ranks, fuse: bool) -> dict[str, Any]:
    """The hardware and software, which must be alike on all ranks."""
    found: dict[str, Any] = {"ranks": ranks.size, "ranks_per_node": ranks.per_node, "backend": ranks.backend}
    if ranks.device.type == "cuda":
        gpu = torch.cuda.get_device_properties(ranks.device)
        found |= {"device": gpu.name, "sms": gpu.multi_processor_count, "memory_gib": round(gpu.total_memory / GIB, 1)}
        found |= {"cuda": torch.version.cuda or torch.version.hip, "cudnn": torch.backends.cudnn.version()}
        found["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    else:
        memory_gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / GIB / ranks.per_node
        found |= {"device": f"CPU ({platform.machine()})", "sms": torch.get_num_threads()}
        found["memory_gib"] = round(memory_gib, 1)
    found |= {"torch": str(torch.__version__), "python": platform.python_version(), "system": platform.platform()}
    everyone = ranks.gather(found | {"fused": fuse})
    for rank, theirs in enumerate(everyone):
        if differing := differences(everyone[0], theirs):
            raise InputError(f"ranks 0 and {rank} differ: {differing}. Measure on nodes that are alike.")
    return everyone[0]


def differences(one: dict[str, Any], other: dict[str, Any]) -> str:
    """Those that would make timings incomparable."""
    names = ("device", "ranks", "ranks_per_node", "sms", "torch", "fused")
    return ", ".join(f"{name} is {one.get(name)} and {other[name]}" for name in names if one.get(name) != other[name])


def _preset(found: dict[str, Any]) -> Topology:
    if preset := preset_of_gpu(found["device"], found["sms"], found["memory_gib"]):
        return load_topology(preset)
    raise InputError(
        f"{found['device']} with {found['sms']} SMs and {found['memory_gib']:g} GiB is none of the presets "
        f"({', '.join(topology_presets())}). Put its data-sheet rates in a topology file, and give that as --topology."
    )


def draft_topology(bench: Bench, found: dict[str, Any], given: Topology | None) -> str:
    if given or bench.on_gpu:
        return "# Drafted by moesim measure. Check the NICs and switches, which it cannot see.\n" + to_yaml(
            _resized(given or _preset(found), found, bench.on_gpu)
        )
    return (
        "# Drafted by moesim measure for CPU processes and gloo: it says nothing about any GPU.\n"
        f"# A 'GPU' here is one process, and rates are {HEADROOM} times the best that was measured.\n"
    ) + to_yaml(_of_cpu(bench, found))


def _resized(base: Topology, found: dict[str, Any], on_gpu: bool) -> dict[str, Any]:
    """With the GPUs that a node really ran, each keeping its share of the NICs."""
    if on_gpu == (base.generation == "cpu"):
        raise InputError(
            f"{base.name} is of generation {base.generation}, but this is a {found['device']}. Leave it out."
        )
    per_node = found["ranks_per_node"]
    nics = max(base.nics_per_node * per_node // base.gpus_per_node, 1)
    real = {"gpus_per_node": per_node, "nics_per_node": nics, "memory_gib": found["memory_gib"]}
    if not (base.preset and base == load_topology(base.preset)):
        return base.replace(**real).model_dump(mode="json")
    unseen = {name: getattr(base, name) for name in ("nic_gbps", "fabric", "nodes_per_leaf", "oversubscription")}
    return {"version": 1, "base": base.preset, **real, **unseen}


def _of_cpu(bench: Bench, found: dict[str, Any]) -> dict[str, Any]:
    size, elements, ranks = 512, 2**18, bench.ranks
    flops = 2 * size**3 / kernels.time_gemm(bench, "bf16", "nt", size, size, size).seconds
    source, target = bench.random(elements), bench.random(elements)
    memory = 2 * source.nbytes / bench.time(lambda: target.copy_(source)).seconds
    within = network.link_bytes_per_s(bench, ranks.per_node, 1) if ranks.per_node > 1 else memory
    across = network.link_bytes_per_s(bench, ranks.size, ranks.per_node) if ranks.size > ranks.per_node else within
    rates = {"bf16_tflops": flops / 1e12, "hbm_tb_per_s": memory / 1e12, "nvlink_gb_per_s": within / 1e9}
    rates["nic_gbps"] = across * 8 / 1e9
    return {
        "version": 1,
        "name": "cpu",
        "generation": "cpu",
        "sms": found["sms"],
        "memory_gib": found["memory_gib"],
        **{name: float(f"{HEADROOM * rate:.3g}") for name, rate in rates.items()},
        "gpus_per_node": ranks.per_node,
        "nics_per_node": 1,
        "fabric": "fat-tree",
        "usd_per_gpu_hour": 0,
    }
