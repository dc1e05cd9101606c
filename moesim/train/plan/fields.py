"""The plan: every choice that a launch makes."""

import re
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from moesim.base.errors import InputError
from moesim.base.schema import AnyCase, Count, CountOrZero, Record, parse
from moesim.cost.dispatch import DISPATCHERS
from moesim.software.frameworks import FRAMEWORKS, Software, release_of
from moesim.train.plan.rank_order import USUAL_ORDER, RankGrid, stride_of
from moesim.train.schedules import SCHEDULES, Schedule

MAX_SEQ_LEN = 2**24
MAX_DEGREE = 1024

Precision = Literal["bf16", "fp8", "fp8-blockwise", "mxfp8"]
if TYPE_CHECKING:
    ScheduleName = str
    DispatcherName = str
    FrameworkName = str
else:  # their own tables name them
    ScheduleName, DispatcherName, FrameworkName = (Literal[*names] for names in (SCHEDULES, DISPATCHERS, FRAMEWORKS))
StatePrecision = Literal["fp32", "bf16"]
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
AttentionKernel = Literal["cudnn", "flash2", "flash3", "flash4", "flex", "sdpa"]
Unfused = Literal["none", "norm", "rope", "mla_rope", "activation", "router", "cast", "upcast"]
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
    grad_precision: Annotated[StatePrecision, AnyCase] = Field("fp32", description="Accumulated and reduced gradients.")
    optimizer_precision: Annotated[StatePrecision, AnyCase] = Field("fp32", description="Adam's two moments.")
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
        "cudnn", description="`sdpa` is the kernel that PyTorch picks for the GPU and the heads."
    )
    expert_kernel: Annotated[Literal["grouped", "fused", "loop"], AnyCase] = Field(
        "grouped", description="Grouped GEMMs; those with the activation and casts fused in; or a loop over experts."
    )
    loss_kernel: Annotated[Literal["plain", "fused", "chunked"], AnyCase] = Field(
        "fused", description="On FP32 logits; one kernel on BF16 logits; or on an eighth of the logits at a time."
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
