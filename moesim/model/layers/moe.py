"""A router with its routed and shared experts."""

from dataclasses import dataclass

from moesim.model.layers.mlp import Mlp, mlp_norm
from moesim.model.operators import Operator, Shard, activation, expert_linear, placed, residual_add
from moesim.model.tasks import BF16_BYTES, FP32_BYTES, Collective, Gemm, Memory, Task, TokenExchange

# Scoring, top-k, the auxiliary loss and the counts are many tiny kernels.
ROUTER_LAUNCHES = 12
SORT_LAUNCHES = 8
ROW_INDEX_BYTES = 44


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
        routed_tokens = shard.residual_tokens * self.top_k
        sort = Memory(8 * routed_tokens * FP32_BYTES, purpose="permute", launches=SORT_LAUNCHES)
        before = [Operator("sort routed tokens", (sort,), (), saved_bytes=routed_tokens * ROW_INDEX_BYTES)]
        after = []
        if shard.sender_permutes:
            size = (routed_tokens + shard.residual_tokens) * self.hidden * BF16_BYTES
            spread, total = Memory(size, access="gather", purpose="permute"), Memory(size, purpose="permute")
            before.append(Operator("permute", (spread,), (total,)))
            after.append(Operator("unpermute", (total,), (spread,)))
        routed = placed(self._routed_experts(shard), "experts", "moe")
        if shard.exchanges_tokens:  # backward mirrors forward: the combine's gradient travels as a dispatch
            out, back = TokenExchange(self.hidden, shard.fp8_dispatch), TokenExchange(self.hidden, returns=True)
            routed.insert(0, Operator("dispatch", (out,), (back,), segment="dispatch", scope="moe"))
            routed.append(Operator("combine", (back,), (out,), segment="combine", scope="moe"))
        inner = placed(before, "main", "moe_preprocess") + self._shared_experts(shard) + routed
        inner += placed(after, "tail", "moe")
        return [self._router(shard), *(operator.within("moe") for operator in inner)]

    def _router(self, shard: Shard) -> Operator:
        tokens, hidden, experts = shard.residual_tokens, self.hidden, self.experts
        scores = Memory(6 * tokens * experts * FP32_BYTES, launches=ROUTER_LAUNCHES)
        dtype, kept_bytes = ("fp32", FP32_BYTES) if shard.fp32_router_input else ("bf16", BF16_BYTES)
        widen = (Memory(tokens * hidden * (BF16_BYTES + FP32_BYTES)),) if shard.fp32_router_input else ()
        add_gradient = Memory(3 * tokens * hidden * BF16_BYTES)
        return Operator(
            "router",
            (*widen, Gemm(tokens, experts, hidden, dtype, "nt", FP32_BYTES), scores),
            (scores, Gemm(tokens, hidden, experts, dtype, "nn", kept_bytes), *widen, add_gradient),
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

    def _routed_experts(self, shard: Shard) -> list[Operator]:
        width, row = self.expert_width // shard.etp, self.hidden * BF16_BYTES
        casts = not shard.fp8_dispatch
        up = expert_linear(shard, "expert up", self.hidden, (2 if self.gated else 1) * width, casts, True)
        act = activation(shard, self.gated, width, rows=1)
        down = expert_linear(shard, "expert down", width, self.hidden, True, casts)
        act.rerun_by, down.freed_by = ("moe_act",), ("moe_act",)
        if self.expert_bias:  # the fused kernels take neither biases nor a clamp, so both are separate passes
            unfused = Memory(0, 2 * (2 * width * BF16_BYTES + row), purpose="bias", launches=6)
            act.forward, act.backward = (*act.forward, unfused), (*act.backward, unfused, unfused)
        inward: tuple[Task, ...] = ()
        outward: tuple[Task, ...] = ()
        if shard.receiver_permutes:
            inward = outward = (Memory(0, 2 * row, purpose="permute", launches=2),)
        if shard.etp > 1:
            inward = (Collective("all_gather", "etp", 0, row * shard.arrivals_per_row), *inward)
            outward += (Collective("reduce_scatter", "etp", 0, row * shard.arrivals_per_row),)
        arrange = Operator("group by expert", inward, outward)
        restore = Operator("group by rank", outward, inward, scratch_row_bytes=2 * row)
        return [arrange, up, act, down, restore]
