"""Exports against the frameworks' own parsers and config classes. Skipped where those are not installed."""

import argparse
import importlib
import os
import re
import sys
import typing
from dataclasses import replace
from functools import partial
from types import ModuleType

import pytest

import moesim
from moesim.interop.launch.spelling import harmless_flags, megatron_flag_names
from moesim.interop.launch.torchtitan import needs_flex
from moesim.train.step import prepare

PLANS = int(os.environ.get("MOESIM_EXPORT_PLANS", "40"))
FLAVORS = {
    "qwen3-30b-a3b": ("qwen3", "30B-A3B"),
    "deepseek-v2-lite": ("deepseek_v3", "16B"),
    "gpt-oss-20b": ("gpt_oss", "20b"),
    "deepseek-v4-flash": ("deepseek_v4", "deepseek_v4_flash"),
}
PIPELINE = {"framework": "torchtitan", "global_batch": 64, "pp": 2, "tp": 1}


@pytest.fixture
def megatron(monkeypatch):
    """Its module of arguments."""
    monkeypatch.setattr(typing, "override", lambda method: method, raising=False)  # new in Python 3.12
    real = pytest.importorskip("megatron.training.arguments")
    from megatron.core.transformer import transformer_config

    # There is no GPU or Transformer Engine here: answer as an H100 with a recent one would, and leave out its fusions.
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda *_: argparse.Namespace(major=9, minor=0))
    for module in (real, transformer_config):
        monkeypatch.setattr(module, "is_te_min_version", lambda *_, **__: True)
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda *_: (9, 0))
    return real


def test_megatron_accepts_the_arguments(exports, megatron, monkeypatch):
    from megatron.core.transformer.transformer_block import get_num_layers_to_build
    from megatron.training.argument_utils import core_transformer_config_from_args

    real = megatron
    parser = real.add_megatron_arguments(argparse.ArgumentParser(allow_abbrev=False))
    assert {name[2:] for name in parser._option_string_actions if name[1] == "-"} <= megatron_flag_names()
    errors = {}
    models = ["deepseek-v3", "qwen3-30b-a3b", "gpt-oss-20b", "mixtral-8x7b", "llama4-maverick", "glm-4.5-air"]
    plans = list(exports("megatron", models, PLANS, ["balanced", "capacity-1.0", "capacity-1.0-padded"]))
    fused = {"global_batch": 64, "ep": 8, "precision": "mxfp8", "expert_kernel": "fused"}
    for more in ({}, {"dispatcher": "hybridep", "cuda_graphs": "full_iteration"}, {"pp": 2, "vp": 5}):
        scenario = moesim.load({"model": "qwen3-30b-a3b", "topology": "b200", "gpus": 16, "plan": fused | more})
        plans.append((scenario, moesim.export_launch(scenario, allow_oom=True)))
    for scenario, launch in plans:
        for name, value in launch.environment.items():
            monkeypatch.setenv(name, value)
        args = parser.parse_args([*launch.arguments, "--mock-data"])
        fuses_rope, fuses_permutes = args.apply_rope_fusion, args.moe_permute_fusion
        args.rank, args.world_size, args.moe_permute_fusion, args.apply_rope_fusion = 0, scenario.gpus, False, False
        try:
            config, job = core_transformer_config_from_args(real.validate_args(args)), prepare(scenario).job
        except (AssertionError, ValueError) as error:
            errors[str(error)] = scenario.plan.given()
            continue
        assert args.data_parallel_size == job.plan.dp(scenario.gpus)
        assert (config.expert_tensor_parallel_size, config.num_moe_experts) == (job.plan.etp, job.model.experts)
        plan = job.plan
        for stage, blocks in enumerate(job.layout):
            turn, rank = divmod(stage, plan.pp)
            if layout := config.pipeline_model_parallel_layout:
                assert len(layout.layout[rank][turn]) == len(blocks)
            else:
                assert get_num_layers_to_build(config, turn if plan.vp > 1 else None, rank) == blocks.count("t")
        assert fuses_rope == (("mla_rope" if job.model.kv_lora_rank else "rope") not in plan.unfused)
        assert (fuses_permutes, config.fp8_param) == (plan.permute_fusion, plan.gathers_fp8)
        assert config.bias_activation_fusion == ("activation" not in plan.unfused)
        assert config.moe_router_fusion == ("router" not in plan.unfused)
        assert config.moe_grouped_gemm == (plan.expert_kernel != "loop")
        assert config.use_transformer_engine_op_fuser == (plan.expert_kernel == "fused")
        assert config.cross_entropy_loss_fusion == (plan.loss_kernel == "fused")
        if config.cross_entropy_loss_fusion:
            assert (config.cross_entropy_fusion_impl == "native") == ("upcast" in plan.unfused)
        attention = f"{config.attention_backend.name}{config.flash_attention_version or ''}"
        assert attention == plan.attention_kernel.replace("cudnn", "fused").replace("eager", "unfused")
    assert not errors, "\n".join(f"{why}: {plan}" for why, plan in errors.items())


def test_megatron_builds_the_layers_that_were_priced(exports, megatron, monkeypatch):
    from megatron.core.models.gpt.experimental_attention_variant_module_specs import get_linear_attention_pattern
    from megatron.core.models.hybrid.hybrid_layer_allocation import parse_hybrid_pattern
    from megatron.core.transformer.experimental_attention_variant.dsa import is_dsa_skip_topk_layer
    from megatron.training.argument_utils import core_transformer_config_from_args

    parser = megatron.add_megatron_arguments(argparse.ArgumentParser(allow_abbrev=False))
    models = ["nemotron-3-super", "qwen3.5-35b-a3b", "glm-5.2", "deepseek-v4-flash", "gpt-oss-20b"]
    models.append({"base": "deepseek-v2-lite", "heads": 20})  # which do not divide its width
    errors = {}
    for scenario, launch in exports("megatron", models, PLANS // 2):
        for name, value in launch.environment.items():
            monkeypatch.setenv(name, value)
        args, model = parser.parse_args([*launch.arguments, "--mock-data"]), scenario.model
        args.rank, args.world_size, args.moe_permute_fusion, args.apply_rope_fusion = 0, scenario.gpus, False, False
        args.dsa_kernel_backend = "none"  # cuDNN's is not installed
        try:
            config = core_transformer_config_from_args(megatron.validate_args(args))
        except (AssertionError, ValueError) as error:
            errors[f"{model.name}: {error}"] = scenario.plan.given()
            continue
        mixers = [layer[0] for layer in model.decoder_layers()]
        assert (config.num_layers, config.mtp_num_layers or 0) == (model.layers, model.mtp_layers)
        assert (config.attention_output_gate, config.softmax_type == "learnable") == (model.output_gate, model.sinks)
        if model.name == "nemotron-3-super":
            pattern = parse_hybrid_pattern(args.hybrid_layer_pattern)
            stages = [stage.count("t") for stage in prepare(scenario).job.layout]
            assert list(map(len, pattern.main_pattern.split("|"))) == stages
            assert pattern.main_pattern.replace("|", "").startswith("MEMEMEM*E") and pattern.mtp_pattern == "*E"
            assert (config.mamba_num_heads, config.moe_latent_size, config.mtp_use_repeated_layer) == (128, 1024, True)
            assert config.is_hybrid_model
        elif model.name == "qwen3.5-35b-a3b":
            assert get_linear_attention_pattern(config) == [part.kind == "gdn" for part in mixers]
            assert (config.linear_num_key_heads, config.linear_num_value_heads) == (16, 32)
        elif model.name == "glm-5.2":
            sharing = (config.dsa_indexer_skip_topk_offset, config.dsa_indexer_topk_freq)
            skips = [is_dsa_skip_topk_layer(at + 1, *sharing) for at in range(model.layers)]
            assert skips == [not part.index_heads for part in mixers]
            assert (config.qk_head_dim, config.dsa_indexer_topk) == (192, 2048)
        elif model.name == "deepseek-v4-flash":
            assert config.csa_compress_ratios == [*(part.ratio for part in mixers), 0]
            assert (config.enable_mhc_connections, config.mhc_num_residual_streams, config.v_head_dim) == (True, 4, 512)
    assert not errors, "\n".join(f"{why}: {plan}" for why, plan in errors.items())


def test_harmless_flags_are_megatrons_and_set_no_size(monkeypatch):
    monkeypatch.setattr(typing, "override", lambda method: method, raising=False)
    real = pytest.importorskip("megatron.training.arguments")
    from megatron.core import ModelParallelConfig

    actions = real.add_megatron_arguments(argparse.ArgumentParser(allow_abbrev=False))._option_string_actions
    assert {name: actions[f"--{name}"].nargs != 0 for name in harmless_flags()} == harmless_flags()
    # Parallelism, overlap and schedules are configured there.
    parallel = {actions[f"--{name}"].dest for name in harmless_flags()} & set(ModelParallelConfig.__dataclass_fields__)
    assert parallel == {"perform_initialization", "use_cpu_initialization"}


def import_on_released_torch(name, monkeypatch):
    """torchtitan imports functions of PyTorch's nightly build. No config calls them, so placeholders serve."""
    for _ in range(30):
        try:
            return importlib.import_module(name)
        except ImportError as error:
            if not (missing := re.match(r"cannot import name '(\w+)' from '(torch\.[\w.]+)'", str(error))):
                raise
            monkeypatch.setattr(sys.modules[missing[2]], missing[1], type(missing[1], (), {}), raising=False)
    return importlib.import_module(name)


@pytest.fixture
def recipes(monkeypatch):
    pytest.importorskip("torchtitan")
    # Linear attention's kernels, which none of these models uses, need a newer attn-gym.
    unused = type("Unused", (), {"Config": type("Config", (), {})})
    for file, name in {"cp_gdn": "ContextParallelInnerGDN", "cp_kda": "ContextParallelInnerKDA", "gdn": "GDN"}.items():
        module = ModuleType(f"torchtitan.models.common.attention.{file}")
        setattr(module, name, unused)
        monkeypatch.setitem(sys.modules, module.__name__, module)
    return import_on_released_torch("torchtitan_recipes.models.deepseek_v3", monkeypatch)


def with_plan(recipes, scenario, launch):
    family, flavor = FLAVORS[scenario.model.name]
    build = importlib.import_module(f"torchtitan.models.{family}").build_model_config
    module, recipe = {}, recipes.deepseek_v3_671b()
    recipe.dataloader.max_num_documents = 32
    exec(launch.text, module)
    return module["with_plan"](recipe, partial(build, flavor))


def test_torchtitan_accepts_the_overrides(exports, recipes):
    from torchtitan.components.loss import ChunkedLossWrapper
    from torchtitan.models.common.attention import VarlenInnerAttention

    for scenario, launch in exports("torchtitan", list(FLAVORS), PLANS):
        config = with_plan(recipes, scenario, launch)
        mesh = config.parallelism
        mesh.__post_init__()
        dp = mesh.data_parallel_replicate_degree * mesh.data_parallel_shard_degree
        assert dp * mesh.context_parallel_degree * mesh.tensor_parallel_degree * mesh.pipeline_parallel_degree == 32
        assert len(config.model.layers) == moesim.load_model(scenario.model.name).layers
        plan, regions = prepare(scenario).job.plan, config.model.local_compile.regions
        assert isinstance(config.loss, ChunkedLossWrapper.Config) == (plan.loss_kernel == "chunked")
        assert (config.precision.dtype == "float32") == plan.master_weights
        assert ("fused_binary_activation" in regions) == ("activation" not in plan.unfused)
        assert ("rope" in regions) == (("mla_rope" if scenario.model.kv_lora_rank else "rope") not in plan.unfused)
        if scenario.model.residual_streams > 1:  # its attention has one kernel
            assert len(config.model.mtp_layers) == 1
            staged = moesim.export_launch(
                scenario.override({"model": {"base": "deepseek-v4-flash", "mtp_layers": 0}, "plan": PIPELINE}),
                allow_oom=True,
            ).overrides["parallelism.pipeline_parallel_module_fqns_per_model_part"]
            model = importlib.import_module("torchtitan.models.deepseek_v4.model").DeepSeekV4Model
            assert set(model.pipeline_last_stage_module_fqns) <= set(staged[-1])
            continue
        varlen = config.model.traverse(VarlenInnerAttention.Config)
        backends = {tuple(name[0] for name in attention.sdpa_backends) for _, attention, *_ in varlen}
        expected = {"sdpa": {("C", "F")}, "cudnn": {("C",)}, "flash3": {("F",)}, "flex": set()}
        assert backends == expected["flex" if needs_flex(replace(scenario, plan=plan)) else plan.attention_kernel]


def test_megatron_accepts_muon_offload_and_packing(exports, megatron, monkeypatch):
    from megatron.core.optimizer import OptimizerConfig
    from megatron.training import argument_utils

    optimizers = ModuleType("transformer_engine.pytorch.optimizers")  # only its signature is looked at
    optimizers.FusedAdam = lambda master_weight_dtype, exp_avg_dtype, exp_avg_sq_dtype, use_decoupled_grad: None
    monkeypatch.setitem(sys.modules, optimizers.__name__, optimizers)
    parser = megatron.add_megatron_arguments(argparse.ArgumentParser(allow_abbrev=False))
    models, errors = ["deepseek-v2-lite", "qwen3-30b-a3b", "gpt-oss-20b"], {}
    fields = ("offload", "optimizer", "offload", "optimizer_precision", "packed")
    for scenario, launch in exports("megatron", models, PLANS, ["balanced", "capacity-1.0-padded"], fields):
        for name, value in launch.environment.items():
            monkeypatch.setenv(name, value)
        args, plan = parser.parse_args([*launch.arguments, "--mock-data"]), prepare(scenario).job.plan
        args.rank, args.world_size, args.moe_permute_fusion, args.apply_rope_fusion = 0, scenario.gpus, False, False
        try:
            config = argument_utils.core_transformer_config_from_args(megatron.validate_args(args))
            optimizer = argument_utils._default_config_from_args(OptimizerConfig, args)
            optimizer.validate()
            ddp = argument_utils.get_megatron_ddp_config(args, use_torch_fsdp2=False)
            optimizer.validate_run(ddp_config=ddp, use_torch_fsdp2=False, ckpt_format=args.ckpt_format)
        except (AssertionError, ValueError) as error:
            errors[str(error)] = scenario.plan.given()
            continue
        assert (optimizer.optimizer, args.dataloader_inter_document_masking) == (plan.optimizer, plan.packed)
        assert optimizer.optimizer_cpu_offload * optimizer.optimizer_offload_fraction == plan.host_share
        assert (config.fine_grained_activation_offloading or config.cpu_offloading) == ("activations" in plan.offload)
        assert optimizer.exp_avg_sq_dtype == plan.optimizer_precision.replace("int8", "fp8")
    assert not errors, "\n".join(f"{why}: {plan}" for why, plan in errors.items())


def test_torchtitan_offloads_and_adapts_what_was_priced(exports, recipes):
    import torch
    from torchtitan.models.common.linear import GroupedLinear, Linear

    for scenario, launch in exports("torchtitan", list(FLAVORS)[:3], PLANS // 2, fine_tuning=("lora_rank", "offload")):
        config, plan = with_plan(recipes, scenario, launch), prepare(scenario).job.plan
        assert config.parallelism.fsdp_enable_cpu_offloading == ("parameters" in plan.offload)
        assert ("dp_shard" in config.debug.distinct_seed_mesh_axes) == ("parameters" in plan.offload)
        remat = config.activation_remat
        assert bool(remat and remat.offloads_activations) == ("activations" in plan.offload)
        adapted = [
            each for kind in (Linear, GroupedLinear) for _, each, *_ in config.model.traverse(kind.Config)
            if hasattr(each, "rank")
        ]  # fmt: skip
        assert bool(adapted) == bool(plan.lora_rank)
        if plan.lora_rank:
            with torch.device("meta"):
                trained = sum(p.numel() for each in adapted for p in each.build().parameters() if p.requires_grad)
            assert trained == moesim.simulate(scenario).trainable_parameters
