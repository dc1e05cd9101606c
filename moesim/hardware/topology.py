"""A cluster's description, and the files that hold one."""

import os
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_serializer, field_validator, model_validator

from moesim.base.documents import read_document
from moesim.base.errors import InputError, suggest_multiple, suggest_name
from moesim.base.files import locate, shipped
from moesim.base.schema import AnyCase, Count, CountOrZero, NonNegative, Numeric, Positive, Record, parse, tidy_keys
from moesim.hardware.constants import Constants, check_constant, resolve_constants
from moesim.hardware.migration import migrated
from moesim.hardware.slurm import expand_hosts, leaf_of_each_host, read_switches
from moesim.hardware.unexplained import Unexplained
from moesim.software.frameworks import BARE_KERNELS, Software

MAX_GPUS = 262_144
MAX_BASE_DEPTH = 8
MAX_PCIE_GB_PER_S = 128  # Gen6 x16
POWER_LIMIT_RANGE = (0.35, 1.5)  # of the rated power
NAMED_ALLOCATIONS = ("packed", "scattered")
Generation = Literal["ampere", "ada", "hopper", "blackwell", "cdna3", "cdna4", "cpu"]


class Slowdown(Record):
    part: Annotated[Literal["gpu", "nic", "nvlink", "node", "uplink"], AnyCase] = Field(
        description="A GPU, its NIC, its NVLink port, all of those in its node, or the uplinks of its leaf switch."
    )
    rank: CountOrZero = Field(0, description="The global rank of that GPU.")
    speed: Annotated[float, Field(ge=0.001, le=1), Numeric] = Field(description="Share of normal speed, such as 0.5.")


class Topology(Record):
    version: Literal[1] = Field(1, description="Version of the file format.")
    name: str = Field("custom", description="Shown in reports.")
    preset: str = Field("", description="The preset that it derives from, which `base` fills in.")

    generation: Annotated[Generation, AnyCase] = Field(description="Selects the kernel and link constants.")
    bf16_tflops: Positive = Field(description="Data-sheet dense BF16 rate of one GPU.")
    fp8_tflops: NonNegative = Field(0, description="Data-sheet dense FP8 rate; 0 if the GPU has none.")
    fp4_tflops: NonNegative = Field(0, description="Data-sheet dense FP4 rate, for serving; 0 if the GPU has none.")
    sms: Count = Field(le=4096, description="Streaming multiprocessors or compute units.")
    memory_gib: Positive = Field(description="Memory that the device reports.")
    hbm_tb_per_s: Positive = Field(description="Data-sheet memory bandwidth.")
    exp_per_sm_clock: Count = Field(16, description="Exponentials an SM computes in a clock; they pace softmax.")
    rated_power_w: NonNegative = Field(
        0, description="Power of one GPU at which the data-sheet rates hold; 0 if unknown."
    )
    power_limit_w: NonNegative = Field(
        0, description="The power that one GPU may draw, as `nvidia-smi` shows it; 0 for the rated power."
    )
    host: Annotated[Literal["x86", "grace"], AnyCase] = Field("x86", description="The CPU that launches kernels.")
    host_link_gb_per_s: Positive = Field(64, description="From one GPU to its host, each way: 64 for PCIe Gen5 x16.")
    host_memory_gib: Positive = Field(2048, description="The memory of one node's CPUs, which holds what is offloaded.")

    gpus_per_node: Count = Field(8, le=1024, description="GPUs that share a host and its NICs.")
    nodes_per_domain: Count = Field(1, le=1024, description="Nodes in one NVLink domain: 18 in an NVL72 rack.")
    nvlink_gb_per_s: Positive = Field(description="Scale-up bandwidth of one GPU, in each direction.")
    nvlink_kind: Annotated[Literal["switch", "mesh", "pcie"], AnyCase] = Field(
        "switch",
        description="`mesh` divides that bandwidth among direct links to each peer. With `pcie` it is that of a GPU's "
        "PCIe port, which also carries its NIC traffic.",
    )
    pcie_host_gb_per_s: NonNegative = Field(
        0,
        description="With `pcie`, the bandwidth that a node's GPUs share for traffic that leaves a pair of neighbours; "
        "0 if only their ports limit it.",
    )

    nics_per_node: Count = Field(8, le=1024, description="NICs that carry training traffic.")
    nic_gbps: Positive = Field(description="Line rate of one NIC, in gigabits a second.")
    transport: Annotated[Literal["infiniband", "roce", "efa", "slingshot"], AnyCase] = Field(
        "infiniband",
        description="The kind of network between nodes. It sets latencies, and what DeepEP and HybridEP can do.",
    )
    fabric: Annotated[Literal["rail", "rail-only", "fat-tree"], AnyCase] = Field(
        "rail",
        description="`rail` gives each NIC position its own leaves; `rail-only` has no switch between rails; "
        "`fat-tree` puts a whole node on one leaf.",
    )
    nodes_per_leaf: Count = Field(32, le=MAX_GPUS, description="Nodes under one leaf switch.")
    oversubscription: Annotated[float, Field(ge=1, le=1000), Numeric] = Field(
        1, description="A leaf's bandwidth to its nodes over its bandwidth to the spines: 2, or 2:1."
    )
    pxn: bool = Field(True, description="NCCL moves data over NVLink to the NIC on the receiver's rail.")
    load_balancing: Annotated[Literal["adaptive", "ecmp"], AnyCase] = Field(
        "adaptive", description="`adaptive` spreads traffic over a leaf's uplinks; `ecmp` hashes each flow onto one."
    )
    qps_per_connection: Count = Field(
        1, le=128, description="Flows that carry one connection under `ecmp`, as NCCL_IB_QPS_PER_CONNECTION sets."
    )
    allocation: str = Field(
        "packed",
        description="`packed` fills one leaf after another; `scattered` puts each node (or NVLink rack) under its own; "
        "or the job's hosts in rank order, as `node[01-04,07]`.",
    )
    leaf_hosts: tuple[str, ...] = Field(
        (), description="The hosts under each leaf switch. `topology_conf: FILE` reads them from Slurm's topology.conf."
    )

    usd_per_gpu_hour: NonNegative = Field(2, description="Price used for costs.")
    slow: tuple[Slowdown, ...] = Field(
        (), max_length=64, description="Slow parts: `[{part: nic, rank: 3, speed: 0.5}]`."
    )
    constants: tuple[tuple[str, float], ...] = Field(
        (), description="Values that replace shipped constants, by name. `moesim calibrate` writes them."
    )
    unexplained: Unexplained | None = Field(
        None, description="Measured steps, and the causes that would explain them. `moesim calibrate` writes it."
    )

    @field_validator("constants", mode="before")
    @classmethod
    def _checked_constants(cls, values: Any) -> Any:
        if not isinstance(values, Mapping | tuple):
            raise InputError("should be `name: value` lines.")
        return tuple(sorted(check_constant(name, value) for name, value in migrated(dict(values)).items()))

    @field_serializer("constants")
    def _constants_by_name(self, values: tuple[tuple[str, float], ...]) -> dict[str, float]:
        return dict(values)

    @field_validator("oversubscription", mode="before")
    @classmethod
    def _ratio(cls, value: Any) -> Any:
        """As people write it: 3:1, or 1:3."""
        if ratio := re.fullmatch(r"\s*([0-9]+(?:\.[0-9]+)?)\s*:\s*([0-9]+(?:\.[0-9]+)?)\s*", str(value)):
            low, high = sorted(map(float, ratio.groups()))
            return high / low if low else 0
        return value

    @field_validator("slow", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, Mapping) else value

    @field_validator("allocation", mode="before")
    @classmethod
    def _name_or_hosts(cls, value: Any) -> str:
        text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        text = re.sub(r"\s*,\s*|\s+", ",", text.strip())
        return text.lower() if text.lower() in NAMED_ALLOCATIONS else text

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.nics_per_node > self.gpus_per_node and self.nics_per_node % self.gpus_per_node:
            raise InputError(
                f"nics_per_node = {self.nics_per_node} cannot be shared evenly by {self.gpus_per_node} GPUs. Count "
                f"only the NICs that carry training traffic. {suggest_multiple(self.nics_per_node, self.gpus_per_node)}"
            )
        if self.nvlink_kind == "pcie" and (self.nodes_per_domain > 1 or self.nvlink_gb_per_s > MAX_PCIE_GB_PER_S):
            raise InputError(
                "nvlink_kind: pcie needs nodes_per_domain: 1, and the rate of a PCIe port as nvlink_gb_per_s: 32 for "
                "Gen4 x16, or 64 for Gen5."
            )
        if self.pcie_host_gb_per_s and self.has_nvlink:
            raise InputError("pcie_host_gb_per_s applies only with nvlink_kind: pcie. Set it to 0.")
        if self.fabric == "rail-only" and not self.pxn:
            raise InputError("fabric: rail-only can change rail only inside a node. Leave pxn on.")
        if self.allocation not in NAMED_ALLOCATIONS:
            self._check_hosts()
        if self.power_limit_w:
            self._check_power()
        return self

    def _check_power(self) -> None:
        if not self.rated_power_w:
            raise InputError("power_limit_w needs rated_power_w. Give the power on the GPU's data sheet.")
        low, high = (share * self.rated_power_w for share in POWER_LIMIT_RANGE)
        if not low <= self.power_limit_w <= high:
            raise InputError(
                f"power_limit_w = {self.power_limit_w:g} on a GPU rated at {self.rated_power_w:g} W. Give the watts of "
                f"one GPU, from {low:g} to {high:g}."
            )

    def _check_hosts(self) -> None:
        if not self.leaf_hosts:
            raise InputError(
                f"allocation: {self.allocation[:60]!r} is not packed or scattered. If it lists hosts, give Slurm's "
                "topology.conf as topology_conf, or leaf_hosts."
            )
        leaves, size = leaf_of_each_host(self.allocation, self.leaf_hosts), self.nodes_per_domain
        if split := [at for at, leaf in enumerate(leaves) if leaf != leaves[at - at % size]]:
            raise InputError(
                f"allocation: {expand_hosts(self.allocation)[split[0]]} begins another rack inside an NVLink domain of "
                f"{size} nodes. List equally many nodes of each rack, and set nodes_per_domain to that number."
            )

    @property
    def scopes(self) -> tuple[str, ...]:
        """Of the constants that describe it, general first."""
        return self.generation, self.preset, self.host, self.transport

    @property
    def has_nvlink(self) -> bool:
        return self.nvlink_kind != "pcie"

    @property
    def needs_proxy(self) -> bool:
        """A GPU cannot post to these NICs itself, so a host thread must."""
        return self.transport in ("efa", "slingshot")

    @property
    def scale_up_name(self) -> str:
        """What joins the GPUs of a domain, as reports call it."""
        return "NVLink" if self.has_nvlink else "PCIe"

    @property
    def gpus_per_domain(self) -> int:
        return self.gpus_per_node * self.nodes_per_domain


def constants_for(topology: Topology, software: Software = BARE_KERNELS) -> Constants:
    return resolve_constants((*topology.scopes, software.name), topology.constants)


TopologySource = Topology | str | Path | Mapping[str, Any]


@cache
def topology_presets() -> tuple[str, ...]:
    return tuple(sorted(path.stem for path in shipped("topologies").glob("*.yaml")))


@cache
def _preset(name: str) -> Topology:
    return load_topology({"name": name, **read_document(shipped("topologies") / f"{name}.yaml"), "preset": name})


def load_topology(source: TopologySource, folder: Path = Path(), _depth: int = 0) -> Topology:
    """A preset, a topology file, or `{base: ..., field: value}`."""
    if _depth > 2 * MAX_BASE_DEPTH:
        raise InputError(f"topology: `base` is over {MAX_BASE_DEPTH} files deep. Check for a file that names itself.")
    if isinstance(source, Topology):
        return source
    if isinstance(source, Mapping):
        changes = tidy_keys(source)
        if conf := changes.pop("topology_conf", None):
            switches = read_switches(locate(str(conf), folder))
            changes = {"nodes_per_leaf": switches.usual_nodes} | changes | {"leaf_hosts": switches.leaves}
        if "base" not in changes:
            return parse(Topology, changes, "topology")
        base = load_topology(changes.pop("base"), folder, _depth + 1)
        if isinstance(changes.get("constants"), Mapping):
            changes["constants"] = {**dict(base.constants), **changes["constants"]}
        if str(changes.get("nvlink_kind")).strip().lower() == "pcie" and base.nvlink_kind != "pcie":
            changes.setdefault("nvlink_gb_per_s", 32 if base.generation == "ampere" else 64)  # Gen4 or Gen5 x16
        return parse(Topology, base.__dict__ | changes, "topology")
    text = str(source).strip()
    if text.lower() in topology_presets():
        return _preset(text.lower())
    path = locate(text, folder)
    if not os.path.isfile(path) and not path.suffix:
        raise InputError(f"topology: {text!r} is neither a preset nor a file. {suggest_name(text, topology_presets())}")
    return load_topology({"name": path.stem, **tidy_keys(read_document(path))}, path.parent, _depth + 1)
