"""Writes a plan as overrides of a torchtitan recipe. Since 0.5, torchtitan takes them in Python and not as flags."""

from collections.abc import Iterator
from itertools import count
from pprint import pformat
from textwrap import indent
from typing import Any

from moesim.interop.launch.megatron import export_lines, torchrun
from moesim.model.architecture import Model
from moesim.model.kernel_choice import LOSS_CHUNKS
from moesim.model.layout import parse_layout
from moesim.scenario.scenario import Scenario
from moesim.train.plan.fields import Plan

SCHEDULES = {
    "gpipe": "GPipe",
    "1f1b": "1F1B",
    "interleaved": "Interleaved1F1B",
    "zb1p": "InterleavedZeroBubble",
    "zbv": "ZBVZeroBubble",
    "dualpipev": "DualPipeV",
}
_DTYPES = {"fp32": "float32", "bf16": "bfloat16"}
_MOMENT_DTYPES = {"fp32": "parameter", "bf16": "bfloat16"}
_DISPATCHERS = {"deepep": "DeepEPTokenDispatcher", "hybridep": "HybridEPTokenDispatcher"}
_RECOMPUTE = {"full": "FullActivationRematConfig", "selective": "DefaultActivationRematConfig"}
_COMPILED_REGIONS = {"activation": ["fused_binary_activation"], "rope": ["rope"], "mla_rope": ["mla_qk", "rope"]}
_FLASH_OF_GENERATION = {"hopper": "flash3", "blackwell": "flash4"}
# The mixers of torchtitan's families: Llama, Qwen3 and gpt-oss; DeepSeek-V3; Qwen3.5; Kimi K3; DeepSeek-V4.
_MIXERS = ({"attention"}, {"mla"}, {"gdn", "attention"}, {"kda", "mla"}, {"compressed_attention"})
_WINDOW = {"window": 0, "window_kind": "sliding"}
# A module that no stage names is dropped.
_BEFORE_THE_HEAD = {"compressed_attention": ("hc_head",), "kda": ("output_res_proj", "output_res_norm")}

_RECIPE = '''"""A plan for torchtitan 0.5. Save this as moesim_plan.py, and end your recipe with

    return with_plan(config, functools.partial(build_model_config, FLAVOR))

Then, on every node:

{launch}
"""

{imports}


def with_plan(config, build_model):
{body}
'''


def torchtitan_overrides(scenario: Scenario) -> dict[str, Any]:
    """Config fields by their dotted names, for a complete plan whose layout is spelled out."""
    plan, gpus = scenario.plan, scenario.gpus
    shards, seeds = plan.fsdp or 1, {}
    parallelism: dict[str, Any] = {
        "data_parallel_replicate_degree": plan.dp(gpus) * plan.cp // shards,
        "data_parallel_shard_degree": shards // plan.cp,  # torchtitan shards over CP ranks as well
        "fsdp_reshard_after_forward": "always" if plan.fsdp_reshard else "never",
        "fsdp_defer_gradient_reduction": not plan.fsdp_reshard,
        "tensor_parallel_degree": plan.tp,
        "enable_sequence_parallel": plan.sequence_parallel,
        "context_parallel_degree": plan.cp,
        "expert_parallel_degree": plan.ep,
        "pipeline_parallel_degree": plan.pp,
    }
    if plan.pp > 1:
        parallelism |= {
            "pipeline_parallel_schedule": SCHEDULES[plan.schedule],
            "num_pp_microbatches": plan.micro_batches(gpus),
            "pipeline_parallel_layers_per_stage": None,
            "pipeline_parallel_module_fqns_per_model_part": _modules(plan.layout, scenario.model),
        }
    if "parameters" in plan.offload:
        parallelism["fsdp_enable_cpu_offloading"] = True
        seeds["debug.distinct_seed_mesh_axes"] = ["pp", "dp_shard"]  # shards are then initialised on the CPU
    return (
        {f"parallelism.{name}": value for name, value in parallelism.items()}
        | seeds
        | {
            "training.num_tokens_per_microbatch_per_dp_rank": plan.micro_batch * plan.seq_len,
            "training.num_tokens_per_train_step": plan.global_batch * plan.seq_len,
            "training.disable_accelerator_graphs": not plan.cuda_graphs,
            "precision.dtype": _DTYPES["fp32" if plan.master_weights else "bf16"],
            "precision.reduce_dtype": _DTYPES[plan.grad_precision],
        }
    )


def needs_flex(scenario: Scenario) -> bool:
    """Gathering MLA's latents has no other kernel. Nor have gpt-oss's attention sinks, short of FlashAttention 4."""
    model, plan = scenario.model, scenario.plan
    if "mla" in _mixers(model) and plan.cp > 1 and plan.cp_comm == "ring":
        return True
    return model.sinks and (scenario.topology.generation != "blackwell" or plan.attention_kernel == "cudnn")


def _mixers(model: Model) -> set[str]:
    return {part.kind for part in model.used_parts} - {"mlp", "moe"}


def beyond_flavors(model: Model) -> Iterator[str]:
    """What no family of torchtitan 0.5 can be built with."""
    mixers = _mixers(model)
    if mixers not in _MIXERS:
        yield f"a model of {' and '.join(sorted(mixers))} layers"
    if any([part.kind in mixers for part in layer] != [True, False] for layer in model.decoder_layers()):
        yield "a layer that is not one mixer and one MLP"
    if model.mtp_layers and mixers & {"gdn", "kda"}:
        yield "mtp_layers beside linear attention"
    if len({part.model_copy(update=_WINDOW) for part in model.used_parts if part.kind == "attention"}) > 1:
        yield "attention whose sizes differ from layer to layer"
    if model.extra_embedding_parameters:
        yield "extra_embedding_parameters"
    if model.tied_mtp and model.mtp_layers > 1:
        yield "tied_mtp"
    if "kda" in mixers and not model.latent_width:
        yield "kda outside Kimi K3"
    if model.latent_width and "kda" not in mixers:
        yield "latent_width outside Kimi K3"
    if model.residual_streams > 1 and "compressed_attention" not in mixers:
        yield "residual_streams with this attention"


def beyond_recipes(scenario: Scenario) -> Iterator[str]:
    """Switches that no recipe of torchtitan 0.5 can set."""
    plan, flash = scenario.plan, _FLASH_OF_GENERATION.get(scenario.topology.generation, "flash2")
    if plan.cp > 1 and _mixers(scenario.model) & {"gdn", "kda"}:
        yield "the recipe has no context parallelism for linear attention, so cp must be 1"
    if plan.optimizer == "muon":
        yield "torchtitan's DistMuon needs a layout for each matrix: export with optimizer: adam, and add it by hand"
    if "activations" in plan.offload and plan.activation_offload_share < 1:
        yield "the recipe offloads all that a layer keeps, so activation_offload_share must be 1"
    if plan.lora_rank and (plan.base_weights == "fp32") != plan.master_weights:
        yield (
            "torchtitan keeps frozen weights and adapters in one precision: set base_weights to fp32, or else to bf16 "
            "with master_weights: false and optimizer_precision: bf16"
        )
    if plan.compile and plan.release != "latest":  # there it is unsupported already
        yield "torchtitan 0.5 has compile only in its experimental graph trainer; its recipes compile single functions"
    if needs_flex(scenario):
        if "attention_kernel" in plan.model_fields_set and plan.attention_kernel != "flex":
            yield "torchtitan needs attention_kernel: flex for MLA under a ring, and for attention sinks without flash4"
    elif plan.attention_kernel.startswith("flash") and plan.attention_kernel != flash:
        yield f"torchtitan's FlashAttention on this GPU is attention_kernel: {flash}"


def _modules(layout: str, model: Model) -> list[list[str]]:
    layer = count()
    merging = [name for kind in sorted(_mixers(model)) for name in _BEFORE_THE_HEAD.get(kind, ())]
    ends = {"E": ["tok_embeddings"], "L": [*merging, "norm", "lm_head"]}
    return [
        [name for block in stage for name in ends.get(block) or [f"layers.{next(layer)}"]]
        for stage in parse_layout(layout)
    ]


class _Code:
    """Statements, and the imports that they need."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.imports: set[str] = set()

    def name(self, module: str, name: str) -> str:
        self.imports.add(f"from torchtitan.{module} import {name}")
        return name

    def transform(self, name: str, arguments: str = "") -> None:
        self.lines.append(f"transforms.append({self.name('config.transform', name)}({arguments}))")


def torchtitan_recipe(scenario: Scenario, environment: dict[str, str]) -> str:
    plan, code = scenario.plan, _Code()
    for name, value in torchtitan_overrides(scenario).items():
        text = pformat(value, compact=True, width=100)
        code.lines.append(f"config.{name} = " + (f"(\n{indent(text, '    ')}\n)" if "\n" in text else text))
    model, compressed = scenario.model, "compressed_attention" in _mixers(scenario.model)
    mtp = f", {'n' if compressed else 'num'}_mtp_layers={model.mtp_layers}" if model.mtp_layers else ""
    flex = plan.attention_kernel == "flex" or needs_flex(scenario)
    backend = "" if compressed else f", attn_backend={'flex' if flex else 'varlen'!r}"
    code.lines += [
        f"config.activation_remat = {_remat(code, plan)}",
        "for optimizer in config.optim.optimizer.optimizers:",
        f"    optimizer.moment_dtype = {_MOMENT_DTYPES[plan.optimizer_precision]!r}",
        f"config.model = build_model(seq_len={plan.seq_len}, parallelism=config.parallelism{mtp}{backend})",
        f"if (len(config.model.layers), config.model.dim) != ({model.layers}, {model.hidden}):",
        f"    raise ValueError('this plan is for a flavor of {model.layers} layers of width {model.hidden}')",
    ]
    _kernels(code, scenario, flex)
    code.lines.append("transforms = []")
    if plan.cp > 1:
        _context_parallel(code, scenario, flex)
    if plan.tp_overlap and plan.tp > 1:
        code.transform(
            "AsyncTensorParallelTransform", "enable_sequence_parallel=True, disable_inplace_wgrad_accum=True"
        )
    if plan.dispatcher in _DISPATCHERS:
        dispatcher = code.name("models.common.moe.token_dispatcher", _DISPATCHERS[plan.dispatcher])
        tokens = plan.tokens_per_rank
        code.transform("TokenDispatcherTransform", f"dispatcher={dispatcher}, num_max_tokens_per_rank={tokens}")
    if plan.precision == "mxfp8":
        code.transform("MXFP8LinearTransform", "fqns=['attention', 'shared_experts', 'feed_forward.w']")
        if scenario.model.experts:
            code.transform("MXFP8GroupedLinearTransform")
    if plan.lora_rank:
        _lora(code, plan)
    code.lines.append(f"return {code.name('config.transform', 'apply_transforms')}(config, transforms)")
    command = f"{torchrun(scenario)} -m torchtitan.train --module MODULE --config RECIPE"
    launch = "\n".join([*export_lines(environment), command])
    return _RECIPE.format(
        launch=indent(launch.replace("\\", "\\\\"), "    "),
        imports="\n".join(sorted(code.imports)),
        body=indent("\n".join(code.lines), "    "),
    )


def _remat(code: _Code, plan: Plan) -> str:
    """Only a policy can offload, so without recomputation it is one that saves everything."""
    offload = "offload_block_input=True, offload_regions=['*']" if "activations" in plan.offload else ""
    if plan.recompute:
        return f"{code.name('distributed.activation_remat', _RECOMPUTE[plan.recompute[0]])}({offload})"
    if offload:
        return f"{code.name('distributed.activation_remat', 'ActivationRematConfig')}(save_regions=['*'], {offload})"
    return "None"


def _lora(code: _Code, plan: Plan) -> None:
    """Each family has its own names for projections, so the recipe finds them by class."""
    kinds = ["Linear", "GroupedLinear"] if plan.lora_targets == "with-experts" else ["Linear"]
    classes = ", ".join(f"{code.name('models.common.linear', kind)}.Config" for kind in kinds)
    wanted = "'.attention.' in name" if plan.lora_targets == "attention" else "'layers.' in name"
    code.lines += [
        f"linear = [name for kind in [{classes}] for name, *_ in config.model.traverse(kind)]",
        f"targets = [name for name in linear if {wanted} and '.router.' not in name]",
    ]
    code.transform("LoRATransform", f"rank={plan.lora_rank}, target_modules=targets")


def _kernels(code: _Code, scenario: Scenario, flex: bool) -> None:
    plan = scenario.plan
    if not flex and plan.attention_kernel != "sdpa":
        backends = ["CUDNN_ATTENTION" if plan.attention_kernel == "cudnn" else "FLASH_ATTENTION"]
        varlen = code.name("models.common.attention", "VarlenInnerAttention")
        code.lines += [
            f"for _, attention, *_ in config.model.traverse({varlen}.Config):",
            f"    attention.sdpa_backends = {backends}",
        ]
    parts = {"activation", "mla_rope" if "mla" in _mixers(scenario.model) else "rope"}.intersection(plan.unfused)
    eager = [region for part in sorted(parts) for region in _COMPILED_REGIONS[part]]
    if plan.software.plain_loss == "eager":
        eager.append("loss")
    if eager:
        code.lines += [
            "compiled = config.model.local_compile",
            f"compiled.regions = [name for name in compiled.regions if name not in {eager}]",
        ]
    chunked = f"{code.name('components.loss', 'ChunkedLossWrapper')}.Config"
    code.lines += [f"if isinstance(config.loss, {chunked}):", "    config.loss = config.loss.loss_fn"]
    if plan.loss_kernel == "chunked":
        code.lines.append(f"config.loss = {chunked}(num_chunks={LOSS_CHUNKS}, loss_fn=config.loss)")


def _context_parallel(code: _Code, scenario: Scenario, flex: bool) -> None:
    """torchtitan has no ring; gathering the keys moves the same bytes."""
    model, gathers = scenario.model, scenario.plan.cp_comm == "ring"
    balancer = f"{code.name('distributed.context_parallel', 'HeadTailCPLoadBalancer')}.Config()" if gathers else None
    code.lines.append(f"config.parallelism.context_parallel_load_balancer = {balancer}")
    if "mla" in _mixers(model):
        module, split = "cp_mla", {"MLAAttention": "AllGatherKVMLAFlexAttention" if gathers else "UlyssesMLAAttention"}
    else:
        kernels = ["FlexInnerAttention" if flex else "VarlenInnerAttention"]
        if model.window:
            kernels.append(f"SlidingWindow{kernels[0]}")
        module, split = "cp_attention", {name: ("AllGatherKV" if gathers else "Ulysses") + name for name in kernels}
    pairs = [
        f"{code.name('models.common.attention', kernel)}: {code.name(f'models.common.attention.{module}', parallel)}"
        for kernel, parallel in split.items()
    ]
    code.transform("ContextParallelTransform", f"inner_attention_map={{{', '.join(pairs)}}}")
