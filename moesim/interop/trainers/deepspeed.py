"""DeepSpeed's JSON. The Trainer fills in each "auto" from its own arguments."""

from typing import Annotated

from pydantic import Field

from moesim.base.schema import Count, CountOrZero
from moesim.interop.trainers.config import Config
from moesim.interop.trainers.optimizers import optimizer_of
from moesim.interop.trainers.settings import Settings
from moesim.train.plan.fields import Share

Stage = Annotated[CountOrZero, Field(le=3)]
_DEVICES = {"none": False, "false": False, "cpu": True, "nvme": True}
_GRADIENTS = {"fp32": "fp32", "bf16": "bf16", "fp16": "bf16"}
_QUANTISED = "It is priced in 16 bits, so the real step waits less for the network"


def read_deepspeed(config: Config, settings: Settings) -> None:
    settings.state("sharding", "deepspeed", config.origin("zero_optimization"))
    _read_zero(config.section("zero_optimization"), settings)
    _read_precision(config, settings)
    settings.read("micro_batch", config, Count, "train_micro_batch_size_per_gpu")
    settings.read("accumulation", config, Count, "gradient_accumulation_steps")
    settings.read("global_batch", config, Count, "train_batch_size")
    settings.default("deepspeed_accumulation", None if "gradient_accumulation_steps" in config else 1)
    settings.read("tp", config.section("tensor_parallel"), Count, "autotp_size")
    if (experts := config.section("expert_parallel")).is_on("enabled"):
        settings.read("ep", experts, Count, "autoep_size")
    if (optimizer := config.section("optimizer")).word("type"):  # the Trainer then builds none of its own
        for name, value in optimizer_of(optimizer, settings, "type").items():
            settings.force(name, value)
    settings.force("keeps_own_optimizer", not config.is_on("zero_force_ds_cpu_optimizer", default=True))
    if settings["keeps_own_optimizer"] and settings["offloads_optimizer"] and "type" not in optimizer:
        consequence = "The trainer's own optimizer runs on the CPU, and is likely slower than the fused one priced"
        settings.warn(config.origin("zero_force_ds_cpu_optimizer"), consequence)


def read_offload(config: Config, settings: Settings, name: str, key: str) -> None:
    settings.state(name, config.choice(_DEVICES, key), config.origin(key))
    if config.word(key) == "nvme":
        consequence = "NVMe is priced as the host's memory, so the real step is slower and needs less of that memory"
        settings.warn(config.origin(key), consequence)


def _read_zero(zero: Config, settings: Settings) -> None:
    settings.state("zero", zero.get(Stage, "stage") if "stage" in zero else 0, zero.origin("stage"))
    settings.read("dp_overlap", zero, bool, "overlap_comm")
    for name, key, older in (
        ("offloads_optimizer", "offload_optimizer", "cpu_offload"),
        ("offloads_parameters", "offload_param", "cpu_offload_param"),
    ):
        if "device" in (section := zero.section(key)):
            read_offload(section, settings, name, "device")
        else:
            settings.state(name, zero.is_on(older), zero.origin(key, older))
        if not section.is_on("pin_memory", default=True) and settings[name]:
            settings.warn(section.origin("pin_memory"), "Copies are priced as pinned, so the real step is slower")
    settings.read("offload_share", zero.section("offload_optimizer"), Share, "ratio")
    if (zero.get(Count, "zero_hpz_partition_size") or 1) > 1:
        consequence = "Its second copy of the weights is left out, so the real step is faster and needs more memory"
        settings.warn(zero.origin("zero_hpz_partition_size"), consequence)
    settings.warn_if_on(zero, {"zero_quantized_weights": _QUANTISED, "zero_quantized_gradients": _QUANTISED})


def _read_precision(config: Config, settings: Settings) -> None:
    sections = {"bf16": config.section("bf16", "bfloat16"), "fp16": config.section("fp16")}
    for name, section in sections.items():
        settings.state("dtype", name if section.is_on("enabled") else None, section.origin("enabled"))
        if section.is_on(f"{name}_master_weights_and_grads"):
            settings.force("master_weights", False)
    if settings["dtype"] in sections and not (section := sections[settings["dtype"]]).is_on("enabled", default=True):
        settings.state("dtype", "fp32", section.origin("enabled"))
    if sections["bf16"].is_on("bf16_optimizer_states"):
        settings.force("moments_in_bf16", True)
    settings.default("grad_precision", config.section("data_types").choice(_GRADIENTS, "grad_accum_dtype"))
