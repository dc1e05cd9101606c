"""A decoder's sizes, and the mechanisms that each of its layers holds."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from moesim.base.errors import InputError, divisors, suggest_number
from moesim.base.schema import AnyCase, Count, CountOrZero, Record
from moesim.model.layers.attention import GroupedAttention
from moesim.model.layers.latent_attention import LatentAttention
from moesim.model.layers.mlp import Mlp
from moesim.model.layers.moe import Moe
from moesim.model.operators import Mechanism

MAX_LAYERS = 1024
MAX_EXPERTS = 16384


Layer = tuple[Mechanism, ...]


class Model(Record):
    name: str = Field("custom", description="Shown in reports.")
    layers: Count = Field(le=MAX_LAYERS, description="Decoder layers, without MTP.")
    hidden: Count = Field(le=2**18, description="Width of the residual stream.")
    vocab: Count = Field(le=2**24, description="Rows of the embedding.")
    tied_embeddings: bool = Field(False, description="The output head shares the embedding's weights.")
    mtp_layers: CountOrZero = Field(0, le=8, description="Multi-token prediction layers.")

    heads: Count = Field(le=4096, description="Query heads.")
    kv_heads: CountOrZero = Field(0, description="Key and value heads; 0 for as many as `heads`.")
    head_dim: CountOrZero = Field(0, le=2**16, description="Query and key width of a head; 0 for `hidden / heads`.")
    v_head_dim: CountOrZero = Field(0, le=2**16, description="Value width of a head; 0 for `head_dim`.")
    qk_norm: bool = Field(False, description="Queries and keys are normalised.")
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
    shared_experts: CountOrZero = Field(0, le=1024, description="Experts that every token uses.")
    shared_width: CountOrZero = Field(0, le=2**22, description="Inner width of each; 0 for `expert_width`.")
    dense_layers: CountOrZero = Field(0, description="Dense layers before the first MoE layer.")
    moe_every: Count = Field(1, description="From there on, every n-th layer is MoE.")
    dense_layer_ids: tuple[CountOrZero, ...] = Field((), description="Further layers that stay dense, from 0.")
    groups: Count = Field(1, description="Equal groups of experts, for a group- or node-limited router.")
    top_groups: Count = Field(1, description="Groups that one token may use.")
    score: Annotated[Literal["softmax", "sigmoid"], AnyCase] = Field("softmax", description="The router's scores.")
    assumptions: tuple[str, ...] = Field((), exclude=True, description="What was assumed in reading a config.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        self._check_attention()
        if self.experts:
            self._check_experts()
        elif extra := [name for name in _MOE_ONLY if getattr(self, name) != Model.model_fields[name].default]:
            raise InputError(f"{', '.join(extra)} given, but experts is 0. Set experts, or use `upcycle`.")
        if not self.dense_width and len(self.moe_layer_ids) < self.layers:
            raise InputError("the model has dense layers, but dense_width is 0. Give their MLP's inner width.")
        return self

    def _check_attention(self) -> None:
        if not self.head_dim and self.hidden % self.heads:
            raise InputError(
                f"heads = {self.heads} does not divide hidden = {self.hidden}. Set head_dim, or change heads. "
                + suggest_number(self.heads, divisors(self.hidden))
            )
        if self.heads % self.key_heads:
            raise InputError(
                f"kv_heads = {self.kv_heads} does not divide heads = {self.heads}. "
                + suggest_number(self.kv_heads, divisors(self.heads))
            )
        if not self.kv_lora_rank and (self.q_lora_rank or self.rope_dim):
            raise InputError("q_lora_rank and rope_dim belong to MLA. Set kv_lora_rank too, or set them to 0.")
        if self.kv_lora_rank and self.key_heads != self.heads:
            raise InputError(f"MLA has a key for every head, not kv_heads = {self.kv_heads}. Leave kv_heads out.")
        if self.rope_dim >= self.qk_dim:
            raise InputError(f"rope_dim = {self.rope_dim} is part of head_dim = {self.qk_dim}. Make it smaller.")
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
        return self.head_dim or self.hidden // self.heads

    @property
    def v_dim(self) -> int:
        return self.v_head_dim or self.qk_dim

    @property
    def shared_total_width(self) -> int:
        return self.shared_experts * (self.shared_width or self.expert_width)

    @property
    def moe_layer_ids(self) -> tuple[int, ...]:
        candidates = range(self.dense_layers, self.layers, self.moe_every) if self.experts else ()
        return tuple(layer for layer in candidates if layer not in self.dense_layer_ids)

    @property
    def layer_windows(self) -> tuple[int, ...]:
        """Each layer's window; 0 for full attention."""
        pattern = self.window_pattern
        return tuple(self.window if pattern[layer % len(pattern)] == "w" else 0 for layer in range(self.layers))

    def decoder_layers(self) -> tuple[Layer, ...]:
        mixers = {window: self._mixer(window) for window in set(self.layer_windows)}
        dense, moe_ids = Mlp(self.hidden, self.dense_width, self.gated), set(self.moe_layer_ids)
        sizes = (self.hidden, self.experts, self.top_k, self.expert_width, self.shared_total_width)
        moe = Moe(*sizes, self.gated, self.expert_bias)
        return tuple((mixers[window], moe if at in moe_ids else dense) for at, window in enumerate(self.layer_windows))

    def _mixer(self, window: int) -> Mechanism:
        sizes = (self.hidden, self.heads, self.key_heads, self.qk_dim, self.v_dim, window)
        chunked = bool(window) and self.window_kind == "chunked"
        if not self.kv_lora_rank:
            return GroupedAttention(*sizes, chunked, self.qk_norm)
        return LatentAttention(
            *sizes, chunked, kv_rank=self.kv_lora_rank, q_rank=self.q_lora_rank, rope_dim=self.rope_dim
        )


_MOE_ONLY = (
    *("top_k", "expert_width", "shared_experts", "shared_width", "dense_layers", "moe_every", "dense_layer_ids"),
    *("groups", "top_groups", "score", "expert_bias"),
)
