"""Axolotl's YAML."""

from moesim.base.errors import InputError
from moesim.base.schema import Count
from moesim.interop.trainers.adapters import FOUND_LINEAR, Targets, read_bits, warn_of_extras
from moesim.interop.trainers.config import Config
from moesim.interop.trainers.kernels import fuse_as_liger, read_attention, read_experts
from moesim.interop.trainers.optimizers import read_optimizer
from moesim.interop.trainers.settings import Settings
from moesim.interop.trainers.trainer_arguments import NOT_SUPERVISED, PARTLY_FROZEN, read_sharding

USUAL_SEQ_LEN = 512
_ATTENTION_SWITCHES = {
    "flash_attention": "flash2",
    "flex_attention": "flex",
    "sdp_attention": "sdpa",
    "eager_attention": "eager",
}
_CHECKPOINTS = {"true": True, "false": False, "offload": True, "offload_disk": True, "unsloth": True}
_OFFLOADS = {"true": True, "false": False, "legacy": True, "disk": True, "hidden_states": True}
_DISPATCHERS = {"auto": None, "torch": "alltoall", "deep_ep": "deepep"}
_QUANTISERS = {"mxfp4config": "mxfp4", "finegrainedfp8config": "fp8"}
_KNOWN_PLUGINS = ("cutcrossentropyplugin", "ligerplugin", "expertparallelplugin", "kernelsplugin")
_FUSED_LORA = ("lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel")
_UNDESCRIBED = {
    "unfrozen_parameters": PARTLY_FROZEN,
    "lisa_n_layers": PARTLY_FROZEN,
    "rl": NOT_SUPERVISED,
    "peft_layers_to_transform": "LoRA is priced on every layer, so the real job is faster and needs less memory",
    "layer_offloading": "The layers are priced as kept on the GPU, so the real job is slower and needs less memory",
    "tiled_mlp": "MLPs are priced whole, so the real job is slower and needs less memory",
    "selective_checkpointing": "Whole layers are priced as recomputed, so the real job is faster and needs more memory",
    "use_kernels": "The Hub's kernels are left out, so the real step is likely faster",
    "qat": "Fake quantisation is left out, so the real step is slower",
}


def read_axolotl(config: Config, settings: Settings) -> None:
    plugins = [name.rpartition(".")[2] for name in config.words("plugins")]
    settings.read("model", config, str, "base_model")
    settings.read("seq_len", config, Count, "sequence_len", default=USUAL_SEQ_LEN)
    settings.default("packed", config.is_on("sample_packing"))
    settings.default("full_sequences", config.is_on("pad_to_sequence_len") or settings["packed"])
    _read_batch(config, settings)
    _read_precision(config, settings)
    read_optimizer(config, settings, "optimizer")
    _read_parallelism(config, settings)
    _read_adapter(config, settings)
    _read_checkpointing(config, settings)
    _read_kernels(config, settings, plugins)
    config.section("overrides_of_model_config", "model_config")  # so that each of its keys is judged
    settings.warn_if_on(config, _UNDESCRIBED)
    for plugin in (plugin for plugin in plugins if plugin not in _KNOWN_PLUGINS):
        frozen = plugin == "spectrumplugin"
        consequence = PARTLY_FROZEN if frozen else "It is left out, and can change time or memory either way"
        settings.warn(config.origin("plugins")._replace(value=plugin), consequence)


def _read_batch(config: Config, settings: Settings) -> None:
    settings.read("micro_batch", config, Count, "micro_batch_size", default=1)
    if per_gpu := config.get(Count, "batch_size"):
        steps = max(per_gpu // (config.get(Count, "micro_batch_size") or 1), 1)
        settings.state("accumulation", steps, config.origin("batch_size"))
    settings.read("accumulation", config, Count, "gradient_accumulation_steps", default=1)


def _read_precision(config: Config, settings: Settings) -> None:
    """The model is loaded in the precision that it runs in."""
    is_fp16 = config.is_on("fp16", "float16")
    is_bf16 = config.word("bf16") == "full" or config.is_on("bf16", "bfloat16", default=not is_fp16)
    dtype = "bf16" if is_bf16 else "fp16" if is_fp16 else None
    settings.state("dtype", dtype, config.origin("bf16") if is_bf16 else config.origin("fp16", "float16"))
    settings.default("loads", "bf16" if dtype else "fp32")
    if config.is_on("fp8"):
        settings.default("precision", "fp8")
        settings.default("fp8_param_gather", config.is_on("fp8_enable_fsdp_float8_all_gather"))


def _read_parallelism(config: Config, settings: Settings) -> None:
    options = [word for word in config.words("fsdp") if word != "false"]
    read_sharding(config, settings, options, bool(options or config.peek("fsdp_config")))
    settings.default("fsdp_version", config.get(Count, "fsdp_version") or (1 if options else 2))
    settings.default("fsdp_keeps_dtype", settings["fsdp_version"] == 2)  # it replaces Accelerate's wrapping
    settings.read("shards", config, Count, "dp_shard_size")
    settings.read("replicas", config, Count, "dp_replicate_size")
    settings.read("tp", config, Count, "tensor_parallel_size")
    settings.read("cp", config, Count, "context_parallel_size", "sequence_parallel_degree")
    settings.read("ep", config, Count, "expert_parallel_size")
    settings.default("dispatcher", config.choice(_DISPATCHERS, "expert_parallel_backend"))
    if (settings["ep"] or 1) > 1 and not settings["dispatcher"]:
        settings.notes.append("Axolotl uses DeepEP where it is installed: for that, set plan.dispatcher=deepep")


def _read_adapter(config: Config, settings: Settings) -> None:
    read_bits(config, settings)
    settings.default("quantises_experts", config.is_on("quantize_moe_experts"))
    dequantises = config.section("model_quantization_config_kwargs").is_on("dequantize")
    settings.default("dequantises", dequantises)
    if (form := config.choice(_QUANTISERS, "model_quantization_config")) and not dequantises:
        settings.default("base_weights", form)
    if not config.choice({"lora": True, "qlora": True}, "adapter"):
        return
    settings.read("lora_rank", config, Count, "lora_r")
    if not settings["lora_rank"]:
        raise InputError(f"{config.origin('adapter')}, but no lora_r. Add it, or give --set plan.lora_rank=RANK.")
    if config.word("adapter") == "qlora":
        settings.state("base_weights", "int4", config.origin("load_in_4bit", "adapter"))
    modules = config.words("lora_target_modules") + ([FOUND_LINEAR] if config.is_on("lora_target_linear") else [])
    origin = config.origin("lora_target_modules", "lora_target_linear")
    settings.default("targets", Targets(modules, origin, config.words("lora_target_parameters")))
    warn_of_extras(config, settings, "lora_modules_to_save", "peft_use_dora")
    if fused := [key for key in _FUSED_LORA if config.is_on(key)]:
        settings.warn(config.origin(*fused), "Adapters are priced unfused, so the real step is a little faster")


def _read_checkpointing(config: Config, settings: Settings) -> None:
    """Offloading takes the place of recomputation under LoRA, and brings it along otherwise."""
    config.section("gradient_checkpointing_kwargs").raw("use_reentrant")  # either kind is priced alike
    checkpoints = config.choice(_CHECKPOINTS, "gradient_checkpointing")
    offloads = config.choice(_OFFLOADS, "activation_offloading")
    if offloads and config.word("activation_offloading") != "hidden_states" and settings["lora_rank"]:
        checkpoints = False
        settings.notes.append("under LoRA, Axolotl offloads activations in place of recomputing them")
    elif offloads:
        checkpoints = True
    settings.default("checkpoints", checkpoints)
    settings.default(
        "offloads_activations", offloads or (checkpoints and config.word("gradient_checkpointing") != "true")
    )
    for key in ("activation_offloading", "gradient_checkpointing"):
        if config.word(key).endswith("disk"):
            settings.warn(config.origin(key), "The disk is priced as the host's memory, so the real step is slower")


def _read_kernels(config: Config, settings: Settings, plugins: list[str]) -> None:
    read_attention(config, settings)
    for key, kernel in _ATTENTION_SWITCHES.items():
        settings.default("attention_kernel", kernel if config.is_on(key) else None)
    if config.is_on("use_scattermoe") | config.is_on("use_sonicmoe"):
        settings.default("expert_kernel", "fused")
    read_experts(config, settings)
    settings.default("compile", config.word("torch_compile") == "auto" or config.is_on("torch_compile") or None)
    cuts = "cutcrossentropyplugin" in plugins and config.is_on("cut_cross_entropy", default=True)
    if cuts | config.is_on("chunked_cross_entropy"):
        settings.default("loss_kernel", "chunked")
    if "ligerplugin" in plugins:
        activation = config.is_on("liger_glu_activation", "liger_swiglu")
        fuse_as_liger(
            settings, norm=config.is_on("liger_rms_norm"), rope=config.is_on("liger_rope"), activation=activation
        )
        for key, kernel in (("liger_fused_linear_cross_entropy", "chunked"), ("liger_cross_entropy", "fused")):
            settings.default("loss_kernel", kernel if config.is_on(key) else None)
