"""Writes a plan as overrides of a torchtitan recipe. Since 0.5, torchtitan takes them in Python and not as flags."""

from itertools import count
from pprint import pformat
from textwrap import indent
from typing import Any

from moesim.interop.launch.megatron import torchrun
from moesim.model.layout import parse_layout
from moesim.scenario.scenario import Scenario

_SCHEDULES = {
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
    parallelism: dict[str, Any] = {
        "data_parallel_replicate_degree": plan.dp(gpus) * plan.cp // plan.fsdp,
        "data_parallel_shard_degree": plan.fsdp // plan.cp,  # torchtitan shards over CP ranks as well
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
            "pipeline_parallel_schedule": _SCHEDULES[plan.schedule],
            "num_pp_microbatches": plan.micro_batches(gpus),
            "pipeline_parallel_layers_per_stage": None,
            "pipeline_parallel_module_fqns_per_model_part": _modules(plan.layout),
        }
    return {f"parallelism.{name}": value for name, value in parallelism.items()} | {
        "training.num_tokens_per_microbatch_per_dp_rank": plan.micro_batch * plan.seq_len,
        "training.num_tokens_per_train_step": plan.global_batch * plan.seq_len,
        "training.disable_accelerator_graphs": not plan.cuda_graphs,
        "precision.reduce_dtype": _DTYPES[plan.grad_precision],
    }


def _modules(layout: str) -> list[list[str]]:
    layer = count()
    ends = {"E": ["tok_embeddings"], "L": ["norm", "lm_head"]}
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


def torchtitan_recipe(scenario: Scenario) -> str:
    plan, code = scenario.plan, _Code()
    for name, value in torchtitan_overrides(scenario).items():
        text = pformat(value, compact=True, width=100)
        code.lines.append(f"config.{name} = " + (f"(\n{indent(text, '    ')}\n)" if "\n" in text else text))
    mtp = f", num_mtp_layers={scenario.model.mtp_layers}" if scenario.model.mtp_layers else ""
    remat = f"{code.name('distributed.activation_remat', _RECOMPUTE[plan.recompute[0]])}()" if plan.recompute else None
    # Gathering MLA's latents has only a FlexAttention kernel.
    backend = ", attn_backend='flex'" * bool(scenario.model.kv_lora_rank and plan.cp > 1 and plan.cp_comm == "ring")
    code.lines += [
        f"config.activation_remat = {remat}",
        "for optimizer in config.optim.optimizer.optimizers:",
        f"    optimizer.moment_dtype = {_MOMENT_DTYPES[plan.optimizer_precision]!r}",
        f"config.model = build_model(seq_len={plan.seq_len}, parallelism=config.parallelism{mtp}{backend})",
        "transforms = []",
    ]
    if plan.cp > 1:
        _context_parallel(code, scenario)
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
    code.lines.append(f"return {code.name('config.transform', 'apply_transforms')}(config, transforms)")
    launch = f"{torchrun(scenario)} -m torchtitan.train --module MODULE --config RECIPE"
    return _RECIPE.format(
        launch=indent(launch.replace("\\", "\\\\"), "    "),
        imports="\n".join(sorted(code.imports)),
        body=indent("\n".join(code.lines), "    "),
    )


def _context_parallel(code: _Code, scenario: Scenario) -> None:
    """torchtitan has no ring; gathering the keys moves the same bytes."""
    model, gathers = scenario.model, scenario.plan.cp_comm == "ring"
    balancer = f"{code.name('distributed.context_parallel', 'HeadTailCPLoadBalancer')}.Config()" if gathers else None
    code.lines.append(f"config.parallelism.context_parallel_load_balancer = {balancer}")
    if model.kv_lora_rank:
        module, split = "cp_mla", {"MLAAttention": "AllGatherKVMLAFlexAttention" if gathers else "UlyssesMLAAttention"}
    else:
        kernels = ["VarlenInnerAttention"]
        if model.window:
            kernels.append("SlidingWindowVarlenInnerAttention")
        module, split = "cp_attention", {name: ("AllGatherKV" if gathers else "Ulysses") + name for name in kernels}
    pairs = [
        f"{code.name('models.common.attention', kernel)}: {code.name(f'models.common.attention.{module}', parallel)}"
        for kernel, parallel in split.items()
    ]
    code.transform("ContextParallelTransform", f"inner_attention_map={{{', '.join(pairs)}}}")
