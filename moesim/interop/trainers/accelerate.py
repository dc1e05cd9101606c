"""The file that `accelerate config` writes."""

from moesim.base.errors import InputError
from moesim.base.schema import Count
from moesim.interop.trainers.config import Config
from moesim.interop.trainers.deepspeed import Stage, read_offload
from moesim.interop.trainers.fsdp import read_fsdp, read_mesh
from moesim.interop.trainers.settings import Settings

_KINDS = {"no": "one", "false": "one", "multi_gpu": "ddp", "fsdp": "fsdp", "deepspeed": "deepspeed"}
_PRECISIONS = {"no": None, "false": None, "bf16": "bf16", "fp16": "fp16", "fp8": "bf16"}
USUAL_STAGE = 2


def read_accelerate(config: Config, settings: Settings) -> None:
    kind, origin = config.choice(_KINDS, "distributed_type"), config.origin("distributed_type")
    if not kind:
        raise InputError(f"{origin}, which tells how the model is sharded. Add it, or run `accelerate config` again.")
    if config.is_on("use_cpu"):
        raise InputError(f"{config.origin('use_cpu')}, but moesim prices GPUs. Turn it off.")
    if config.raw("num_processes") != -1:  # which stands for all that there are
        settings.read("gpus", config, Count, "num_processes", default=1 if kind == "one" else None)
    settings.read("nodes", config, Count, "num_machines")
    settings.default("dtype", config.choice(_PRECISIONS, "mixed_precision"))  # the trainer's own wins
    if config.word("mixed_precision") == "fp8":
        settings.force("precision", "fp8")
    if config.section("dynamo_config").word("dynamo_backend") not in ("", "no", "false", "eager"):
        settings.force("compile", True)
    settings.default("cpu_binding", config.is_on("enable_cpu_affinity") or None)
    read_mesh(config.section("parallelism_config", optional_prefix="parallelism_config_"), settings)
    if kind == "fsdp":
        read_fsdp(config.section("fsdp_config", optional_prefix="fsdp_"), settings, origin)
    elif kind == "deepspeed":
        settings.state("sharding", "deepspeed", origin)
        _read_deepspeed(config.section("deepspeed_config"), settings)
    settings.default("sharding", "ddp")


def _read_deepspeed(config: Config, settings: Settings) -> None:
    if config.raw("deepspeed_config_file"):
        settings.name_deepspeed(config.origin("deepspeed_config_file"))
    settings.read("zero", config, Stage, "zero_stage", default=USUAL_STAGE)
    settings.read("accumulation", config, Count, "gradient_accumulation_steps")
    read_offload(config, settings, "offloads_optimizer", "offload_optimizer_device")
    read_offload(config, settings, "offloads_parameters", "offload_param_device")
