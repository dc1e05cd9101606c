"""Reads the frameworks' data files: what each can run, its defaults, and how each release behaves."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

import yaml


class Features(NamedTuple):
    """What a framework can run."""

    schedules: Sequence[str]
    dispatchers: Sequence[str]
    recompute: Sequence[str]
    precisions: Sequence[str]
    zero_stages: Sequence[int]
    switches: Mapping[str, Sequence[Any]] = {}
    """The values that a software switch can take, where it cannot take all."""
    lacks: Sequence[str] = ()
    """Kinds of part, and fields of a model, that it is known not to have."""
    cuda_graphs: Sequence[str] = ()
    rank_orders: Sequence[str] = ()
    """Empty where any order can be had."""
    a2a_overlap: bool = False
    shared_expert_overlap: bool = False
    expert_tp: bool = False
    drops_tokens: bool = False
    pipelines: bool = True
    offload: Sequence[str] = ()
    lora: bool = True
    uneven_rounds: bool = False
    """Interleaving takes any number of micro-batches that splits into equal rounds."""


class Software(NamedTuple):
    """What no switch of the plan changes in one release of a framework."""

    name: str
    """The framework, and the scope of its constants."""
    trains_mtp: bool = True
    runs_transformers: bool = False
    """Its models are that library's, which drops MTP layers when it loads them."""
    fp8_dispatch: bool = False
    fp8_saves: bool = False
    fp32_router_input: bool = False
    recompute_stops_early: bool = False
    selective_keeps: tuple[str, ...] = ()
    """Both as in `Checkpointing`."""
    reserves_sms: bool = False
    """GEMMs leave the dispatcher's SMs free at all times, and not only while it runs."""
    keeps_placeholder_gradients: bool = False
    """One for each weight shape, where autograd makes one gradient at a time."""
    fsdp2: bool = False
    """Gathered weights are copied out of their buffer, and gradients exist only from backward to the optimizer."""
    grouped_gemm: Literal["grouped", "streams"] = "grouped"
    """One kernel; or a GEMM and a cast for each expert, on several streams."""
    groups_gemms_only_on: tuple[str, ...] = ()
    """Where set, the other generations of GPU run a GEMM for each expert."""
    pads_fp8_rows: bool = False
    """Separate copies pad each expert's rows for FP8 and take the padding off."""
    moe_style: Literal["chunks", "indexing", "scatter", "unsort"] = "indexing"
    separate_projections: tuple[str, ...] = ()
    copies_qkv: bool = False
    sequence_first: bool = False
    dtensor_tp: bool = False
    """All five as in `Kernels`."""
    stacks_experts: bool = True
    """A loop over experts takes slices of one parameter."""
    shares_expert_adapters: bool = False
    """A rank's experts have one LoRA adapter between them."""
    fp32_adapters: bool = False
    merges_expert_adapters: bool = False
    """Both as in `Kernels`."""
    offloads_gradients: bool = False
    """They go wherever the optimizer is, in every micro-batch."""
    keeps_bf16_shards: bool = False
    """Beside the optimizer's FP32 ones, under FSDP."""
    sums_in_fp32: bool = False
    """The reduce-scatter of the experts' outputs has the precision of the router."""
    compiles_permutes: bool = True
    plain_loss: Literal["eager", "vocab_parallel", "compiled"] = "eager"
    compiled_loss: Literal["eager", "compiled"] = "compiled"
    """How a loss that is not fused runs, without `compile` and with it."""
    chunked_loss: Literal["eighths", "liger", "liger_widening"] = "eighths"
    """As in `Kernels`."""
    sdpa_runs_cudnn_on: tuple[str, ...] = ("hopper", "blackwell")
    sinks_need_own_kernel: bool = False
    """It does not rescale the output of `sdpa` or `flash2` for attention sinks."""


class Release(NamedTuple):
    defaults: Mapping[str, Any]
    """For open plan fields, where the plan allows them."""
    tuned: Mapping[str, Sequence[Any]]
    """The values among which published benchmarks choose, for the cells that their tables leave empty."""
    packed: Mapping[str, Any]
    """The defaults that differ for packed documents."""
    behaviour: Software


class Framework(NamedTuple):
    name: str
    runs: Features
    latest: Mapping[str, Any]
    before: Mapping[str, Mapping[str, Any]]
    """By date: how the releases before it differ from those since."""


def _sections(path: Path) -> dict[str, Any]:
    """A file with a `base` holds only the entries that differ from that framework's."""
    own = yaml.load(path.read_text(encoding="utf-8"), yaml.CSafeLoader)
    base = _sections(path.with_stem(own.pop("base"))) if "base" in own else {}
    return {section: base.get(section, {}) | own.get(section, {}) for section in base | own}


def _read(path: Path) -> Framework:
    data = _sections(path)
    return Framework(path.stem, Features(**data["runs"]), data, data.get("before", {}))


FRAMEWORKS = {path.stem: _read(path) for path in sorted(Path(__file__).parent.glob("*.yaml"))}


def is_before(release: str, date: str) -> bool:
    """A bare year stands for its middle."""
    return (f"{release}-07" if release.isdigit() else release) < date


@cache
def release_of(framework: str, release: str) -> Release:
    known = FRAMEWORKS[framework]
    changes = [known.before[date] for date in sorted(known.before, reverse=True) if is_before(release, date)]

    def merged(section: str) -> dict[str, Any]:
        values = {name: value for each in (known.latest, *changes) for name, value in each.get(section, {}).items()}
        return {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}

    return Release(merged("defaults"), merged("tuned"), merged("packed"), Software(framework, **merged("behaviour")))


BARE_KERNELS = release_of("pytorch", "latest").behaviour
"""moesim's own measuring stack."""
