"""The YAML of TRL's scripts: the Trainer's arguments, with SFTConfig's and ModelConfig's."""

from moesim.base.schema import Count
from moesim.interop.trainers.adapters import Targets, read_bits, warn_of_extras
from moesim.interop.trainers.config import Config
from moesim.interop.trainers.kernels import fuse_as_liger, read_attention, read_experts
from moesim.interop.trainers.settings import Settings
from moesim.interop.trainers.trainer_arguments import CHECKPOINTING, NOT_SUPERVISED, read_trainer_arguments
from moesim.software.frameworks import release_of

USUAL_SEQ_LEN = 1024
USUAL_RANK = 16
USUAL_DROPOUT = 0.05
_DTYPES = {"auto": "bf16", "bfloat16": "bf16", "float16": "bf16", "float32": "fp32"}
_DROPPED_KEYS = ("torch_dtype", "max_seq_length")  # TRL had dropped both before it began to chunk its loss
_OF_OTHER_TRAINERS = (
    "beta",
    "num_generations",
    "max_completion_length",
    "max_prompt_length",
    "reward_funcs",
    "use_vllm",
)
_SUPERVISED_LOSSES = ("", "nll", "dft", "chunked_nll")


def read_trl(config: Config, settings: Settings) -> None:
    settings.read("model", config, str, "model_name_or_path")
    usual_len = None if "max_length" in config.empty_keys else USUAL_SEQ_LEN  # null truncates nothing
    settings.read("seq_len", config, Count, "max_length", "max_seq_length", default=usual_len)
    read_trainer_arguments(config, settings)
    settings.default("dtype", "bf16" if config.is_on("bf16", default=True) else None)
    settings.default("checkpoints", config.is_on(*CHECKPOINTING, default=True))
    settings.default("offloads_activations", config.is_on("activation_offloading"))
    loading = config.section("model_init_kwargs")
    dtypes = [each.choice(_DTYPES, "dtype", "torch_dtype") for each in (config, loading)]
    settings.default("loads", dtypes[0] or dtypes[1] or "fp32")
    if not any(dtypes):
        settings.notes.append("TRL loads the model in FP32 unless the file gives dtype: bfloat16")
    for each in (config, loading):
        read_attention(each, settings)
        read_experts(each, settings)
    read_bits(config, settings)
    _read_loss(config, settings)
    if config.is_on("packing"):
        settings.default("full_sequences", True)
        settings.default("packed", config.word("packing_strategy") != "wrapped")  # which attends across documents
    if config.is_on("use_peft"):
        settings.read("lora_rank", config, Count, "lora_r", default=USUAL_RANK)
        modules, parameters = config.words("lora_target_modules"), config.words("lora_target_parameters")
        settings.default("targets", Targets(modules, config.origin("lora_target_modules"), parameters))
        warn_of_extras(config, settings, "lora_modules_to_save", "use_dora", USUAL_DROPOUT)
    others = [key for key in _OF_OTHER_TRAINERS if config.raw(key) is not None]
    if others or config.word("loss_type") not in _SUPERVISED_LOSSES:
        settings.warn(config.origin(*others, "loss_type"), NOT_SUPERVISED)


def _read_loss(config: Config, settings: Settings) -> None:
    if config.is_on("use_liger_kernel", "use_liger"):
        liger = config.section("liger_kernel_config")
        norm, rope, activation = (liger.is_on(key, default=True) for key in ("rms_norm", "rope", "swiglu"))
        fuse_as_liger(settings, norm=norm, rope=rope, activation=activation)
        settings.default("loss_kernel", "chunked")
    elif "release" in settings.chosen:
        plan = settings.chosen_release()
        settings.default("loss_kernel", release_of(plan.framework, plan.release).defaults["loss_kernel"])
    elif dropped := [key for key in _DROPPED_KEYS if key in config]:
        settings.default("loss_kernel", "plain")
        settings.notes.append(
            f"{dropped[0]} is a key of older releases of TRL, so their plain loss is priced. Today's chunks the "
            "loss and needs less memory: set plan.loss_kernel=chunked"
        )
    else:
        settings.default("loss_kernel", "chunked")
        settings.notes.append(
            "the loss is chunked, as in today's TRL. Older releases need more memory: set plan.loss_kernel=plain"
        )
