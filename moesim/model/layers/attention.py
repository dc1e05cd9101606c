"""The operators of the attention half of a layer: MHA, GQA and MLA, full or windowed."""

from moesim.model.architecture import Model
from moesim.model.kernels import BF16_BYTES, FP32_BYTES, Attention, Kernel, Memory, Transfer
from moesim.model.operators import FP8_SAVED_BYTES, Operator, Shard, linear, norm, residual_add


def attention_operators(model: Model, shard: Shard, windowed: bool) -> list[Operator]:
    first = norm("attention norm", shard.residual_tokens, model.hidden)
    first.rerun_by = ("layernorm",)
    projections = _latent_projections(model, shard) if model.kv_lora_rank else _grouped_projections(model, shard)
    projections[0].freed_by += ("layernorm",)
    output = linear(shard, "attention output", model.heads * model.v_dim, model.hidden, "row")
    core, kept_output = _core(model, shard, windowed)
    if (shard.cp == 1 or shard.cp_ring) and (not shard.fp8 or shard.fp8_saves):
        output.saved_bytes = 0  # it shares the tensor that attention keeps
    return [first, *projections, core, kept_output, output, residual_add(shard.residual_tokens, model.hidden)]


def _local_heads(model: Model, shard: Shard) -> tuple[int, int]:
    return model.heads // shard.tp, max(model.key_heads // shard.tp, 1)


def _rope(moved_bytes: float, launches: int) -> Operator:
    kernel = Memory(moved_bytes, launches=launches)
    return Operator("rotary embedding", (kernel,), (kernel,))


def _grouped_projections(model: Model, shard: Shard) -> list[Operator]:
    heads, kv_heads = _local_heads(model, shard)
    rotated = (heads + kv_heads) * model.qk_dim
    operators = [linear(shard, "qkv projection", model.hidden, (rotated + kv_heads * model.v_dim) * shard.tp, "column")]
    if model.qk_norm:
        operators += [norm("q norm", shard.tokens, heads * model.qk_dim, model.qk_dim)]
        operators += [norm("k norm", shard.tokens, kv_heads * model.qk_dim, model.qk_dim)]
    return [*operators, _rope(2 * shard.tokens * rotated * BF16_BYTES, launches=4)]


def _latent_projections(model: Model, shard: Shard) -> list[Operator]:
    heads, _ = _local_heads(model, shard)
    key_value = model.qk_dim - model.rope_dim + model.v_dim
    latents = model.q_lora_rank + model.kv_lora_rank + model.rope_dim
    down = [linear(shard, "latent projection", model.hidden, latents, None)]
    down += [
        norm("latent norm", shard.residual_tokens, rank) for rank in (model.q_lora_rank, model.kv_lora_rank) if rank
    ]
    # Keys are assembled from their two parts, and values split off; queries are rotated in place.
    assembled = heads * (key_value + model.qk_dim + model.v_dim + 2 * model.rope_dim)
    up = [
        linear(shard, "q up projection", model.q_lora_rank or model.hidden, model.heads * model.qk_dim, "column"),
        linear(shard, "kv up projection", model.kv_lora_rank, model.heads * key_value, "column"),
        _rope(shard.tokens * assembled * BF16_BYTES, launches=6),
    ]
    for operator in up:
        operator.rerun_by = ("mla_up_proj",)
    return down + up


def _core(model: Model, shard: Shard, windowed: bool) -> tuple[Operator, Operator]:
    """Attention itself, which keeps its inputs, and the output that it keeps too."""
    heads, kv_heads = _local_heads(model, shard)
    query, output = (shard.tokens * heads * width * BF16_BYTES for width in (model.qk_dim, model.v_dim))
    key_value = shard.tokens * kv_heads * (model.qk_dim + model.v_dim) * BF16_BYTES
    ring, split = (shard.cp, 1) if shard.cp_ring else (1, shard.cp)
    kernel = Attention(
        *(shard.micro_batch, shard.seq_len, heads // split, kv_heads // split, model.qk_dim, model.v_dim),
        window=model.window if windowed else 0,
        chunked=windowed and model.window_kind == "chunked",
        ring=ring,
    )
    forward: tuple[Kernel, ...] = (kernel,)
    backward: tuple[Kernel, ...] = (kernel._replace(backward=True),)
    if ring > 1:  # keys circle the ring, in backward with their gradients; partial results are merged at each turn
        forward += (Transfer("sendrecv", "cp", (ring - 1) * key_value, overlapped=True),)
        forward += (Memory(3 * ring * output, launches=3 * ring),)
        backward += (Transfer("sendrecv", "cp", (2 * ring - 1) * key_value, overlapped=True),)
        backward += (Memory(3 * ring * (query + key_value), launches=3 * ring),)
    elif split > 1:
        exchange = query + key_value + output
        swap = (Transfer("alltoall", "cp", exchange), Memory(2 * exchange, launches=8))
        forward, backward = forward + swap, backward + swap
    core = Operator("attention", forward, backward, saved_bytes=query + key_value, rerun_by=("core_attn",))
    core.freed_by, core.scratch_bytes = ("mla_up_proj",), query + key_value
    kept = output / BF16_BYTES * FP8_SAVED_BYTES if shard.fp8 and shard.fp8_saves else output
    statistics = shard.tokens * heads * FP32_BYTES
    return core, Operator("attention result", (), (), saved_bytes=kept + statistics)
