"""The plan that the settings add up to under Hugging Face's Trainer."""

from typing import Any

from moesim.hardware.topology import Topology
from moesim.interop.trainers.settings import Settings
from moesim.model.architecture import Model
from moesim.software.frameworks import release_of

_AS_THEY_ARE = ("tp", "cp", "precision", "fp8_param_gather", "compile", "cpu_binding")
_OF_EXPERTS = ("ep", "dispatcher", "expert_kernel")


def trainer_plan(settings: Settings, model: Model, topology: Topology, gpus: int) -> dict[str, Any]:
    """Without the batch, packing and LoRA. None leaves a field to the framework."""
    is_deepspeed = settings["sharding"] == "deepspeed"
    plan: dict[str, Any] = {"framework": "deepspeed" if is_deepspeed else "transformers"}
    plan |= {name: settings[name] for name in (*_AS_THEY_ARE, *(_OF_EXPERTS if model.experts else ()))}
    sharding = _deepspeed(settings) if is_deepspeed else _fsdp(settings, topology, gpus)
    if settings["offloads_activations"]:
        sharding["offload"].append("activations")
    plan |= sharding | {"offload": sharding["offload"] or None}
    return plan | _splits(settings, model) | _state(settings, sharding["offload"]) | _kernels(settings, model)


def _deepspeed(settings: Settings) -> dict[str, Any]:
    stage, offload = settings["zero"], []
    if settings["offloads_optimizer"] and stage:
        offload.append("optimizer")
    if settings["offloads_parameters"] and stage == 3:
        if not offload:
            consequence = "The optimizer is priced on the host too, so the real job is faster and needs more GPU memory"
            settings.warn(settings.origins["offloads_parameters"], consequence)
        offload = ["optimizer", "parameters"]
    for name, is_ignored in (("offloads_optimizer", stage == 0), ("offloads_parameters", stage != 3)):
        if settings[name] and is_ignored:
            settings.notes.append(f"DeepSpeed ignores {settings.origins[name].key} at stage {stage}")
    share = settings["offload_share"] if offload and settings["offload_share"] != 1 else None
    if share and "parameters" in offload and "offload_share" not in settings.chosen:
        consequence = "All of the optimizer is priced on the host, so the real job is faster and needs more GPU memory"
        settings.warn(settings.origins["offload_share"], consequence)
        share = None
    overlaps = stage == 3 if settings["dp_overlap"] is None else settings["dp_overlap"]
    return {"zero": stage, "dp_overlap": overlaps, "offload": offload, "offload_share": share}


def _fsdp(settings: Settings, topology: Topology, gpus: int) -> dict[str, Any]:
    if settings["sharding"] != "fsdp":
        if gpus > 1:
            settings.notes.append(
                "no file shards the model, so each GPU holds a copy, as under DDP (zero: 0)"
                + ("" if settings["sharding"] else ". If Accelerate or DeepSpeed shards it, give their file too")
            )
        if (settings["ep"] or 1) > 1:
            settings.notes.append("Axolotl 0.21 takes expert_parallel_size only beside an fsdp_config: set plan.zero=3")
        return {"zero": 0, "offload": []}
    settings.default("zero", 3)
    stage, offload = settings["zero"], ["optimizer", "parameters"] if settings["offloads_parameters"] else []
    if offload and stage < 3 and "offload" not in settings.chosen:
        consequence = "It is priced with resharding, so the real job is faster and needs far more GPU memory"
        settings.warn(settings.origins["offloads_parameters"], consequence)
        stage = 3
    ranks = max(gpus // (settings["tp"] or 1), 1)
    group = ranks // (settings["replicas"] or 1)
    if settings["shards"]:  # FSDP shards over the ranks of CP and EP as well
        group = settings["shards"] * (settings["cp"] or 1) * (settings["ep"] or 1)
    elif settings["shards_by_node"]:
        group = min(topology.gpus_per_node // (settings["tp"] or 1), ranks)
    if not group or ranks % group:
        consequence = f"That does not suit {gpus} GPUs, so the weights are priced as sharded over all: change the file"
        if origin := settings.origins.get("shards") or settings.origins.get("replicas"):
            settings.warn(origin, consequence)
        group = ranks
    is_implied = stage < 2 or (stage == 3 and group == ranks)
    return {"zero": stage, "fsdp": None if is_implied else group, "offload": offload}


def _splits(settings: Settings, model: Model) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if (settings["cp"] or 1) > 1:
        fields["cp_comm"] = settings["cp_comm"] or ("a2a" if settings["sharding"] == "deepspeed" else "ring")
    if (settings["tp"] or 1) > 1 and not model.experts:
        fields["sequence_parallel"] = False
    elif "tp" in settings.origins and settings["tp"] > 1:
        consequence = "It is priced with sequence parallelism and whole experts, so real activations need more memory"
        settings.warn(settings.origins["tp"], consequence)
    return fields


def _state(settings: Settings, offload: list[str]) -> dict[str, Any]:
    """PyTorch's optimizers keep gradients and moments in the precision of the weights that they are given."""
    if settings["sharding"] == "deepspeed":
        has_master = settings["master_weights"] is not False
    else:
        by_fsdp = settings["sharding"] == "fsdp" and not settings["fsdp_keeps_dtype"]
        has_master = by_fsdp or settings["upcasts"] or settings["loads"] != "bf16" or settings["lora_rank"]
        has_master = settings.chosen.get("master_weights", has_master)
    moments = settings["moments"] or "own"
    if moments == "own":
        is_narrow = settings["moments_in_bf16"] if settings["sharding"] == "deepspeed" else not has_master
        moments = "bf16" if is_narrow else "fp32"
    elif settings["sharding"] == "deepspeed" and "optimizer" in offload and not settings["keeps_own_optimizer"]:
        moments = "fp32"
        settings.notes.append("Accelerate replaces the optimizer by DeepSpeed's CPU Adam, whose moments are FP32")
    optimizer = settings["optimizer"] or "adam"
    if optimizer == "muon" and "optimizer" in offload:
        optimizer = "adam"
        settings.warnings.append("An offloaded Muon is priced as Adam: the real one is slower, with less host memory")
    fields = {"optimizer": optimizer, "optimizer_precision": moments, "grad_precision": settings["grad_precision"]}
    if not has_master:
        fields |= {"master_weights": False, "grad_precision": "bf16"}
        settings.notes.append(
            "nothing casts the weights to FP32, so they are trained in 16 bits without master weights"
        )
    return fields


def _kernels(settings: Settings, model: Model) -> dict[str, Any]:
    """A model with attention sinks has no SDPA in transformers, and Liger leaves its activation alone."""
    attention, fused = settings["attention_kernel"] or "sdpa", set(settings["fused"] or ())
    if model.sinks:
        attention = settings["attention_with_sinks"] or settings["attention_kernel"] or "eager"
        fused.discard("activation")
    unfused = [name for name in release_of("transformers", "latest").defaults["unfused"] if name not in fused]
    return {
        "recompute": "full" if settings["checkpoints"] else "none",
        "attention_kernel": attention,
        "loss_kernel": settings["loss_kernel"] or "plain",  # the Trainer's own
        "unfused": unfused if fused else None,
    }
