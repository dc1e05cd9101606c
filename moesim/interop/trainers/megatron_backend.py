"""LLaMA-Factory on Megatron-Core. Its keys are the fields of Megatron's config, so they are read as its flags."""

from typing import Any

from moesim.base.errors import InputError
from moesim.interop.launch.flags import Arguments, Flags, as_words
from moesim.interop.launch.plan_flags import read_capacity, read_plan
from moesim.interop.launch.spelling import megatron_flag_names
from moesim.interop.launch.switch_flags import read_switches
from moesim.interop.trainers.config import Config, is_harmless, words_of
from moesim.interop.trainers.settings import Settings
from moesim.model.architecture import Model

_TELLING_KEYS = (
    *("tensor_model_parallel_size", "pipeline_model_parallel_size", "expert_model_parallel_size"),
    *("use_distributed_optimizer", "moe_token_dispatcher_type", "recompute_granularity", "moe_grouped_gemm"),
)
_RENAMED = {"virtual_pipeline_model_parallel_size": "num-virtual-stages-per-pipeline-rank", "fp8": "fp8-format"}
_IF_FALSE = {
    "bias_activation_fusion": ("no-bias-swiglu-fusion", "no-bias-gelu-fusion"),
    "apply_rope_fusion": ("no-rope-fusion",),
    "moe_grouped_gemm": ("no-moe-grouped-gemm",),
}
_NO_ENVIRONMENT = {"NVTE_FLASH_ATTN": "", "NVTE_FUSED_ATTN": ""}


def names_megatron(config: Config) -> list[str]:
    """The keys that only this backend takes. The variable USE_MCA, which turns it on, is in no file."""
    return [key for key in _TELLING_KEYS if key in config] or (["use_mca"] if config.is_on("use_mca") else [])


def megatron_sections(settings: Settings, model: Model, gpus: int) -> dict[str, dict[str, Any]]:
    """The scenario's plan, without its global batch, and its routing."""
    config: Config = settings["megatron_config"]
    flags: Flags = {"micro-batch-size": 1, "seq-length": 1, "position-embedding-type": "rope"}
    flags |= {"swiglu": True} if model.gated else {}
    for key, negations in _IF_FALSE.items():
        flags |= {} if config.is_on(key, default=True) else dict.fromkeys(negations, True)
    flags |= {"moe-grouped-gemm": True} if config.is_on("moe_grouped_gemm") else {}
    keys = {_RENAMED.get(key, key.replace("_", "-")): key for key in config.unread_values() if not is_harmless(key)}
    keys = {flag: key for flag, key in keys.items() if flag in megatron_flag_names()}
    for flag, key in keys.items():
        if (words := words_of(config.peek(key))) != ["false"]:
            is_layout = flag.endswith("layout")  # whose letters' case counts
            flags[flag] = True if words == ["true"] else config.peek(key) if is_layout else words
    arguments = Arguments(word for name, value in flags.items() for word in as_words(name, value))
    try:
        plan = read_plan(arguments, model, gpus, settings.notes, "recompute" in settings.chosen)
        plan |= read_switches(arguments, _NO_ENVIRONMENT, model, plan, settings.notes)
        routing = read_capacity(arguments)
    except InputError as error:
        raise InputError(f"{config.path}, read as Megatron's flags: {error}") from None
    unused = arguments.unused({})
    for key in (*_TELLING_KEYS, *(key for flag, key in keys.items() if f"--{flag}" not in unused)):
        config.raw(key)
    settings.notes.append("these keys are those of LLaMA-Factory's Megatron backend, which USE_MCA=1 turns on")
    if plan.get("ep", 1) > 1:
        settings.notes.append("expert-parallel ranks each take their own sequences, so ep does not divide dp")
    return {"plan": plan | {"framework": "megatron"}, "routing": routing}
