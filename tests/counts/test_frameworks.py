"""What the frameworks' own code launches and keeps. torchtitan and Megatron are skipped where not installed."""

import pytest

from . import megatron_layers, torchtitan_layers, transformers_layers
from .sizes import Sizes
from .totals import needs

SIZES = Sizes(tokens=32, hidden=256, heads=4, experts=16, top_k=4, expert_width=64)
ROUTED_BYTES = SIZES.top_k * SIZES.hidden_bytes
needs_torchtitan, needs_megatron = needs("torchtitan", "0.5"), needs("megatron_core", "0.21")


@pytest.mark.parametrize(
    ("layers", "passes", "peak"),
    [
        (transformers_layers, 18, 6),
        pytest.param(torchtitan_layers, 18, 6, marks=needs_torchtitan),
        pytest.param(megatron_layers, 26, 3, marks=needs_megatron),
    ],
)
def test_a_plain_loss_keeps_fp32_logits(layers, passes, peak):
    counted = layers.loss(SIZES)
    in_logits = [
        size / SIZES.logits_bytes for size in (counted.moved_bytes(), counted.saved_bytes(), counted.peak_bytes)
    ]
    assert in_logits == pytest.approx([passes, 2, peak], abs=0.1)


@needs_torchtitan
def test_a_chunked_loss_keeps_only_the_gradient_of_its_input():
    plain, chunked = torchtitan_layers.loss(SIZES), torchtitan_layers.loss(SIZES, chunks=8)
    assert chunked.flops() == plain.flops()
    assert chunked.saved_bytes() == SIZES.hidden_bytes
    assert chunked.peak_bytes < plain.peak_bytes / 6


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "gpt_oss"])
def test_a_loop_over_experts_does_the_arithmetic_of_grouped_gemms(family):
    loop, grouped = (transformers_layers.block(family, SIZES, kernel, "eager") for kernel in ("eager", "grouped_mm"))
    assert grouped.flops(kind="grouped_gemm") == 3 * 6 * SIZES.tokens * SIZES.top_k * SIZES.hidden * SIZES.expert_width
    assert (loop.flops(), loop.launches(kind="grouped_gemm")) == (grouped.flops(), 0)


@needs_torchtitan
@pytest.mark.parametrize(("family", "ep", "kept"), [("qwen3-moe", 1, 1), ("qwen3-moe", 4, 2), ("deepseek-v3", 4, 2)])
def test_torchtitan_reruns_one_grouped_gemm_and_no_all_to_all(family, ep, kept):
    counted = torchtitan_layers.block(family, SIZES, "default", ep)
    assert [kernel.kind for kernel in counted.select("recompute") if kernel.kind != "memory"] == ["grouped_gemm"]
    assert [storage.size_bytes for storage in counted.saved].count(ROUTED_BYTES) == kept


@needs_torchtitan
def test_full_recomputation_keeps_the_input_and_reruns_every_gemm():
    counted = torchtitan_layers.block("qwen3", SIZES, "full")
    assert counted.saved_bytes() == SIZES.hidden_bytes
    assert counted.flops("recompute") == counted.flops("forward") > 0


@needs_megatron
@pytest.mark.parametrize("mla", [False, True])
def test_megatron_regroups_routed_tokens_on_each_side_of_its_experts(mla):
    counted = megatron_layers.block(SIZES, mla, ep=4)
    assert counted.moved_bytes("forward", site="sort_chunks") == pytest.approx(4 * ROUTED_BYTES, rel=0.01)
    assert counted.launches("backward", "collective") == 3  # tokens twice, and their weights


@needs_megatron
def test_megatron_adds_expert_biases_and_clamps_outside_its_fused_kernels():
    assert megatron_layers.expert_bias(SIZES).launches("forward") == 2 * SIZES.experts + 1
    clamps = megatron_layers.expert_clamp(SIZES).moved_bytes("forward", site="geglu_impl")
    assert clamps == 8 * ROUTED_BYTES * SIZES.expert_width // SIZES.hidden
