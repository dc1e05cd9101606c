"""Counts of the blocks of torchtitan 0.2, which is like the code behind most published torchtitan runs."""

import sys
from contextlib import contextmanager
from importlib import import_module
from importlib.metadata import distribution
from types import ModuleType
from unittest.mock import MagicMock, patch

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.utils._python_dispatch import _disable_current_modes

from .cuda_kernels import as_on_cuda, one_rank_of
from .harness import Count, count
from .sizes import Sizes, activations, initialized

FAMILIES = ("llama3", "qwen3", "deepseek_v3")


def load(name: str) -> ModuleType:
    """Its packages import the whole trainer, so only their modules are run."""
    if "torchtitan" not in sys.modules:
        models = [f"models.{family}{inner}" for family in FAMILIES for inner in ("", ".model")]
        for package in (
            "torchtitan",
            *(f"torchtitan.{n}" for n in ("models", "distributed", "protocols", "config", *models)),
        ):
            sys.modules[package] = module = ModuleType(package)
            module.__path__ = [str(distribution("torchtitan").locate_file(package.replace(".", "/")))]
        sys.modules["torchtitan.config"].JobConfig = sys.modules["torchtitan.distributed"].ParallelDims = object
        sys.modules["torchtitan.protocols.train_spec"] = import_module("torchtitan.protocols.model")
        sys.modules["torchtitan.distributed.deepep"] = MagicMock()
    return import_module(f"torchtitan.{name}")


@contextmanager
def routing_on_cpu():
    kernels = load("models.moe.kernels")

    def fill_indices(*args, **_):
        with _disable_current_modes():
            indices = kernels.fill_indices_cpu(*args)
        return indices.long()

    with (
        patch.object(kernels, "fill_indices_wrapper", fill_indices),
        patch.object(load("models.moe.utils"), "TOKEN_GROUP_ALIGN_SIZE_M", 1),  # 8 would be much at these sizes
        patch.object(torch, "histc", lambda x, bins, **_: torch.bincount(x, minlength=bins)),
    ):
        yield


def build(family: str, sizes: Sizes, grouped: bool) -> tuple[torch.nn.Module, torch.Tensor]:
    """A block, and its table of rotations."""
    code = load(f"models.{family}.model.model")
    common = {"dim": sizes.hidden, "n_heads": sizes.heads}
    if family == "llama3":  # its width is rounded up to `multiple_of`
        args = code.TransformerModelArgs(
            **common, n_kv_heads=sizes.kv_heads, multiple_of=sizes.dense_width, ffn_dim_multiplier=0.1
        )
        return code.TransformerBlock(0, args), code.precompute_freqs_cis(sizes.hidden // sizes.heads, sizes.tokens)
    common["moe_inter_dim"] = sizes.expert_width
    common["moe_args"] = load("models.moe").MoEArgs(
        num_experts=sizes.experts,
        num_shared_experts=int(family == "deepseek_v3"),
        top_k=sizes.top_k,
        score_func="softmax",
        route_norm=True,
        score_before_experts=False,
        use_grouped_mm=grouped,
        _debug_force_load_balance=True,
    )
    if family == "qwen3":
        args = code.Qwen3ModelArgs(**common, n_kv_heads=sizes.kv_heads, head_dim=sizes.head_dim, moe_enabled=True)
        return code.TransformerBlock(0, args), code.precompute_rope_cache(sizes.head_dim, sizes.tokens)
    args = code.DeepSeekV3ModelArgs(
        **common,
        n_dense_layers=0,
        q_lora_rank=sizes.q_rank,
        kv_lora_rank=sizes.kv_rank,
        qk_nope_head_dim=sizes.head_dim,
        qk_rope_head_dim=sizes.rope_dim,
        v_head_dim=sizes.head_dim,
    )
    args.moe_impl = "standard"
    return code.TransformerBlock(0, args), torch.ones(sizes.tokens, sizes.rope_dim // 2, dtype=torch.complex64)


def spread(experts: torch.nn.Module, ep: int) -> None:
    """What `ExpertParallel` does to the experts, on plain tensors."""
    mesh, style = (
        init_device_mesh("cpu", (ep,), mesh_dim_names=("ep",)),
        load("distributed.expert_parallel").ExpertParallel(),
    )
    for name, weight in list(experts.named_parameters()):
        setattr(experts, name, torch.nn.Parameter(weight.data[: len(weight) // ep].clone()))

    def forward(*inputs):
        rows, loads = style._token_dispatch(experts, inputs, mesh)
        outputs = load("models.moe.moe")._run_experts_grouped_mm(experts.w1, experts.w2, experts.w3, rows, loads)
        return style._token_combine(experts, outputs, mesh)

    experts.forward = forward


def block(
    family: str,
    sizes: Sizes,
    recompute: str = "none",
    ep: int = 1,
    grouped: bool = True,
    keeps_all_to_alls: bool = False,
) -> Count:
    """`recompute` is `none`, `selective` or `full`. DeepSeek's selective policy keeps all-to-alls, unlike Qwen3's."""
    policies, options = load("distributed.activation_checkpoint"), load("config.job_config").ActivationCheckpoint()
    with as_on_cuda(), one_rank_of(ep), routing_on_cpu():
        layer, rotations = build(family, sizes, grouped)
        initialized(layer)
        if ep > 1:
            spread(layer.moe.experts, ep)
        if recompute == "full":
            layer = policies._apply_full_ac(layer, options)
        elif recompute == "selective":
            kept = {torch.ops.aten.mm.default, torch.ops.counts.attention.default}
            if keeps_all_to_alls:
                kept.add(torch.ops._c10d_functional.all_to_all_single.default)
            layer = policies._apply_op_sac(layer, options, base_fqn="layers.0", op_sac_save_list=kept)
        return count(lambda x: layer(x, rotations, None), activations(1, sizes.tokens, sizes.hidden))
