"""LLaMA-Factory's YAML."""

from moesim.base.schema import Count
from moesim.interop.trainers.adapters import FOUND_LINEAR, Targets, warn_of_extras
from moesim.interop.trainers.config import Config
from moesim.interop.trainers.kernels import fuse_as_liger
from moesim.interop.trainers.megatron_backend import names_megatron
from moesim.interop.trainers.settings import Settings
from moesim.interop.trainers.trainer_arguments import (
    CHECKPOINTING,
    NOT_SUPERVISED,
    PARTLY_FROZEN,
    read_batch,
    read_trainer_arguments,
)

USUAL_SEQ_LEN = 2048
USUAL_RANK = 8
_ATTENTION = {"auto": None, "disabled": "eager", "sdpa": "sdpa", "fa2": "flash2", "fa3": "flash3"}
_BITS = {"8": "fp8", "4": "int4"}
_SMALLER_OPTIMIZER = "It is priced as Adam on every weight, so the real job needs less memory"
_UNDESCRIBED = {
    **dict.fromkeys(("use_galore", "use_apollo", "use_badam", "use_adam_mini"), _SMALLER_OPTIMIZER),
    "use_unsloth": "Unsloth's kernels are left out, so the real job is faster and needs less memory",
    "use_kt": "The experts are priced on the GPUs, so the real job is slower and needs far less of their memory",
}


def read_llamafactory(config: Config, settings: Settings) -> None:
    settings.read("model", config, str, "model_name_or_path")
    settings.read("seq_len", config, Count, "cutoff_len", default=USUAL_SEQ_LEN)
    if (stage := config.word("stage")) not in ("", "sft", "pt"):
        settings.warn(config.origin("stage"), NOT_SUPERVISED)
    # Plain packing attends across documents.
    settings.default("packed", config.is_on("neat_packing") | config.is_on("sequence_packing"))
    settings.default("full_sequences", config.is_on("packing", default=stage == "pt") or settings["packed"])
    _read_method(config, settings)
    if names_megatron(config):
        read_batch(config, settings)
        settings.state("sharding", "megatron", config.origin("use_mca", *names_megatron(config)))
        settings.default("dtype", "bf16" if config.is_on("bf16") | config.is_on("fp16") else None)
        settings.default("megatron_config", config)
        return
    settings.default("optimizer", "muon" if config.is_on("use_muon") else None)
    read_trainer_arguments(config, settings)
    is_pure = config.is_on("pure_bf16")
    settings.default("dtype", "bf16" if is_pure else None)
    settings.default("fsdp_keeps_dtype", is_pure and not config.is_on("bf16"))
    settings.default("loads", "bf16")
    settings.default("upcasts", not is_pure)
    settings.default("dequantises", True)
    settings.default("precision", "fp8" if config.is_on("fp8") else None)
    settings.state("base_weights", config.choice(_BITS, "quantization_bit"), config.origin("quantization_bit"))
    settings.default("checkpoints", config.is_on(*CHECKPOINTING) | (not config.is_on("disable_gradient_checkpointing")))
    settings.default("offloads_activations", config.is_on("use_unsloth_gc"))
    settings.default("attention_kernel", config.choice(_ATTENTION, "flash_attn"))
    settings.default("attention_with_sinks", "flash3")  # whatever flash_attn says
    if config.is_on("enable_liger_kernel") | config.is_on("use_liger_kernel"):
        fuse_as_liger(settings, norm=True, rope=True, activation=True)
        settings.default("loss_kernel", "chunked" if stage in ("", "sft", "pt") else None)
    settings.warn_if_on(config, _UNDESCRIBED)


def _read_method(config: Config, settings: Settings) -> None:
    method = config.choice({name: name for name in ("lora", "full", "freeze")}, "finetuning_type") or "lora"
    if method == "freeze":
        settings.warn(config.origin("finetuning_type"), PARTLY_FROZEN)
    elif method == "lora":
        settings.read("lora_rank", config, Count, "lora_rank", default=USUAL_RANK)
        modules = [FOUND_LINEAR if name == "all" else name for name in config.words("lora_target") or ["all"]]
        settings.default(
            "targets", Targets(modules, config.origin("lora_target", "finetuning_type", "model_name_or_path"))
        )
        warn_of_extras(config, settings, "additional_target", "use_dora")
