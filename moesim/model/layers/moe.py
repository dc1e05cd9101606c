"""A router with its routed and shared experts."""

from dataclasses import replace
from typing import ClassVar

from moesim.model import eager
from moesim.model.layers.mlp import Mlp, mlp_norm
from moesim.model.layers.part import Part
from moesim.model.layers.permutes import (
    chunk_sorts,
    loop_permutes,
    permutes_in_loop,
    sort_routed_tokens,
    token_permutes,
)
from moesim.model.operators import (
    Operator,
    Shard,
    activation,
    adds,
    chained,
    expert_linear,
    for_each_expert,
    gating,
    linear,
    placed,
    residual_add,
    unfused,
)
from moesim.model.tasks import BF16_BYTES, FP32_BYTES, Collective, Gemm, Memory, TokenExchange

# Even with its scoring and top-k fused, a router's auxiliary loss and counts are many tiny kernels.
ROUTER_LAUNCHES = 12


class Moe(Part):
    """Made from the model's own fields, since its routing and placement hold for every layer."""

    kind: ClassVar[str] = "moe"
    modules: ClassVar[tuple[str, ...]] = ("moe", "moe_act", "moe_router", "moe_preprocess", "shared_experts")
    experts: int
    top_k: int
    expert_width: int
    shared_width: int = 0
    """Of all shared experts together."""
    gated: bool = True
    expert_bias: bool = False
    latent_width: int = 0
    zero_experts: int = 0

    @property
    def name(self) -> str:
        return "MoE"

    @property
    def token_width(self) -> int:
        return self.latent_width or self.hidden

    def operators(self, shard: Shard) -> list[Operator]:
        first = mlp_norm(shard, self.hidden)
        last = residual_add(shard.residual_tokens, self.hidden, inputs=3 if self.shared_width else 2)
        return [*placed([first], "main", "moe_router"), *self.mixture(shard), *placed([last], "tail", "moe")]

    def mixture(self, shard: Shard) -> list[Operator]:
        """Without the norm and the residual."""
        elements = shard.residual_tokens * self.token_width
        before, after = [sort_routed_tokens(shard, shard.residual_tokens * self.top_k)], []
        if permutes_in_loop(shard):
            before = []
        elif shard.sender_permutes:
            permute, *after = token_permutes(shard, (elements, 0), (elements * self.top_k, 0))
            before.append(permute)
        if self.latent_width:
            before.insert(0, linear(shard, "latent down", self.hidden, self.latent_width, None))
            after.append(linear(shard, "latent up", self.latent_width, self.hidden, None))
        if self.zero_experts:  # a token's own input, weighted, stands in for those of its experts that compute nothing
            after.append(gating("zero experts", shard.residual_tokens * self.hidden, gate_share=0))
        routed = placed(self._on_receiver(shard), "experts", "moe")
        if shard.exchanges_tokens:  # backward mirrors forward: the combine's gradient travels as a dispatch
            out, back = (
                TokenExchange(self.token_width, shard.fp8_dispatch),
                TokenExchange(self.token_width, returns=True),
            )
            routed.insert(0, Operator("dispatch", (out,), (back,), segment="dispatch", scope="moe"))
            if shard.gathers_tokens and shard.sums_in_fp32:
                out, back = out._replace(width=2 * self.token_width), back._replace(width=2 * self.token_width)
            routed.append(Operator("combine", (back,), (out,), segment="combine", scope="moe"))
        inner = placed(before, "main", "moe_preprocess") + self._shared_experts(shard) + routed
        inner += placed(after, "tail", "moe")
        return [self._router(shard), *(operator.within("moe") for operator in inner)]

    def _router(self, shard: Shard) -> Operator:
        tokens, hidden, experts = shard.residual_tokens, self.hidden, self.experts + self.zero_experts
        scores = gradients = Memory(6 * tokens * experts * FP32_BYTES, launches=ROUTER_LAUNCHES, eager=True)
        if "router" in shard.kernels.unfused:
            counts = eager.MOE[shard.kernels.moe_style].router
            scores, gradients = (chain.over(tokens * experts) for chain in counts[:2])
        dtype, kept_bytes = ("fp32", FP32_BYTES) if shard.fp32_router_input else ("bf16", BF16_BYTES)
        widen = (Memory(tokens * hidden * (BF16_BYTES + FP32_BYTES), eager=True),) if shard.fp32_router_input else ()
        # The ranks that share a sequence add up their scores and counts for the auxiliary loss.
        totals = (Collective("all_reduce", "tp", experts * FP32_BYTES),) * 2 if shard.tp > 1 else ()
        return Operator(
            "router",
            (*widen, Gemm(tokens, experts, hidden, dtype, "nt", FP32_BYTES), scores, *totals),
            (gradients, Gemm(tokens, hidden, experts, dtype, "nn", kept_bytes), *widen, *adds(1, tokens * hidden)),
            (Gemm(experts, hidden, tokens, dtype, "tn", shard.grad_bytes),),
            parameters=hidden * experts,
            saved_bytes=tokens * (hidden * kept_bytes + experts * FP32_BYTES),
            scope="moe_router",
            rerun_by=("moe",),
            freed_by=("layernorm",),
        )

    def _shared_experts(self, shard: Shard) -> list[Operator]:
        if not self.shared_width:
            return []
        mlp = Mlp.model_construct(hidden=self.hidden, width=self.shared_width, gated=self.gated)
        shared = mlp.projections(shard, "shared_experts", "shared expert")
        if not shard.fp8 and not shard.fp32_router_input:
            shared[0].saved_bytes = 0  # the router keeps the same tensor
        return placed(shared, "shared", "moe_router")

    def _on_receiver(self, shard: Shard) -> list[Operator]:
        """The experts, inside the steps that bring their rows into order and take them back."""
        operators = self._loop(shard) if permutes_in_loop(shard) else self._experts(shard)
        row = self.token_width * BF16_BYTES
        arrived = self.token_width * shard.arrivals_per_row  # elements for each row
        if shard.fp8 and shard.kernels.pads_fp8_rows and shard.kernels.experts != "fused":
            copy = Memory(0, 2 * row, launches=2)
            operators = [Operator("pad rows", (copy,), (copy,)), *operators, Operator("unpad rows", (copy,), (copy,))]
        if shard.receiver_permutes:
            first, last = (
                chunk_sorts(shard, self.token_width)
                if shard.sender_permutes
                else token_permutes(shard, (0, arrived), (0, self.token_width))
            )
            operators = [first, *operators, last]
        sum_bytes = FP32_BYTES if shard.sums_in_fp32 else BF16_BYTES
        if shard.sums_in_fp32 and (shard.gathers_tokens or shard.etp > 1):
            widen = Memory(0, arrived * (BF16_BYTES + FP32_BYTES), eager=True)
            operators.append(Operator("widen outputs", (widen,), (widen,)))
        if shard.etp > 1:
            gather, scatter = (
                [(Collective(op, "etp", 0, arrived * size),) for size in (BF16_BYTES, sum_bytes)]
                for op in ("all_gather", "reduce_scatter")
            )
            operators.insert(0, Operator("gather rows", gather[0], scatter[0]))
            operators.append(Operator("sum rows", scatter[1], gather[1]))
        operators[-1].scratch_row_bytes += row + max(row, arrived * sum_bytes)
        return operators

    def _loop(self, shard: Shard) -> list[Operator]:
        kind = "biased" if self.expert_bias else "stacked" if shard.sliced_experts else "modules"
        before, after = loop_permutes(shard, self.token_width, self.top_k, eager.LOOP_SYNCS[kind])
        return [*before, *self._experts(shard), *after]

    def _experts(self, shard: Shard) -> list[Operator]:
        width, kernel = self.expert_width // shard.etp, shard.kernels.experts
        outer_casts, inner_casts = not shard.fp8_dispatch, kernel != "fused"
        inner = (2 if self.gated else 1) * width
        separate = self.gated and not self.expert_bias and "experts" in shard.kernels.separate_projections
        up = expert_linear(shard, "expert up", self.token_width, inner, outer_casts, inner_casts, 2 if separate else 1)
        down = expert_linear(shard, "expert down", width, self.token_width, inner_casts, outer_casts)
        act = self._activation(shard, width, separate)
        act.rerun_by, down.freed_by = ("moe_act",), ("moe_act",)
        operators = [up, act, down]
        if kernel == "loop":
            act.forward, act.backward, up.backward = map(for_each_expert, (act.forward, act.backward, up.backward))
            if not permutes_in_loop(shard):
                operators.append(unfused("join experts", eager.COPY, 0, self.token_width))
        if self.expert_bias and kernel != "fused":
            if shard.kernels.moe_style == "chunks":
                operators.append(unfused("expert bias", eager.WEIGHTED_BIAS, 0, self.token_width))
            else:
                bias = eager.LOOP_BIAS if permutes_in_loop(shard) else eager.GATHERED_BIAS
                operators.append(unfused("expert bias", bias, 0, inner + self.token_width))
        return operators

    def _activation(self, shard: Shard, width: int, separate: bool) -> Operator:
        weighted = shard.kernels.moe_style == "chunks"
        if self.expert_bias:
            counts = eager.CLAMPED_SWIGLU
        elif weighted:
            counts = eager.WEIGHTED_SWIGLU
        else:
            counts = eager.SWIGLU if separate else eager.JOINED_SWIGLU
        operator = activation(shard, self.gated, width, counts, rows=1)
        if shard.kernels.experts == "fused":  # the GEMMs' epilogues write its output, and in backward read its input
            output, inputs = width * BF16_BYTES, (2 if self.gated else 1) * width * BF16_BYTES
            forward, backward = (Memory(0, size, launches=0) for size in (output, 2 * inputs - output))
            alone = (Memory(0, inputs + output),)
            return replace(
                operator, forward=(forward,), backward=(backward,), saved_row_bytes=inputs, forward_alone=alone
            )
        if self.expert_bias and weighted and "activation" not in shard.kernels.unfused:
            return chained(unfused("activation", eager.CLAMPS, 0, width), operator)
        return operator
