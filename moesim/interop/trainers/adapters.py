"""Which weights PEFT adapts, and how the frozen ones are stored."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from moesim.interop.trainers.config import Config, Origin
from moesim.interop.trainers.settings import Settings
from moesim.model.architecture import Model
from moesim.train.plan.defaults import stacks_experts

ALL_LINEAR, FOUND_LINEAR = "all-linear", "found-linear"
"""PEFT's own word; and the names of the linear layers that a trainer finds in the model."""
_MLP = re.compile(r"(?<![a-z_])((gate|up|down|gate_up)_proj|w[123])\b|mlp|experts|\b(gate|up|down)\b.*_proj")
_WHOLE_ATTENTION = ({"q_proj", "k_proj", "v_proj", "o_proj"}, {"qkv_proj", "o_proj"}, {"kv_b_proj", "o_proj"})
# PEFT takes the names of an MLP's layers to mean the experts too, in the families whose experts once were such layers.
_LINEAR_EXPERTS = re.compile(
    r"mixtral|qwen(1\.5|2|3)-|deepseek-(moe|v2|v3|r1)|kimi-k2|moonlight|glm-[45]|olmoe|ernie|longcat"
    r"|minimax|qwen[23]_(moe|next)|deepseek_v[23]|glm4?_moe"
)
_STACKED_EXPERTS = re.compile(r"gpt[-_]oss|llama-?4|granite|qwen3[._]5|gemma-?4|dbrx")
_CHECKPOINT_FORMS = {"fp8": "fp8", "mxfp4": "mxfp4", "bitsandbytes": "int4", "gptq": "int4", "awq": "int4"}
_TRAINED_TOO = "These are priced as frozen, so the real job is slower and needs more memory"
_DORA = "It is priced as plain LoRA, so the real step is slower and needs more memory"


class Targets(NamedTuple):
    modules: Sequence[str]
    origin: Origin
    parameters: Sequence[str] = ()


def warn_of_extras(config: Config, settings: Settings, trained_too: str, dora: str, usual_dropout: float = 0) -> None:
    settings.warn_if_on(config, {trained_too: _TRAINED_TOO, dora: _DORA})
    dropout = config.get(float, "lora_dropout")
    if usual_dropout if dropout is None else dropout:
        settings.notes.append("LoRA's dropout is left out, so the real step is a little slower and larger")


def read_bits(config: Config, settings: Settings) -> None:
    for key, form in (("load_in_4bit", "int4"), ("load_in_8bit", "fp8")):
        settings.state("base_weights", form if config.is_on(key) else None, config.origin(key))


def read_checkpoint(config: Config, settings: Settings) -> None:
    """From a model's config.json."""
    settings.default("family", config.word("model_type") or None)
    quantisation = config.section("quantization_config")
    form = "fp8" if quantisation.is_on("load_in_8bit") else _CHECKPOINT_FORMS.get(quantisation.word("quant_method"))
    settings.default("checkpoint_form", form)


def lora_fields(settings: Settings, model: Model) -> dict[str, Any]:
    if not settings["lora_rank"]:
        if settings["base_weights"] and "base_weights" in settings.origins:
            consequence = "Only LoRA's frozen weights can be quantised: all are priced in full, so memory is too high"
            settings.warn(settings.origins["base_weights"], consequence)
        return {}
    fields = {"lora_rank": settings["lora_rank"], "base_weights": _base_weights(settings)}
    uses_bitsandbytes = "base_weights" in settings.origins or fields["base_weights"] == "int4"
    if model.experts and uses_bitsandbytes:
        fields["quantized_experts"] = bool(settings["quantises_experts"]) or _has_linear_experts(settings, model)
        if not fields["quantized_experts"]:
            settings.notes.append("bitsandbytes leaves stacked experts in 16 bits, as they are not linear layers")
    if settings["targets"] and "lora_targets" not in settings.chosen:
        fields["lora_targets"] = _targets(settings["targets"], model, settings)
    return fields


def _has_linear_experts(settings: Settings, model: Model) -> bool:
    return not stacks_experts(settings.chosen_release(), model)


def _base_weights(settings: Settings) -> str:
    checkpoint_form: str | None = settings["checkpoint_form"]
    if form := settings["base_weights"]:
        return str(form)
    if checkpoint_form == "int4" or (checkpoint_form == "fp8" and not settings["dequantises"]):
        settings.notes.append(f"the frozen weights are priced as the checkpoint stores them, in {checkpoint_form}")
        return checkpoint_form
    loads_fp32 = settings["loads"] == "fp32" and settings["sharding"] != "deepspeed"  # which casts the model
    if checkpoint_form:
        settings.notes.append(
            f"the {checkpoint_form} checkpoint is priced as dequantised for training. If your trainer keeps it, set "
            f"plan.base_weights={checkpoint_form}"
        )
    return "fp32" if loads_fp32 else "bf16"


def _targets(targets: Targets, model: Model, settings: Settings) -> str:
    modules = targets.modules
    is_everything = ALL_LINEAR in modules or FOUND_LINEAR in modules
    names_mlp = is_everything or any(map(_MLP.search, modules))
    leaves = {name.rpartition(".")[2] for name in modules}
    if not is_everything and not any(whole <= leaves for whole in _WHOLE_ATTENTION):
        settings.notes.append(
            "LoRA is priced on all of attention's projections, so adapters on fewer are a little faster and smaller"
        )
    if model.experts and any("expert" in name or "_proj" in name for name in targets.parameters):
        if any(re.search(r"\d\.", name) for name in targets.parameters):
            settings.warnings.append(
                "LoRA is priced on the experts of every layer, so the real job is faster and smaller"
            )
        return "with-experts"
    if not names_mlp:
        return "attention"
    has_linear_mlp = bool(model.shared_experts) or "mlp" in model.modules
    if not model.experts or _STACKED_EXPERTS.search(name := (settings["family"] or model.name).lower()):
        return "all-linear"
    if not _LINEAR_EXPERTS.search(name):
        consequence = (
            "The routed experts are priced without adapters. In many families PEFT adapts them too, which is slower "
            "and needs more memory: --set plan.lora_targets=with-experts"
        )
        settings.warn(targets.origin, consequence)
        return "all-linear"
    is_found = has_linear_mlp or _has_linear_experts(settings, model)
    if not is_found and not any(_MLP.search(name) or name == ALL_LINEAR for name in modules):
        settings.notes.append(
            "the trainer finds no linear layers in the experts of transformers 5. With 4 it does, which is slower and "
            "needs more memory: set plan.release"
        )
        return "all-linear"
    settings.notes.append(f"in {model.name}, PEFT takes these LoRA targets to include the routed experts")
    return "with-experts"
