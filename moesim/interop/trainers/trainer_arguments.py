"""The arguments of Hugging Face's Trainer, which TRL and LLaMA-Factory take and Axolotl passes on."""

from moesim.base.errors import InputError
from moesim.base.schema import Count
from moesim.interop.trainers.config import Config
from moesim.interop.trainers.fsdp import read_fsdp, read_mesh
from moesim.interop.trainers.kinds import read_keys
from moesim.interop.trainers.named_files import find_named
from moesim.interop.trainers.optimizers import read_optimizer
from moesim.interop.trainers.settings import Settings

USUAL_MICRO_BATCH = 8
CHECKPOINTING = ("activation_checkpointing", "gradient_checkpointing")
NOT_SUPERVISED = (
    "It is priced as supervised fine-tuning. Rejected answers, a reference or reward model and generation are left "
    "out, so the real step is far slower and needs more memory"
)
PARTLY_FROZEN = "Every weight is priced as trained, so the real job is faster and needs far less memory"


def read_batch(config: Config, settings: Settings) -> None:
    settings.read("micro_batch", config, Count, "per_device_train_batch_size", default=USUAL_MICRO_BATCH)
    settings.read("accumulation", config, Count, "gradient_accumulation_steps", default=1)


def read_trainer_arguments(config: Config, settings: Settings) -> None:
    read_batch(config, settings)
    read_optimizer(config, settings, "optim")
    for dtype in ("bf16", "fp16"):
        settings.state("dtype", dtype if config.is_on(dtype) else None, config.origin(dtype))
    settings.default("compile", config.is_on("torch_compile") or bool(config.raw("torch_compile_backend")) or None)
    read_mesh(config.section("parallelism_config"), settings)
    options = [word for word in config.words("fsdp") if word != "false"]
    read_sharding(config, settings, options, bool(options))
    checkpointing = config.section(*(f"{key}_kwargs" for key in CHECKPOINTING))
    checkpointing.raw("use_reentrant")  # either kind is priced alike
    settings.default("offloads_activations", checkpointing.is_on("offload") or None)
    if (checkpointing.get(Count, "every_n_layers") or 1) > 1:
        consequence = "Every layer is priced as recomputed, so the real step is faster and needs more memory"
        settings.warn(checkpointing.origin("every_n_layers"), consequence)
    settings.warn_if_on(config, {"auto_find_batch_size": "The real micro-batch may be smaller, and need less memory"})


def read_sharding(config: Config, settings: Settings, fsdp_options: list[str], has_fsdp: bool) -> None:
    if config.raw("deepspeed"):
        settings.name_deepspeed(config.origin("deepspeed"))
    if not has_fsdp:
        return
    if isinstance(config.raw("fsdp_config"), str):
        if not (path := find_named(config.origin("fsdp_config"))):
            raise InputError(f"{config.origin('fsdp_config')}, but there is no such file. Put it beside this one.")
        settings.configs.append(section := Config(path, read_keys(path), optional_prefix="fsdp_"))
    else:
        section = config.section("fsdp_config", optional_prefix="fsdp_")
    read_fsdp(section, settings, config.origin("fsdp", "fsdp_config"), fsdp_options)
