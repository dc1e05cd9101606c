"""Counts of Megatron-Core's unfused code, as far as it runs without a GPU and Transformer Engine."""

import typing
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import torch
from torch.utils._python_dispatch import _disable_current_modes

from .cuda_kernels import as_on_cuda, attention, one_rank_of
from .harness import Count, count
from .sizes import Sizes, activations, initialized


@contextmanager
def megatron(ep: int = 1):
    """One rank of an EP group, with no streams. Functions that Megatron would compile run operator by operator."""
    with patch.object(typing, "override", lambda method: method, create=True):  # new in Python 3.12
        from megatron.core import parallel_state
    streams = dict.fromkeys(("Stream", "stream", "current_stream"), MagicMock())
    with (
        one_rank_of(ep),
        as_on_cuda(),
        patch.multiple(torch.cuda, current_device=lambda: "cpu", **streams),
        torch.compiler.set_stance("force_eager"),
    ):
        parallel_state.initialize_model_parallel(expert_model_parallel_size=ep, create_gloo_process_groups=False)
        try:
            yield
        finally:
            parallel_state.destroy_model_parallel()


class Attention(torch.nn.Module):
    """Stands for Transformer Engine's fused attention."""

    def __init__(self, *_, **__):
        super().__init__()

    def forward(self, query, key, value, *_, **__):
        return attention(query, key, value).flatten(2)


def to_host(tensor, as_numpy=False, **_):
    return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor


def balance(router: torch.nn.Module, sizes: Sizes) -> None:
    """Route round robin, so that this rank receives as many tokens as it sends."""
    chosen = torch.arange(sizes.tokens * sizes.top_k).view(sizes.tokens, 1, -1) % sizes.experts
    scores, gating = torch.zeros(sizes.tokens, 1, sizes.experts).scatter(-1, chosen, 1.0), router.gating

    def balanced(x):
        logits = gating(x)
        with _disable_current_modes():
            logits.data.copy_(scores)
        return logits

    router.gating = balanced


def block(sizes: Sizes, mla: bool = False, ep: int = 1, **options) -> Count:
    """One MoE layer with every fusion off and a loop over experts. `options` are fields of `TransformerConfig`."""
    with megatron(ep):
        from megatron.core.models.common.embeddings import YarnRotaryEmbedding
        from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_submodules
        from megatron.core.transformer import MLATransformerConfig, TransformerConfig, TransformerLayer

        settings = {
            "num_layers": 1,
            "hidden_size": sizes.hidden,
            "num_attention_heads": sizes.heads,
            "num_moe_experts": sizes.experts,
            "moe_ffn_hidden_size": sizes.expert_width,
            "moe_router_topk": sizes.top_k,
            "moe_aux_loss_coeff": 0.001,
            "moe_token_dispatcher_type": "alltoall",
            "moe_grouped_gemm": False,
            "expert_model_parallel_size": ep,
            "normalization": "RMSNorm",
            "gated_linear_unit": True,
            "activation_func": torch.nn.functional.silu,
            "add_bias_linear": False,
            "hidden_dropout": 0.0,
            "attention_dropout": 0.0,
            "bf16": True,
            "params_dtype": torch.bfloat16,
            "use_cpu_initialization": True,
            "perform_initialization": False,
        } | options
        if mla:
            config = MLATransformerConfig(
                **settings,
                q_lora_rank=sizes.q_rank,
                kv_lora_rank=sizes.kv_rank,
                qk_head_dim=sizes.head_dim,
                v_head_dim=sizes.head_dim,
                qk_pos_emb_head_dim=sizes.rope_dim,
            )
        else:
            config = TransformerConfig(**settings, num_query_groups=sizes.kv_heads, kv_channels=sizes.head_dim)
        parts = get_gpt_layer_local_submodules(
            sizes.experts, moe_grouped_gemm=False, multi_latent_attention=mla, normalization="RMSNorm"
        )
        parts.self_attention.submodules.core_attention = Attention
        angles = torch.ones(sizes.tokens, 1, 1, sizes.rope_dim if mla else sizes.head_dim)
        with (
            patch.object(YarnRotaryEmbedding, "forward", return_value=(angles, 1.0)),  # its cache is on the GPU
            patch("megatron.core.transformer.multi_latent_attention.QuantizedTensor", ()),
            patch("megatron.core.transformer.moe.token_dispatcher.maybe_move_tensor_to_cpu", to_host),
        ):
            layer = initialized(TransformerLayer(config, parts))
            balance(layer.mlp.router, sizes)
            return count(
                partial(layer, rotary_pos_emb=None if mla else angles), activations(sizes.tokens, 1, sizes.hidden)
            )


def expert_bias(sizes: Sizes, probabilities: torch.dtype = torch.bfloat16) -> Count:
    """The bias that `TEGroupedMLP` adds after its second GEMM, whatever is fused."""
    with megatron():
        from megatron.core.transformer.moe.experts import TEGroupedMLP

        rows = sizes.tokens * sizes.top_k
        biases = [torch.nn.Parameter(activations(sizes.hidden)) for _ in range(sizes.experts)]
        loads = [rows // sizes.experts] * sizes.experts
        return count(
            lambda x, weights: TEGroupedMLP._apply_bias(SimpleNamespace(), x, biases, loads, weights),
            activations(rows, sizes.hidden),
            activations(rows, 1).to(probabilities),
        )


def expert_clamp(sizes: Sizes) -> Count:
    """gpt-oss's activation. Sites in `weighted_bias_quick_geglu_impl` are its clamps; Megatron compiles the rest."""
    with megatron():
        from megatron.core.fusions.fused_bias_geglu import weighted_bias_quick_geglu_impl

        rows = sizes.tokens * sizes.top_k
        return count(
            lambda x, weights: weighted_bias_quick_geglu_impl(x, None, weights, linear_offset=1.0, clamp_value=7.0),
            activations(rows, 2 * sizes.expert_width),
            activations(rows, 1),
        )


def loss(sizes: Sizes) -> Count:
    """The unfused cross-entropy, from BF16 logits."""
    with megatron():
        from megatron.core.tensor_parallel import vocab_parallel_cross_entropy

        labels = sizes.labels()[:, None]
        return count(lambda x: vocab_parallel_cross_entropy(x, labels), activations(sizes.tokens, 1, sizes.vocab))
