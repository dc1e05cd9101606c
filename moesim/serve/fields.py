"""The scenario's `serve` and `workload`: how the model is deployed, and what is asked of it."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from moesim.base.errors import InputError
from moesim.base.schema import Count, CountOrZero, Numeric, Positive, Record
from moesim.software.engines import ENGINES

MAX_REQUESTS = 2_000_000
MAX_TOKENS = 2**24
MAX_DEGREE = 4096
MAX_DRAFTS = 16

if TYPE_CHECKING:
    EngineName = str
else:  # their data files name them
    EngineName = Literal[*ENGINES]
Weights = Literal["bf16", "fp8", "nvfp4", "mxfp4", "int4"]
DispatcherName = Literal["none", "allreduce", "allgather", "alltoall", "nvlink", "deepep", "deepep-low-latency"]
Degree = Annotated[Count, Field(le=MAX_DEGREE)]
Tokens = Annotated[Count, Field(le=MAX_TOKENS)]
_ALIASES = {
    "tensorrt-llm": "trtllm",
    "trt-llm": "trtllm",
    "fp16": "bf16",
    "aggregated": "both",
    "disaggregated": "both",
}


def _spelled(value: Any) -> Any:
    word = value.strip().lower().replace("_", "-") if isinstance(value, str) else value
    return _ALIASES.get(word, word) if isinstance(word, str) else word


Spelled = BeforeValidator(_spelled)


class Deployment(Record):
    """A field that is None is left open; `complete_deployment` resolves it."""

    engine: Annotated[EngineName, Spelled] = Field("sglang", description="Whose scheduler and kernels run.")
    release: Annotated[str, BeforeValidator(lambda value: str(value).strip().lower())] = Field(
        "latest", pattern=r"^(latest|20\d\d(-(0[1-9]|1[0-2]))?)$", description="Of the engine: a year, or year-month."
    )
    weights: Annotated[Weights, Spelled] | None = Field(
        None,
        description="The 4-bit formats cover the experts. By default `mxfp4` for gpt-oss, and else `fp8` where the GPU "
        "has it.",
    )
    kv_cache: Annotated[Literal["bf16", "fp8"], Spelled] | None = Field(
        None,
        description="By default `bf16`; `fp8`, as in NVIDIA's checkpoints, with `nvfp4` or `trtllm`'s `fp8`.",
    )

    tp: Degree | None = Field(None, description="Tensor-parallel degree of attention and dense MLPs.")
    dp: Degree | None = Field(None, description="Attention-DP ranks, which step together and share the experts.")
    ep: Degree | None = Field(None, description="Expert-parallel degree; tp x dp = ep x etp.")
    etp: Degree | None = Field(None, description="Tensor-parallel degree of routed experts.")
    pp: Degree | None = Field(None, description="Pipeline stages.")
    replicas: Degree | None = Field(None, description="Copies of all that, behind one router.")
    redundant_experts: CountOrZero | None = Field(
        None, le=MAX_DEGREE, description="Further slots of each layer, for copies of experts."
    )
    dispatcher: Annotated[DispatcherName, Spelled] | None = Field(
        None,
        description="How tokens reach their experts: `allreduce` where dp is 1. Either DeepEP mode stands for the "
        "normal one in prefill.",
    )
    two_batch_overlap: bool | None = Field(None, description="One half of a batch computes while the other travels.")
    draft_tokens: CountOrZero | None = Field(None, le=MAX_DRAFTS, description="MTP drafts that a step verifies.")
    accepted_tokens: Annotated[float, Field(ge=1), Numeric] | None = Field(
        None, description="The mean that a request gains in a step, with the bonus token."
    )
    max_batch: Count | None = Field(None, le=2**20, description="Requests that one attention-DP rank runs at once.")
    max_step_tokens: Tokens | None = Field(None, description="Tokens of one attention-DP rank in one step.")
    memory_share: Annotated[float, Field(ge=0.1, le=1), Numeric] | None = Field(
        None, description="Of a GPU's memory, for weights, activations and the KV cache."
    )

    prefill_gpus: CountOrZero | None = Field(
        None, description="Of `gpus`, those that only prefill. Without it, prefill and decode share the GPUs."
    )
    prefill_replicas: Degree | None = Field(None, description="As `replicas`, in the prefill pool.")
    prefill_tp: Degree | None = Field(None, description="As `tp`, in the prefill pool.")
    prefill_dp: Degree | None = Field(None, description="As `dp`, in the prefill pool.")
    prefill_ep: Degree | None = Field(None, description="As `ep`, in the prefill pool.")
    prefill_max_step_tokens: Tokens | None = Field(None, description="As `max_step_tokens`, in the prefill pool.")
    phase: Annotated[Literal["both", "prefill", "decode"], Spelled] = Field(
        "both", description="To time one pool alone. With `prefill`, throughput counts prompt tokens."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.accepted_tokens and self.accepted_tokens > (self.draft_tokens or 0) + 1:
            raise InputError(
                f"accepted_tokens = {self.accepted_tokens:g} is more than draft_tokens + 1. Raise draft_tokens, or "
                "leave accepted_tokens out."
            )
        if not self.prefill_gpus and (extra := [name for name in PREFILL_FIELDS if getattr(self, name)]):
            raise InputError(f"{extra[0]} needs a prefill pool. Set prefill_gpus, or leave it out.")
        if self.prefill_gpus and self.phase != "both":
            raise InputError(f"phase: {self.phase} times one pool alone. Leave prefill_gpus out.")
        return self


PREFILL_FIELDS = ("prefill_replicas", "prefill_tp", "prefill_dp", "prefill_ep", "prefill_max_step_tokens")


class Workload(Record):
    """A closed loop (`concurrency`), Poisson arrivals (`rate_per_s`), a trace's own times, or else an offline batch."""

    input_len: Tokens | None = Field(None, description="Mean tokens of a prompt; 1,024 by default.")
    output_len: Tokens | None = Field(None, description="Mean tokens of an answer; 1,024 by default.")
    length_spread: Annotated[float, Field(ge=0, le=1), Numeric] = Field(
        0, description="Lengths are drawn uniformly within this share of their means."
    )
    concurrency: Count | None = Field(
        None, le=2**20, description="A closed loop: users who start at once, and each ask again when answered."
    )
    warmed_up: bool = Field(
        False, description="Even a closed loop finds the server warm, unlike that of a typical benchmark."
    )
    rate_per_s: Positive | None = Field(
        None, description="Poisson arrivals. A trace's times are scaled to this mean rate, and it repeats."
    )
    requests: Count | None = Field(
        None,
        le=MAX_REQUESTS,
        description="How many are simulated. Alone, an offline batch that is queued at once. Of a trace, the first.",
    )
    trace: Path | None = Field(None, description="A file of requests, with their lengths and times.")
    prefix_hit_share: Annotated[float, Field(ge=0, lt=1), Numeric] | None = Field(
        None, description="Of each prompt, found in the prefix cache. By default what a trace's hashes give, or 0."
    )
    seed: CountOrZero = Field(0, description="Seeds lengths and arrivals.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.concurrency and self.rate_per_s:
            raise InputError("concurrency is a closed loop and rate_per_s an open one. Keep one.")
        if self.trace and (self.input_len or self.output_len or self.length_spread):
            raise InputError("a trace has lengths of its own. Leave input_len, output_len and length_spread out.")
        return self
