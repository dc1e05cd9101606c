"""Counts of transformers' own decoder layers and loss."""

import importlib

import torch
import transformers
from transformers.loss.loss_utils import ForCausalLMLoss

from .cuda_kernels import as_on_cuda
from .harness import Count, count
from .sizes import Sizes, activations, initialized
from .totals import model_of

CLASS_PREFIXES = {
    "qwen3": "Qwen3",
    "qwen3_moe": "Qwen3Moe",
    "mixtral": "Mixtral",
    "gpt_oss": "GptOss",
    "glm4_moe": "Glm4Moe",
}

EXPERT_COUNTS = {"qwen3_moe": "num_experts", "glm4_moe": "n_routed_experts"}


def model(family: str, sizes: Sizes) -> dict:
    """moesim's description of what `block` counts."""
    more = {"gpt_oss": {"expert_bias": True}, "glm4_moe": {"shared_experts": 1}}.get(family, {})
    return model_of(sizes, "dense" if family == "qwen3" else "moe", qk_norm="qwen3" in family, **more)


def block(family: str, sizes: Sizes, experts: str = "grouped_mm", attention: str = "sdpa", adapt=None) -> Count:
    """One decoder layer, which `adapt` may change. `experts` is `eager`, the Python loop, or `grouped_mm`."""
    prefix = CLASS_PREFIXES[family]
    code = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    config = getattr(transformers, f"{prefix}Config")(
        num_hidden_layers=1,
        hidden_size=sizes.hidden,
        num_attention_heads=sizes.heads,
        num_key_value_heads=sizes.kv_heads,
        head_dim=sizes.head_dim,
        intermediate_size=sizes.dense_width if family == "qwen3" else sizes.expert_width,
        moe_intermediate_size=sizes.expert_width,
        **{EXPERT_COUNTS.get(family, "num_local_experts"): sizes.experts},
        **({"first_k_dense_replace": 0, "partial_rotary_factor": 1.0} if family == "glm4_moe" else {}),
        num_experts_per_tok=sizes.top_k,
        norm_topk_prob=True,
        attn_implementation=attention,
        experts_implementation=experts,
    )
    layer = initialized(getattr(code, f"{prefix}DecoderLayer")(config, 0))
    for name, parameter in layer.named_parameters():
        if name.endswith("bias"):  # so that every expert gets tokens
            parameter.data.zero_()
    if adapt:
        adapt(layer)
    hidden = activations(1, sizes.tokens, sizes.hidden)
    angles = getattr(code, f"{prefix}RotaryEmbedding")(config)(hidden, torch.arange(sizes.tokens)[None])
    with as_on_cuda():
        return count(lambda x: layer(x, position_embeddings=angles, attention_mask=None), hidden)


def eager_attention(family: str, sizes: Sizes, sequences: int) -> Count:
    """From queries, keys and values to the output, under a mask."""
    code = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    module = torch.nn.Module()
    module.num_key_value_groups = sizes.heads // sizes.kv_heads
    module.sinks = torch.nn.Parameter(activations(sizes.heads))
    heads = (sizes.heads, sizes.kv_heads, sizes.kv_heads)
    inputs = (activations(sequences, number, sizes.tokens, sizes.head_dim) for number in heads)
    mask = activations(sequences, 1, sizes.tokens, sizes.tokens)
    return count(lambda *qkv: code.eager_attention_forward(module, *qkv, mask, 0.125)[0], *inputs)


def loss(sizes: Sizes) -> Count:
    """The output head and its loss."""
    head, labels = initialized(torch.nn.Linear(sizes.hidden, sizes.vocab, bias=False)), sizes.labels()[None]
    return count(lambda x: ForCausalLMLoss(head(x), labels, sizes.vocab), activations(1, sizes.tokens, sizes.hidden))
