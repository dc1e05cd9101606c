"""A router with its routed and shared experts."""

from dataclasses import dataclass

from moesim.model import eager
from moesim.model.layers.mlp import Mlp, mlp_norm
from moesim.model.layers.permutes import chunk_sorts, sort_routed_tokens, token_permutes
from moesim.model.operators import Operator, Shard, activation, expert_linear, placed, residual_add, unfused
from moesim.model.tasks import BF16_BYTES, FP32_BYTES, Collective, Gemm, Memory, TokenExchange

# Even with its scoring and top-k fused, a router's auxiliary loss and counts are many tiny kernels.
ROUTER_LAUNCHES = 12


@dataclass(frozen=True)
class Moe:
    hidden: int
    experts: int
    top_k: int
    expert_width: int
    shared_width: int = 0
    """Of all shared experts together."""
    gated: bool = True
    expert_bias: bool = False
    name = "MoE"

    def operators(self, shard: Shard) -> list[Operator]:
        first = mlp_norm(shard, self.hidden)
        last = residual_add(shard.residual_tokens, self.hidden, inputs=3 if self.shared_width else 2)
        return [*placed([first], "main", "moe_router"), *self.mixture(shard), *placed([last], "tail", "moe")]

    def mixture(self, shard: Shard) -> list[Operator]:
        """Without the norm and the residual."""
        elements = shard.residual_tokens * self.hidden
        before, after = [sort_routed_tokens(shard.residual_tokens * self.top_k)], []
        if shard.sender_permutes:
            permute, *after = token_permutes(shard, (elements, 0), (elements * self.top_k, 0))
            before.append(permute)
        routed = placed(self._on_receiver(shard), "experts", "moe")
        if shard.exchanges_tokens:  # backward mirrors forward: the combine's gradient travels as a dispatch
            out, back = TokenExchange(self.hidden, shard.fp8_dispatch), TokenExchange(self.hidden, returns=True)
            routed.insert(0, Operator("dispatch", (out,), (back,), segment="dispatch", scope="moe"))
            if shard.gathers_tokens and shard.sums_in_fp32:
                out, back = out._replace(width=2 * self.hidden), back._replace(width=2 * self.hidden)
            routed.append(Operator("combine", (back,), (out,), segment="combine", scope="moe"))
        inner = placed(before, "main", "moe_preprocess") + self._shared_experts(shard) + routed
        inner += placed(after, "tail", "moe")
        return [self._router(shard), *(operator.within("moe") for operator in inner)]

    def _router(self, shard: Shard) -> Operator:
        tokens, hidden, experts = shard.residual_tokens, self.hidden, self.experts
        scores = gradients = Memory(6 * tokens * experts * FP32_BYTES, launches=ROUTER_LAUNCHES, eager=True)
        if "router" in shard.kernels.unfused:
            scores, gradients = (chain.over(tokens * experts) for chain in eager.ROUTER[:2])
        dtype, kept_bytes = ("fp32", FP32_BYTES) if shard.fp32_router_input else ("bf16", BF16_BYTES)
        widen = (Memory(tokens * hidden * (BF16_BYTES + FP32_BYTES), eager=True),) if shard.fp32_router_input else ()
        add_gradient = Memory(3 * tokens * hidden * BF16_BYTES, eager=True)
        # The ranks that share a sequence add up their scores and counts for the auxiliary loss.
        totals = (Collective("all_reduce", "tp", experts * FP32_BYTES),) * 2 if shard.tp > 1 else ()
        return Operator(
            "router",
            (*widen, Gemm(tokens, experts, hidden, dtype, "nt", FP32_BYTES), scores, *totals),
            (gradients, Gemm(tokens, hidden, experts, dtype, "nn", kept_bytes), *widen, add_gradient),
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
        shared = Mlp(self.hidden, self.shared_width, self.gated).projections(shard, "shared_experts", "shared expert")
        if not shard.fp8 and not shard.fp32_router_input:
            shared[0].saved_bytes = 0  # the router keeps the same tensor
        return placed(shared, "shared", "moe_router")

    def _on_receiver(self, shard: Shard) -> list[Operator]:
        """The experts, inside the steps that bring their rows into order and take them back."""
        operators, row = self._experts(shard), self.hidden * BF16_BYTES
        arrived = self.hidden * shard.arrivals_per_row  # elements for each row
        if shard.fp8 and shard.kernels.pads_fp8_rows and shard.kernels.experts != "fused":
            copy = Memory(0, 2 * row, launches=2)
            operators = [Operator("pad rows", (copy,), (copy,)), *operators, Operator("unpad rows", (copy,), (copy,))]
        if shard.receiver_permutes:
            first, last = (
                chunk_sorts(shard, self.hidden)
                if shard.sender_permutes
                else token_permutes(shard, (0, arrived), (0, self.hidden))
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

    def _experts(self, shard: Shard) -> list[Operator]:
        width, kernel = self.expert_width // shard.etp, shard.kernels.experts
        outer_casts, inner_casts = not shard.fp8_dispatch, kernel != "fused"
        inner = (2 if self.gated else 1) * width
        up = expert_linear(shard, "expert up", self.hidden, inner, outer_casts, inner_casts)
        down = expert_linear(shard, "expert down", width, self.hidden, inner_casts, outer_casts)
        act = self._activation(shard, width, inner)
        act.rerun_by, down.freed_by = ("moe_act",), ("moe_act",)
        if not self.expert_bias or kernel == "fused":
            return [up, act, down]
        forward, backward = (
            chain.over(0, self.hidden)._replace(expert_launches=launches)
            for chain, launches in zip(eager.EXPERT_BIAS[:2], eager.EXPERT_BIAS_LAUNCHES, strict=True)
        )
        return [up, act, down, Operator("expert bias", (forward,), (backward,))]

    def _activation(self, shard: Shard, width: int, inputs: int) -> Operator:
        kernel = shard.kernels.experts
        if kernel == "fused":  # the GEMMs' epilogues write its output, and in backward read its input
            forward, backward = (Memory(0, size * BF16_BYTES, launches=0) for size in (width, 2 * inputs - width))
            size = inputs * BF16_BYTES
            return Operator("activation", (forward,), (backward,), saved_row_bytes=size, scratch_row_bytes=size)
        if self.expert_bias and "activation" in shard.kernels.unfused:
            operator = unfused("activation", eager.CLAMPED_SWIGLU, 0, width)
        else:
            operator = activation(shard, self.gated, width, rows=1)
            if self.expert_bias:  # the fused kernel does not clamp
                clamps = unfused("clamps", eager.CLAMPS, 0, width)
                operator.forward, operator.backward = (
                    clamps.forward + operator.forward,
                    operator.backward + clamps.backward,
                )
                operator.saved_row_bytes += clamps.saved_row_bytes
        if kernel == "loop":
            operator.forward, operator.backward = (
                tuple(each._replace(launches=0, expert_launches=each.launches) for each in tasks)  # type: ignore[union-attr, call-arg]
                for tasks in (operator.forward, operator.backward)
            )
        return operator
