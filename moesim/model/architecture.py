"""A decoder's sizes, and the mechanisms that each of its layers holds."""

import re
from collections.abc import Mapping
from itertools import cycle, islice
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    InstanceOf,
    WithJsonSchema,
    field_serializer,
    field_validator,
    model_validator,
)

from moesim.base.errors import InputError, divisors, suggest_name, suggest_number
from moesim.base.schema import AnyCase, Count, CountOrZero, Record, parse, tidy_keys
from moesim.model.layers import KINDS
from moesim.model.layers.part import Heads, Part
from moesim.model.pattern import MAX_LAYERS, NAME, expand, tidy_pattern
from moesim.model.structure import OWN_PARTS, Layer, structure_of

MAX_EXPERTS = 16384
MAX_PARTS = 128

Pattern = Annotated[tuple[str, ...], BeforeValidator(tidy_pattern)]
Parts = Annotated[tuple[tuple[str, InstanceOf[Part]], ...], WithJsonSchema({"type": "object"})]


class Model(Record):
    name: str = Field("custom", description="Shown in reports.")
    layers: Count = Field(le=MAX_LAYERS, description="Decoder layers, without MTP.")
    hidden: Count = Field(le=2**18, description="Width of the residual stream.")
    residual_streams: Count = Field(1, le=16, description="Residual streams, which hyper-connections (mHC) mix.")
    stream_rank: CountOrZero = Field(0, le=2**16, description="Rank of a gate that reads them instead, as in Qwen4.")
    vocab: Count = Field(le=2**24, description="Rows of the embedding.")
    tied_embeddings: bool = Field(False, description="The output head shares the embedding's weights.")
    mtp_layers: CountOrZero = Field(0, le=8, description="Multi-token prediction layers.")
    tied_mtp: bool = Field(False, description="The MTP layers are one layer that runs several times.")
    extra_embedding_parameters: int = Field(
        0, ge=0, le=2**44, description="Of further lookup tables, such as those of n-grams."
    )

    pattern: Pattern = Field(
        ("attention+moe",), description="The [parts](layers.md) of each layer, repeated to fill `layers`."
    )
    mtp_pattern: Pattern = Field((), max_length=1, description="The parts of an MTP layer, if not the last layer's.")
    parts: Parts = Field((), description="Further parts by name, each with its `kind` and sizes.")

    heads: CountOrZero = Field(0, le=4096, description="Query heads; required where a layer has `attention`.")
    kv_heads: CountOrZero = Field(0, description="Key and value heads; 0 for as many as `heads`.")
    head_dim: CountOrZero = Field(0, le=2**16, description="Query and key width of a head; 0 for `hidden / heads`.")
    v_head_dim: CountOrZero = Field(0, le=2**16, description="Value width of a head; 0 for `head_dim`.")
    qk_norm: bool = Field(False, description="Queries and keys are normalised.")
    output_gate: bool = Field(False, description="A further projection gates attention's output.")
    head_gate: bool = Field(False, description="A further projection gates the output of each head as a whole.")
    sinks: bool = Field(False, description="Each head has a learned logit that takes a share of its softmax.")
    kv_lora_rank: CountOrZero = Field(0, le=2**16, description="MLA's key-value latent; 0 without MLA.")
    q_lora_rank: CountOrZero = Field(0, le=2**16, description="MLA's query latent; 0 for a direct projection.")
    rope_dim: CountOrZero = Field(0, description="The part of MLA's `head_dim` that carries position.")
    window: CountOrZero = Field(0, description="Tokens that a windowed layer attends to; 0 for none.")
    window_kind: Annotated[Literal["sliding", "chunked"], AnyCase] = Field("sliding", description="How it moves.")
    window_pattern: Annotated[str, Field(pattern="^[wf]+$", max_length=MAX_LAYERS), AnyCase] = Field(
        "w", description="`w` (windowed) or `f` (full) for each layer, repeated."
    )

    gated: bool = Field(True, description="MLPs and experts have a gate (SwiGLU): three matrices, not two.")
    dense_width: CountOrZero = Field(0, le=2**22, description="Inner width of a dense MLP.")
    experts: CountOrZero = Field(0, le=MAX_EXPERTS, description="Routed experts in a layer; 0 for a dense model.")
    top_k: CountOrZero = Field(0, description="Routed experts for each token.")
    expert_width: CountOrZero = Field(0, le=2**22, description="Inner width of a routed expert.")
    expert_bias: bool = Field(
        False, description="Routed experts add biases and clamp their activation, as gpt-oss's do."
    )
    latent_width: CountOrZero = Field(
        0, le=2**18, description="Tokens travel to the routed experts at this width; 0 for `hidden`."
    )
    zero_experts: CountOrZero = Field(
        0, le=MAX_EXPERTS, description="Further experts that compute nothing; `top_k` is then the mean of the others."
    )
    shared_experts: CountOrZero = Field(0, le=1024, description="Experts that every token uses.")
    shared_width: CountOrZero = Field(0, le=2**22, description="Inner width of each; 0 for `expert_width`.")
    dense_layers: CountOrZero = Field(0, description="Dense layers before the first MoE layer.")
    moe_every: Count = Field(1, description="From there on, every n-th layer is MoE.")
    dense_layer_ids: tuple[CountOrZero, ...] = Field((), description="Further layers that stay dense, from 0.")
    groups: Count = Field(1, description="Equal groups of experts, for a group- or node-limited router.")
    top_groups: Count = Field(1, description="Groups that one token may use.")
    score: Annotated[Literal["softmax", "sigmoid"], AnyCase] = Field("softmax", description="The router's scores.")
    assumptions: tuple[str, ...] = Field((), exclude=True, description="What was assumed in reading a config.")
    notes: tuple[str, ...] = Field((), exclude=True, description="What a config holds that is not counted.")

    @field_validator("parts", mode="before")
    @classmethod
    def _parts_by_kind(cls, value: Any) -> Any:
        if not isinstance(value, Mapping | tuple) or len(value) > MAX_PARTS:
            raise InputError(f"should be up to {MAX_PARTS} lines such as `mixer: {{kind: attention, heads: 8}}`.")
        return tuple((name, _read_part(name, part)) for name, part in sorted(tidy_keys(dict(value)).items()))

    @field_serializer("parts")
    def _parts_by_name(self, parts: Parts) -> dict[str, Any]:
        return {name: {"kind": part.kind, **part.given()} for name, part in parts}

    @model_validator(mode="after")
    def _check(self) -> Self:
        self._check_pattern()
        if self.stream_rank and self.residual_streams == 1:
            raise InputError("stream_rank needs several streams. Set residual_streams, or leave it out.")
        if self.experts:
            self._check_experts()
        elif extra := self._given(_MOE_ONLY):
            raise InputError(f"{', '.join(extra)} given, but experts is 0. Set experts, or use `upcycle`.")
        for name, part in structure_of(self).parts:
            try:
                part.check()
            except InputError as error:
                raise InputError(f"parts.{name}: {error}" if name not in OWN_PARTS else str(error)) from None
            if name == "mlp" and not self.dense_width:
                raise InputError("the model has dense layers, but dense_width is 0. Give their MLP's inner width.")
        if 0 in structure_of(self).index_borrowers:
            raise InputError("the first sparse_mla has no earlier indexer to reuse. Give it index_heads of its own.")
        return self

    def given(self) -> dict[str, Any]:
        """Written out, no parts are `{}`, which pydantic does not see as their default."""
        return {name: value for name, value in super().given().items() if value != {}}

    def _given(self, names: tuple[str, ...]) -> list[str]:
        return [name for name in names if getattr(self, name) != Model.model_fields[name].default]

    def _check_pattern(self) -> None:
        if not self.pattern:
            raise InputError("pattern is empty. Name a layer, as in [attention+moe], or leave it out.")
        layers, known = expand((*self.pattern, *self.mtp_pattern)), (*OWN_PARTS, *dict(self.parts))
        used = {name for layer in layers for name in layer}
        for name in sorted(used.difference(known)):
            entry = f"`{name}: {{kind: {name if name in KINDS else '...'}, ...}}`"
            raise InputError(
                f"the pattern names {name!r}, which is not in parts. {suggest_name(name, known)} Or add {entry} there."
            )
        for name in sorted(dict(self.parts).keys() - used):
            raise InputError(f"parts.{name} is in no layer. Name it in pattern, or leave it out.")
        if any("moe" in layer[:-1] for layer in layers):
            raise InputError("a layer of the pattern has a part after moe. Put moe last, and only once.")
        if len(expand(self.mtp_pattern)) > 1:
            raise InputError("mtp_pattern is one layer. Leave its * out, and set mtp_layers.")
        if "attention" in used:
            self._check_own_attention()
        elif extra := self._given(ATTENTION_ONLY):
            raise InputError(f"{', '.join(extra)} given, but no layer has attention. Set them in a part instead.")

    def _check_own_attention(self) -> None:
        if not self.heads:
            raise InputError("heads is required. Add it.")
        if not self.kv_lora_rank and (self.q_lora_rank or self.rope_dim):
            raise InputError("q_lora_rank and rope_dim belong to MLA. Set kv_lora_rank too, or set them to 0.")
        if not self.window and (self.window_kind, self.window_pattern) != ("sliding", "w"):
            raise InputError("window_kind and window_pattern need a window. Set window, or leave them out.")

    def _check_experts(self) -> None:
        if not 1 <= self.top_k <= self.experts:
            raise InputError(f"top_k = {self.top_k} of {self.experts} experts. Choose 1 to {self.experts}.")
        if not self.expert_width:
            raise InputError("expert_width is 0. Give the inner width of one expert.")
        if self.shared_width and not self.shared_experts:
            raise InputError("shared_width is given, but shared_experts is 0. Set both, or neither.")
        if self.experts % self.groups:
            raise InputError(
                f"groups = {self.groups} does not divide experts = {self.experts}. "
                + suggest_number(self.groups, divisors(self.experts))
            )
        least = -(-self.top_k * self.groups // self.experts)
        if not least <= self.top_groups <= self.groups:
            raise InputError(
                f"top_groups = {self.top_groups} cannot give top_k = {self.top_k} experts from {self.groups} groups of "
                f"{self.experts // self.groups}. Choose {least} to {self.groups}."
            )
        if not any("moe" in layer for layer in islice(cycle(expand(self.pattern)), self.layers)):
            raise InputError(f"none of the {self.layers} layers has moe. Name it in pattern, or give more layers.")
        if not self.moe_layer_ids:
            raise InputError(
                f"dense_layers = {self.dense_layers} leaves no MoE layer among layers = {self.layers}. "
                f"Choose dense_layers from 0 to {self.layers - 1}, or more layers."
            )

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def qk_dim(self) -> int:
        return self.head_dim or self.hidden // max(self.heads, 1)

    @property
    def v_dim(self) -> int:
        return self.v_head_dim or self.qk_dim

    @property
    def shared_total_width(self) -> int:
        return self.shared_experts * (self.shared_width or self.expert_width)

    @property
    def has_sinks(self) -> bool:
        return any(getattr(part, "sinks", False) for part in self.used_parts)

    @property
    def residual_width(self) -> int:
        """Of what passes from layer to layer."""
        return self.residual_streams * self.hidden

    @property
    def token_width(self) -> int:
        """At which tokens travel to their experts."""
        return self.latent_width or self.hidden

    @property
    def moe_layer_ids(self) -> tuple[int, ...]:
        return structure_of(self).moe_layer_ids

    @property
    def head_counts(self) -> tuple[Heads, ...]:
        return structure_of(self).head_counts

    @property
    def modules(self) -> frozenset[str]:
        """Of those that `recompute` and `cuda_graphs` can name only in some models."""
        return structure_of(self).modules | ({"mhc"} if self.residual_streams > 1 else set())

    @property
    def used_parts(self) -> tuple[Part, ...]:
        """Each once."""
        return tuple(part for _, part in structure_of(self).parts)

    @property
    def layer_windows(self) -> tuple[int, ...]:
        """Each layer's window; 0 for full attention."""
        pattern = self.window_pattern
        return tuple(self.window if pattern[layer % len(pattern)] == "w" else 0 for layer in range(self.layers))

    def decoder_layers(self) -> tuple[Layer, ...]:
        return structure_of(self).layers

    def mtp_layer(self) -> Layer:
        return structure_of(self).mtp_layer


def _read_part(name: str, part: Any) -> Part:
    if name in OWN_PARTS or not re.fullmatch(NAME, name):
        raise InputError(
            f"{name[:60]!r} cannot name a part. Use letters, digits and _, and none of {', '.join(OWN_PARTS)}."
        )
    if isinstance(part, Part):
        return part
    sizes = tidy_keys(part) if isinstance(part, Mapping) else {}
    if "kind" not in sizes:
        raise InputError(f"{name} has no kind. Write `{name}: {{kind: ..., ...}}`, with one of {', '.join(KINDS)}.")
    if (kind := str(sizes.pop("kind")).strip().lower()) not in KINDS:
        raise InputError(f"{name} needs a known kind, not {kind[:60]!r}. {suggest_name(kind, KINDS)}")
    if "hidden" in sizes:
        raise InputError(f"{name} has hidden, which belongs to the model. Leave it out.")
    return parse(KINDS[kind], sizes, name)


ATTENTION_ONLY = (
    *("heads", "kv_heads", "head_dim", "v_head_dim", "qk_norm", "output_gate", "sinks", "kv_lora_rank", "q_lora_rank"),
    *("head_gate", "rope_dim", "window", "window_kind", "window_pattern"),
)
_MOE_ONLY = (
    *("top_k", "expert_width", "shared_experts", "shared_width", "dense_layers", "moe_every", "dense_layer_ids"),
    *("groups", "top_groups", "score", "expert_bias", "latent_width", "zero_experts"),
)
