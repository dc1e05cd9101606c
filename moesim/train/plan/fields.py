"""The plan: every choice that a launch makes."""

import re
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_serializer, field_validator, model_validator

from moesim.base.errors import InputError
from moesim.base.schema import AnyCase, Count, CountOrZero, Numeric, Record, parse
from moesim.cost.dispatch import DISPATCHERS
from moesim.software.frameworks import FRAMEWORKS, Software, release_of
from moesim.train.plan.documents import MAX_DOCUMENT_LEN, Histogram, histogram_of
from moesim.train.plan.rank_order import USUAL_ORDER, RankGrid, stride_of
from moesim.train.schedules import SCHEDULES, Schedule

MAX_SEQ_LEN = 2**24
MAX_DEGREE = 1024
MAX_LORA_RANK = 4096

Precision = Literal["bf16", "fp8", "fp8-blockwise", "mxfp8"]
if TYPE_CHECKING:
    ScheduleName = str
    DispatcherName = str
    FrameworkName = str
else:  # their own tables name them
    ScheduleName, DispatcherName, FrameworkName = (Literal[*names] for names in (SCHEDULES, DISPATCHERS, FRAMEWORKS))
Recompute = Literal[
    "none",
    "full",
    "selective",
    "core_attn",
    "layernorm",
    "mla_up_proj",
    "moe_act",
    "mlp",
    "moe",
    "shared_experts",
    "gdn",
    "mhc",
]
GraphScope = Literal["none", "on", "full_iteration", "attn", "mamba", "mlp", "moe", "moe_router", "moe_preprocess"]
AttentionKernel = Literal["cudnn", "flash2", "flash3", "flash4", "flex", "sdpa", "eager"]
Unfused = Literal["none", "norm", "rope", "mla_rope", "activation", "router", "cast", "upcast"]
Offload = Literal["none", "optimizer", "parameters", "activations"]
Share = Annotated[float, Field(gt=0, le=1), Numeric]
SWITCHES = (
    *("compile", "attention_kernel", "expert_kernel", "loss_kernel", "permute_fusion", "unfused", "master_weights"),
    *("fp8_param_gather", "cpu_binding"),
)
"""The fields that describe the software."""


def _names(value: Any) -> Any:
    """A list, or Megatron's module names joined by +."""
    if isinstance(value, bool):  # YAML reads `on` and `off` as booleans
        value = "on" if value else "none"
    if isinstance(value, str):
        value = re.findall(r"[^+,\s]+", value)
    if not isinstance(value, list | tuple):
        return value
    names = sorted({"on" if name is True else str(name).strip().lower() for name in value})
    if len(names) > 1 and (alone := {"none", "full", "selective", "on", "full_iteration"}.intersection(names)):
        raise InputError(f"{min(alone)} cannot be combined with other names. Give it alone.")
    return tuple(name for name in names if name != "none")


class Plan(Record):
    """The user's choices are those in `model_fields_set`; `complete_plan` resolves the rest."""

    global_batch: Count = Field(description="Sequences in one optimizer step.")
    micro_batch: Count = Field(1, le=2**16, description="Sequences in one forward pass of one data-parallel rank.")
    seq_len: Count = Field(4096, le=MAX_SEQ_LEN, description="Tokens in a sequence.")

    tp: Count = Field(1, description="Tensor-parallel degree of attention and dense MLPs.")
    cp: Count = Field(1, le=MAX_DEGREE, description="Context-parallel degree.")
    pp: Count = Field(1, le=MAX_DEGREE, description="Pipeline ranks.")
    vp: Count = Field(1, le=MAX_DEGREE, description="Stages on each pipeline rank.")
    ep: Count = Field(1, description="Expert-parallel degree.")
    etp: Count = Field(1, description="Tensor-parallel degree of routed experts.")
    rank_order: str = Field(USUAL_ORDER, description="Which degrees take neighbouring GPUs, innermost first.")
    sequence_parallel: bool = Field(True, description="TP also splits norms and residuals along the sequence.")
    cp_comm: Annotated[Literal["ring", "a2a"], AnyCase] = Field("ring", description="How CP exchanges keys.")
    zero: CountOrZero = Field(1, le=3, description="ZeRO stage: 1 shards the optimizer, 2 gradients too, 3 is FSDP.")
    fsdp: CountOrZero = Field(0, description="Size of the parameter-sharding group; 0 for off.")
    fsdp_reshard: bool = Field(True, description="FSDP gathers weights and scatters gradients in every micro-batch.")

    schedule: Annotated[ScheduleName, AnyCase] = Field("1f1b", description="The pipeline schedule.")
    layout: str = Field(
        "auto",
        max_length=8192,
        description="A Megatron layout string; `even` or `count-embedding-and-loss` for equal stages; or `auto`.",
    )

    precision: Annotated[Precision, AnyCase] = Field("bf16", description="Precision of the layers' GEMMs.")
    grad_precision: Annotated[Literal["fp32", "bf16"], AnyCase] = Field(
        "fp32", description="Accumulated and reduced gradients."
    )
    optimizer: Annotated[Literal["adam", "muon"], AnyCase] = Field(
        "adam", description="Muon updates the layers' matrices, and leaves the rest to Adam."
    )
    optimizer_precision: Annotated[Literal["fp32", "bf16", "int8"], AnyCase] = Field(
        "fp32", description="The optimizer's moments."
    )
    recompute: Annotated[tuple[Recompute, ...], BeforeValidator(_names)] = Field(
        (), description="Modules whose forward runs again in backward."
    )
    cuda_graphs: Annotated[tuple[GraphScope, ...], BeforeValidator(_names)] = Field(
        (), description="Modules replayed from CUDA graphs."
    )

    dispatcher: Annotated[DispatcherName, AnyCase] = Field("alltoall", description="How tokens reach their experts.")
    dispatcher_sms: CountOrZero = Field(0, description="SMs given to DeepEP or HybridEP; 0 for the usual number.")
    a2a_overlap: bool = Field(False, description="A forward and a backward chunk hide each other's all-to-all.")
    shared_expert_overlap: bool = Field(False, description="Shared experts overlap with the all-to-all.")
    tp_overlap: bool = Field(False, description="TP's gathers and scatters are pipelined with their GEMMs.")
    dp_overlap: bool = Field(True, description="Gradient and parameter traffic overlaps with compute.")

    compile: bool = Field(False, description="`torch.compile` fuses a plain loss and `unfused`, but for RoPE.")
    attention_kernel: Annotated[AttentionKernel, AnyCase] = Field(
        "cudnn", description="`sdpa` is PyTorch's pick for the GPU and the heads; `eager` writes out every score."
    )
    expert_kernel: Annotated[Literal["grouped", "fused", "loop"], AnyCase] = Field(
        "grouped", description="Grouped GEMMs; those with the activation and casts fused in; or a loop over experts."
    )
    loss_kernel: Annotated[Literal["plain", "fused", "chunked"], AnyCase] = Field(
        "fused", description="On FP32 logits; one kernel on BF16 logits; or on a few tokens' logits at a time."
    )
    permute_fusion: bool = Field(True, description="Tokens are sorted by fused kernels, and not by indexing.")
    unfused: Annotated[tuple[Unfused, ...], BeforeValidator(_names)] = Field(
        (),
        description="What runs as PyTorch's own operators and not as one kernel. `cast` is to FP8, and `upcast` "
        "that of the logits to FP32 before a fused loss.",
    )
    master_weights: bool = Field(True, description="The optimizer updates an FP32 copy of the weights.")
    fp8_param_gather: bool = Field(True, description="FP8 weights are gathered and kept in FP8, with no BF16 copy.")
    cpu_binding: bool = Field(
        False, description="The host is set up as for a benchmark, with each rank pinned beside its GPU."
    )

    lora_rank: CountOrZero = Field(0, le=MAX_LORA_RANK, description="Rank of the adapters; 0 trains every weight.")
    lora_targets: Annotated[Literal["attention", "all-linear", "with-experts"], AnyCase] = Field(
        "all-linear", description="`all-linear` leaves out the routed experts, the routers and the output head."
    )
    base_weights: Annotated[Literal["bf16", "fp32", "fp8", "mxfp4", "int4"], AnyCase] = Field(
        "bf16",
        description="How LoRA's frozen weights are stored. `mxfp4` covers the routed experts; `int4` is NF4 too.",
    )
    quantized_experts: bool = Field(True, description="A quantised `base_weights` covers the routed experts too.")
    offload: Annotated[tuple[Offload, ...], BeforeValidator(_names)] = Field(
        (), description="What is kept in the host's memory. `parameters` takes the gradients and the optimizer along."
    )
    offload_share: Share = Field(1, description="Of the optimizer, the part that is offloaded.")
    activation_offload_share: Share = Field(1, description="Of what each layer keeps, the part that is offloaded.")
    packed: bool = Field(False, description="A sequence holds several documents, with no attention between them.")
    mean_document_len: Annotated[float, Field(ge=0, le=MAX_DOCUMENT_LEN), Numeric] = Field(
        0, description="Mean tokens in a packed document; 0 for a quarter of `seq_len`."
    )
    document_lens: Annotated[Histogram, BeforeValidator(histogram_of)] = Field(
        (), description="In place of that mean: a file of the documents' lengths, a list, or `length: documents`."
    )

    framework: Annotated[FrameworkName, AnyCase] = Field("megatron", description="Sets software costs and defaults.")
    release: str = Field("latest", description="The framework's date, as `2025`, `2025-09` or `2025.09`.")

    @field_validator("release", mode="before")
    @classmethod
    def _date(cls, value: Any) -> str:
        text = str(value).strip().lower().replace(".", "-")
        if isinstance(value, float) and text.endswith("-1"):
            raise InputError(f"the number {value} may be January or October. Write {value:.0f}-01 or {value:.0f}-10.")
        text = re.sub(r"(?<=^\d{4}-)(?=\d$)", "0", text)
        if not (date := re.fullmatch(r"(latest|20\d\d(-(0[1-9]|1[0-2]))?)(-\d\d)?", text)):
            raise InputError(f"{text[:40]!r} is not a date. Write a year, a year and month (2025-09), or latest.")
        return date[1]

    @field_validator("rank_order", mode="before")
    @classmethod
    def _five_degrees(cls, value: Any) -> str:
        names = re.findall(r"[a-z]+", str(value).lower())
        if sorted(names) != sorted(USUAL_ORDER.split("-")) or names[0] != "tp":
            raise InputError(f"{str(value)[:40]!r} must name tp, and then cp, ep, dp and pp once each: {USUAL_ORDER}.")
        return "-".join(names)

    @field_validator("recompute", mode="before")
    @classmethod
    def _true_is_full(cls, value: Any) -> Any:
        return "full" if value is True else value

    @field_validator("base_weights", mode="before")
    @classmethod
    def _four_bits(cls, value: Any) -> Any:
        return "int4" if str(value).strip().lower() in ("nf4", "4bit", "4-bit") else value

    @field_validator("offload")
    @classmethod
    def _optimizer_follows_parameters(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(sorted({*names, "optimizer"})) if "parameters" in names else names

    @field_serializer("document_lens")
    def _documents_by_length(self, histogram: Histogram) -> dict[int, int]:
        return dict(histogram)

    @field_validator("cp_comm", mode="before")
    @classmethod
    def _megatron_name(cls, value: Any) -> Any:
        return "ring" if value == "p2p" else value

    @model_validator(mode="after")
    def _bounded_tokens(self) -> Self:
        if self.micro_batch * self.seq_len > 4 * MAX_SEQ_LEN:
            raise InputError(f"micro_batch x seq_len is over the limit of {4 * MAX_SEQ_LEN:,} tokens. Lower one.")
        return self

    def given(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_unset=True)

    def replace(self, **changes: Any) -> Self:
        """A checked copy in which `changes` count as chosen. None opens a field again."""
        return parse(type(self), {name: getattr(self, name) for name in self.model_fields_set} | changes, "plan")

    @property
    def names_a_degree(self) -> bool:
        """If not, tp and pp are chosen to fit memory."""
        return bool(self.model_fields_set & {"tp", "pp", "ep"})

    @property
    def pipeline_schedule(self) -> Schedule:
        return SCHEDULES[self.schedule]

    @property
    def software(self) -> Software:
        return release_of(self.framework, self.release).behaviour

    @property
    def stages(self) -> int:
        """Stages that the model is cut into."""
        return self.pipeline_schedule.stages(self.pp, self.vp)

    @property
    def gathers_every_micro_batch(self) -> bool:
        return self.zero == 3 and self.fsdp_reshard

    @property
    def scatters_every_micro_batch(self) -> bool:
        return self.zero == 2 or self.gathers_every_micro_batch

    @property
    def gathers_fp8(self) -> bool:
        return self.fp8_param_gather and self.precision != "bf16"

    @property
    def host_share(self) -> float:
        """Of the optimizer."""
        return self.offload_share if "optimizer" in self.offload else 0.0

    @property
    def tokens_per_rank(self) -> int:
        """Tokens of one micro-batch that one GPU routes."""
        return self.micro_batch * self.seq_len // (self.tp * self.cp)

    def dp(self, gpus: int) -> int:
        return gpus // (self.tp * self.cp * self.pp)

    def expert_dp(self, gpus: int) -> int:
        return gpus // (self.etp * self.ep * self.pp)

    def dense_sizes(self, gpus: int) -> dict[str, int]:
        return {"tp": self.tp, "cp": self.cp, "dp": self.dp(gpus)}

    def expert_sizes(self, gpus: int) -> dict[str, int]:
        return {"tp": self.etp, "ep": self.ep, "dp": self.expert_dp(gpus)}

    def grid(self, gpus: int) -> RankGrid:
        order, dense = self.rank_order, self.dense_sizes(gpus)
        strides = (stride_of("cp", order, dense), stride_of("ep", order, self.expert_sizes(gpus)))
        pp_stride = stride_of("pp", order, dense) if self.pp > 1 else gpus
        return RankGrid(gpus, self.tp, self.cp, self.etp, self.ep, self.pp, *strides, pp_stride)

    def micro_batches(self, gpus: int) -> int:
        return self.global_batch // (self.micro_batch * self.dp(gpus))
