"""Counts of torchtitan's own blocks and losses, with none of their regions compiled."""

import importlib
import re
import sys
from contextlib import contextmanager
from types import ModuleType
from unittest.mock import patch

import torch
from torch.distributed.device_mesh import init_device_mesh

from .cuda_kernels import as_on_cuda, attention, one_rank_of
from .harness import Count, count
from .sizes import Sizes, activations, initialized


def load(name: str) -> ModuleType:
    """torchtitan imports names of PyTorch's nightly build and of a newer attn-gym. Nothing here calls them."""
    unused = type("Unused", (), {"Config": type("Config", (), {})})
    for file, kernel in {
        "cp_gdn": "ContextParallelInnerGDN",
        "cp_kda": "ContextParallelInnerKDA",
        "gdn": "GDN",
    }.items():
        module = ModuleType(f"torchtitan.models.common.attention.{file}")
        setattr(module, kernel, unused)
        sys.modules.setdefault(module.__name__, module)
    while True:
        try:
            return importlib.import_module(f"torchtitan.{name}")
        except ImportError as error:
            if not (missing := re.match(r"cannot import name '(\w+)' from '(torch\.[\w.]+)'", str(error))):
                raise
            setattr(sys.modules[missing[2]], missing[1], type(missing[1], (), {}))


def block_config(family: str, sizes: Sizes, ep: int):
    qwen, deepseek = load("models.qwen3.flavors"), load("models.deepseek_v3.flavors")
    common = {"n_layers": 1, "dim": sizes.hidden, "n_heads": sizes.heads, "attn_backend": "varlen", "enable_sp": False}
    moe = {"moe_hidden_dim": sizes.expert_width, "num_experts": sizes.experts, "enable_ep": ep > 1}
    if family == "deepseek-v3":
        return deepseek._build_dsv3_layers(
            **common,
            **moe,
            n_dense_layers=0,
            q_lora_rank=sizes.q_rank,
            kv_lora_rank=sizes.kv_rank,
            qk_nope_head_dim=sizes.head_dim,
            qk_rope_head_dim=sizes.rope_dim,
            v_head_dim=sizes.head_dim,
            mscale=1.0,
            dense_hidden_dim=sizes.dense_width,
            num_shared_experts=1,
            router_top_k=sizes.top_k,
            router_score_func=deepseek.Sigmoid.Config(),
            router_num_expert_groups=4,
            router_num_limited_groups=2,
            router_route_norm=True,
            aux_loss_coeff=0.001,
            rope=deepseek.ComplexRoPE.Config(dim=sizes.rope_dim, max_context_length=sizes.tokens),
        )[0]
    rope = qwen.CosSinRoPE.Config(dim=sizes.head_dim, max_context_length=sizes.tokens)
    common |= {"n_kv_heads": sizes.kv_heads, "head_dim": sizes.head_dim, "rope": rope}
    if family == "qwen3":
        return qwen._build_qwen3_layers(**common, hidden_dim=sizes.dense_width)[0]
    assert family == "qwen3-moe"
    return qwen._build_qwen3_moe_layers(**common, **moe, top_k=sizes.top_k)[0]


@contextmanager
def expert_parallel(ep: int):
    spmd = load("distributed.spmd_types")
    with one_rank_of(ep):
        sparse = init_device_mesh("cpu", (ep,), mesh_dim_names=("ep",)) if ep > 1 else None
        spmd.set_spmd_meshes(dense_mesh=None, sparse_mesh=sparse, dense_sp_enabled=False)
        yield


def block(family: str, sizes: Sizes, recompute: str = "none", ep: int = 1) -> Count:
    """One `qwen3`, `qwen3-moe` or `deepseek-v3` block. `recompute` is `none`, `default` or `full`."""
    config = block_config(family, sizes, ep)
    inner, policies = load("models.common.attention.attention"), load("distributed.activation_remat")
    with (
        patch.object(inner, "activate_cuda_flash_attention_impl"),
        patch.object(inner.VarlenInnerAttention, "forward", staticmethod(attention)),
        patch("torch._C._set_storage_data_ptr_access_error_msg", create=True),  # only words an error; nightly has it
        as_on_cuda(),
        expert_parallel(ep),
    ):
        layer = config.build()
        if family != "qwen3":
            experts = layer.feed_forward.routed_experts
            for linear in (experts.w13, experts.w2):
                linear.weight = torch.nn.Parameter(linear.weight[: sizes.experts // ep])
            # The router's own FP32 output needs CUDA. Without it the router would copy its input to FP32.
            gate = layer.feed_forward.router.gate
            gate._linear = lambda x, weight, _: torch.nn.functional.linear(x, weight).float()
        model = torch.nn.ModuleDict({"layers": torch.nn.ModuleList([initialized(layer)])})
        if recompute != "none":
            policy = {"default": policies.DefaultActivationRematConfig, "full": policies.FullActivationRematConfig}
            policy[recompute]().apply(model)
        tokens = torch.tensor(float(sizes.tokens))
        return count(lambda x: layer(x, None, aux_loss_denominator=tokens), activations(sizes.tokens, sizes.hidden))


def loss(sizes: Sizes, chunks: int | None = None) -> Count:
    """The output head and its loss. The chunked loss runs each chunk's backward during forward."""
    load("models.qwen3")
    losses, labels = load("components.loss"), sizes.labels()
    head = initialized(
        load("models.common.linear").Linear.Config(in_features=sizes.hidden, out_features=sizes.vocab).build()
    )
    hidden = activations(sizes.tokens, sizes.hidden)
    if chunks is None:
        return count(lambda x: losses.cross_entropy_loss(head(x), labels), hidden)
    chunked = losses.ChunkedLossWrapper.Config(num_chunks=chunks).build()
    chunked.set_lm_head(head)
    return count(lambda x: chunked(x, labels), hidden)
