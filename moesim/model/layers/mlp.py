"""The operators of the second half of a layer: a dense MLP, or a router with its experts."""

from moesim.model.architecture import Model
from moesim.model.kernels import BF16_BYTES, FP32_BYTES, Gemm, Kernel, Memory, Transfer
from moesim.model.operators import Operator, Segment, Shard, activation, expert_linear, linear

# Scoring, top-k, the auxiliary loss and the counts are many tiny kernels.
ROUTER_LAUNCHES = 12
SORT_LAUNCHES = 8
ROW_INDEX_BYTES = 44


def mlp_operators(model: Model, shard: Shard, width: int, module: str, name: str) -> list[Operator]:
    up = linear(shard, f"{name} up", model.hidden, (2 if model.gated else 1) * width, "column")
    act = activation(shard, model.gated, -(-width // shard.tp), tokens=shard.tokens)
    down = linear(shard, f"{name} down", width, model.hidden, "row")
    up.rerun_by, up.freed_by = (module,), ("layernorm",)
    return [up, act.within(module), down.within(module)]


def moe_operators(model: Model, shard: Shard) -> list[Operator]:
    router = _router(model, shard)
    router.rerun_by, router.freed_by = ("moe",), ("layernorm",)
    rest = _place(_experts(model, shard), "experts", "moe")
    if model.shared_experts:
        shared = mlp_operators(model, shard, model.shared_total_width, "shared_experts", "shared expert")
        shared[0].saved_bytes *= shard.fp8 or shard.fp32_router_input  # or else it is the router's input
        rest = _place(shared, "shared", "moe_router") + rest
    sort = Memory(8 * shard.residual_tokens * model.top_k * FP32_BYTES, purpose="permute", launches=SORT_LAUNCHES)
    before = [Operator("sort picks", (sort,), (), saved_bytes=shard.residual_tokens * model.top_k * ROW_INDEX_BYTES)]
    if shard.sender_permutes:
        size = shard.residual_tokens * (model.top_k + 1) * model.hidden * BF16_BYTES
        spread, total = Memory(size, access="gather", purpose="permute"), Memory(size, purpose="permute")
        before.append(Operator("permute", (spread,), (total,)))
        rest += _place([Operator("unpermute", (total,), (spread,))], "tail", "moe")
    inner = _place(before, "main", "moe_preprocess") + rest
    return [router, *(operator.within("moe") for operator in inner)]


def _place(operators: list[Operator], segment: Segment, scope: str) -> list[Operator]:
    for operator in operators:
        operator.segment, operator.scope = segment, scope
    return operators


def _router(model: Model, shard: Shard) -> Operator:
    tokens, hidden, experts = shard.residual_tokens, model.hidden, model.experts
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
    )


def _experts(model: Model, shard: Shard) -> list[Operator]:
    width, row = model.expert_width // shard.etp, model.hidden * BF16_BYTES
    arrives_cast = shard.fp8 and shard.fp8_dispatch
    up = expert_linear(shard, "expert up", model.hidden, (2 if model.gated else 1) * width, not arrives_cast, True)
    act = activation(shard, model.gated, width, rows=1)
    down = expert_linear(shard, "expert down", width, model.hidden, True, not arrives_cast)
    act.rerun_by, down.freed_by = ("moe_act",), ("moe_act",)
    if model.expert_bias:  # the fused kernels take neither biases nor a clamp, so both are separate passes
        unfused = Memory(0, 2 * (2 * width * BF16_BYTES + row), purpose="bias", launches=6)
        act.forward, act.backward = (*act.forward, unfused), (*act.backward, unfused, unfused)
    inward: tuple[Kernel, ...] = ()
    outward: tuple[Kernel, ...] = ()
    if shard.receiver_permutes:
        inward = outward = (Memory(0, 2 * row, purpose="permute", launches=2),)
    if shard.etp > 1:
        inward = (Transfer("all_gather", "etp", 0, row * shard.arrivals_per_row), *inward)
        outward += (Transfer("reduce_scatter", "etp", 0, row * shard.arrivals_per_row),)
    arrange = Operator("group by expert", inward, outward)
    restore = Operator("group by rank", outward, inward, scratch_row_bytes=2 * row)
    return [arrange, up, act, down, restore]
