"""Drafts a topology file from `nvidia-smi topo -m` and Slurm's topology.conf."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import isclose
from pathlib import Path
from typing import Any, NamedTuple

from moesim.base.errors import InputError
from moesim.base.files import read_text
from moesim.hardware.slurm import SLURM_ENTRY, Switches, count_hosts, parse_slurm
from moesim.hardware.topology import Topology, load_topology, topology_presets

_LINK_GB_PER_S = {"ampere": 25, "hopper": 25, "blackwell": 50}  # one NVLink, each direction
_VARIANTS_WITHOUT_PRESET = {"pcie", "nvl", "3e"}  # cards with other links, and the H20 with more memory
_COLOUR = re.compile(r"\x1b?\[[0-9;]{1,12}m")
_MATRIX_HEADER = re.compile(r"^[ \t]*GPU0[ \t]+GPU1\b.*", re.MULTILINE)
_CELL = re.compile(r"X|NV[1-9][0-9]?|PIX|PXB|PHB|NODE|SYS|SOC")


class Node(NamedTuple):
    gpus: int
    links: int
    """NVLinks of one GPU."""
    is_mesh: bool
    nics: int
    near_nics: int
    """Those that share a PCIe switch with a GPU."""


@dataclass(frozen=True)
class TopologyDraft:
    document: dict[str, Any]
    """A topology file's content."""
    notes: tuple[str, ...]

    @property
    def topology(self) -> Topology:
        return load_topology(self.document)

    def to_dict(self) -> dict[str, Any]:
        return {"topology": self.document, "notes": list(self.notes)}


def preset_of_gpu(name: str, sms: int | None = None, memory_gib: float | None = None) -> str | None:
    """The preset for a product name such as `NVIDIA H100 80GB HBM3`, if all that is known of the GPU agrees with it."""
    words = set(re.findall(r"[a-z0-9]+", name.lower()))
    family = [preset for preset in topology_presets() if preset.partition("-")[0] in words]
    if len({preset.partition("-")[0] for preset in family}) > 1 or words & _VARIANTS_WITHOUT_PRESET:
        return None
    sizes = [int(size[1]) for word in words if (size := re.fullmatch(r"([0-9]{1,4})gb?", word))]
    sizes += map(int, re.findall(r"100[-_]([48]0)\b", name))  # as Slurm's a100-40
    if memory_gib:
        sizes = [round(memory_gib)]
    for preset in map(load_topology, family):
        if 0 < preset.power_limit_w < preset.rated_power_w:  # a name does not tell a site's power cap
            continue
        if sms in (None, preset.sms) and all(isclose(size, preset.memory_gib, rel_tol=0.1) for size in sizes):
            return preset.preset
    return None


def _plain(text: str) -> str:
    return _COLOUR.sub("", text).upper()


def is_cluster_dump(text: str) -> bool:
    return bool(_MATRIX_HEADER.search(_plain(text)) or SLURM_ENTRY.search(text))


def parse_matrix(text: str) -> Node | None:
    """What `nvidia-smi topo -m` shows, or None if the text holds no such table."""
    text = _plain(text)
    if not (header := _MATRIX_HEADER.search(text)):
        return None
    devices = re.split(r"\b(?:CPU|NUMA)\b", header[0])[0].split()
    gpus = sum(device.startswith("GPU") for device in devices)
    rows: dict[str, list[str]] = {}
    for words in map(str.split, text[header.end() :].splitlines()):
        if len(words) > 1 and _CELL.fullmatch(words[1]):
            rows.setdefault(words[0], words[1 : len(devices) + 1])
    for at, device in enumerate(devices[:gpus]):
        row = rows.get(device, [])
        if len(row) < len(devices) or row[at] != "X" or not all(map(_CELL.fullmatch, row)):
            raise InputError(f"the row of {device} is missing or cut short. Give all of `nvidia-smi topo -m`.")
    matrix = [rows[device] for device in devices[:gpus]]
    between = {cell for row in matrix for cell in row[:gpus]} - {"X"}
    if len(between) != 1 or not min(between).startswith("NV"):
        raise InputError(
            f"its GPUs are joined by {', '.join(sorted(between))}, but moesim needs equal links between all GPUs of a "
            "node. Write the topology by hand, with the slowest link's rate as nvlink_gb_per_s."
        )
    links = int(min(between)[2:])
    is_mesh = gpus > 2 and links * (gpus - 1) <= 18  # through NVSwitch, every pair shows all of a GPU's links
    near = sum(any(row[nic] in ("PIX", "PXB") for row in matrix) for nic in range(gpus, len(devices)))
    return Node(gpus, links * (gpus - 1) if is_mesh else links, is_mesh, len(devices) - gpus, near)


def draft_topology(
    paths: Iterable[str | Path], base: str | None = None, overrides: Mapping[str, Any] | None = None
) -> TopologyDraft:
    """`base` is the preset or file that supplies the GPU, and whatever else the dumps do not tell."""
    nodes, groups, products = set(), [], []
    for path in paths:
        text = read_text(Path(path))
        try:
            node, group = parse_matrix(text), parse_slurm(text)
            if not node and not group:
                raise InputError("it is neither the output of `nvidia-smi topo -m` nor a topology.conf. Check it.")
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        nodes |= {node} if node else set()
        groups += [group] if group else []
        products += re.findall(r"NVIDIA [A-Z]+[0-9]+(?:[ -]\w+){0,3}", text)
    if len(nodes) > 1 or len(groups) > 1:
        raise InputError("the files describe different clusters. Give one GPU matrix and one topology.conf.")
    node = nodes.pop() if nodes else None
    notes: list[str] = []
    base = base or preset_of_gpu(" ".join(products))
    if products and not base:
        raise InputError(f"no preset has the {products[0]}. Put its data-sheet rates in a file, and give --topology.")
    base = base or _preset_with_links(node, notes)
    preset = load_topology(base)
    document: dict[str, Any] = {"version": 1, "base": base.lower() if base.lower() in topology_presets() else None}
    document["base"] = document["base"] or str(Path(base).absolute())
    document |= _node_fields(node, preset, notes) if node else {}
    document |= _group_fields(groups[0], preset, notes) if groups else {}
    document |= overrides or {}
    if untold := [
        name for name in ("nic_gbps", "fabric", "nodes_per_leaf", "oversubscription") if name not in document
    ]:
        notes.append(f"no file tells {', '.join(untold)}; check the values taken from {preset.name}")
        document |= {name: getattr(preset, name) for name in untold}
    load_topology(document)
    return TopologyDraft(document, tuple(notes))


def _links(topology: Topology) -> float | None:
    rate = _LINK_GB_PER_S.get(topology.generation)
    return topology.nvlink_gb_per_s / rate if rate else None


def _preset_with_links(node: Node | None, notes: list[str]) -> str:
    fitting = [name for name in topology_presets() if node and _links(load_topology(name)) == node.links]
    if not node or len({name.partition("-")[0] for name in fitting}) != 1:
        choices = ", ".join(fitting or topology_presets())
        raise InputError(f"the files do not name the GPU. Give --topology with one of {choices}.")
    notes.append(f"{node.links} NVLinks suit {' or '.join(fitting)}; give --topology if the GPU is not {fitting[0]}")
    return fitting[0]


def _node_fields(node: Node, preset: Topology, notes: list[str]) -> dict[str, Any]:
    if not (expected := _links(preset)):
        raise InputError(f"the matrix shows NVLink, which {preset.name} does not have. Check --topology.")
    fields = {
        "gpus_per_node": node.gpus,
        "nvlink_gb_per_s": node.links * _LINK_GB_PER_S[preset.generation],
        "nvlink_kind": "mesh" if node.is_mesh else "switch",
    }
    if node.links != expected:
        notes.append(f"a GPU shows {node.links} NVLinks where {preset.name} has {expected:g}; check the GPU's name")
    nics = min(node.near_nics or node.nics or preset.nics_per_node, node.gpus)
    if not node.nics:
        notes.append(f"the matrix shows no NIC; check that a node has {nics}")
    elif not node.near_nics:
        notes.append("no NIC shares a PCIe switch with a GPU, so expect less than line rate; ports count as NICs")
    elif nics < node.nics:
        notes.append(f"{nics} of the {node.nics} NICs count as carrying training traffic: those beside a GPU, one each")
    return fields | {"nics_per_node": nics}


def _group_fields(groups: Switches, preset: Topology, notes: list[str]) -> dict[str, Any]:
    sizes = [count_hosts(hosts) for hosts in groups.leaves]
    usual = groups.usual_nodes
    if min(sizes) != max(sizes):
        notes.append(f"groups hold {min(sizes)} to {max(sizes)} nodes; a packed job takes all to hold {usual}")
    if groups.upper_switches > 1:
        notes.append("the switches above the leaves are priced as one spine; oversubscription stands for them all")
    if groups.are_blocks and preset.nodes_per_domain > 1:
        notes.append("each block is taken to be one NVLink domain")
        return {"nodes_per_domain": usual, "nodes_per_leaf": usual, "leaf_hosts": groups.leaves}
    if groups.are_blocks:
        notes.append("each block is taken to be the nodes under one leaf switch")
    return {"nodes_per_leaf": usual, "leaf_hosts": groups.leaves}
