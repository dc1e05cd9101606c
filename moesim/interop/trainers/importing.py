"""Turns the configs of one fine-tuning job into a scenario."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moesim.base.errors import InputError
from moesim.base.files import locate, noting_reads
from moesim.base.schema import parse
from moesim.hardware.topology import MAX_GPUS, TopologySource, load_topology
from moesim.interop.launch.importing import ImportedLaunch, document_notes
from moesim.interop.trainers.accelerate import read_accelerate
from moesim.interop.trainers.adapters import lora_fields, read_checkpoint
from moesim.interop.trainers.axolotl import read_axolotl
from moesim.interop.trainers.batch import batch_fields, gpus_in_files, open_batch_fields
from moesim.interop.trainers.config import Config, Origin, is_harmless
from moesim.interop.trainers.deepspeed import read_deepspeed
from moesim.interop.trainers.hub_names import checkpoint_of
from moesim.interop.trainers.kinds import read_config, read_keys
from moesim.interop.trainers.llamafactory import read_llamafactory
from moesim.interop.trainers.megatron_backend import megatron_sections
from moesim.interop.trainers.named_files import find_named
from moesim.interop.trainers.plan import trainer_plan
from moesim.interop.trainers.settings import Settings
from moesim.interop.trainers.trl import read_trl
from moesim.model.architecture import Model
from moesim.model.load import load_model, model_presets
from moesim.scenario.overrides import Overrides, apply_changes, changes_of
from moesim.scenario.scenario import Scenario, load, require_field
from moesim.train.plan.defaults import complete_plan
from moesim.train.plan.fields import Plan

# A trainer comes first, so that its defaults win over a launcher's.
_READERS = {
    "TRL": read_trl,
    "Axolotl": read_axolotl,
    "LLaMA-Factory": read_llamafactory,
    "Accelerate": read_accelerate,
    "DeepSpeed": read_deepspeed,
}
_TRAINERS = ("TRL", "Axolotl", "LLaMA-Factory")
_QUESTIONS = {
    "model": ("which model it trains", "--set model=NAME"),
    "seq_len": ("how long its sequences are", "--set plan.seq_len=TOKENS"),
    "micro_batch": ("how many sequences a GPU takes at once", "--set plan.micro_batch=SEQUENCES"),
    "global_batch": ("how many sequences a step has", "--set plan.global_batch=SEQUENCES"),
    "gpus": ("how many GPUs it runs on", "--gpus"),
    "topology": ("which cluster it runs on", "--topology"),
}
_NO_PRECISION = (
    "No file turns on bf16 or fp16, so the job would train in FP32, which moesim cannot cost. The scenario is BF16: "
    "right if that is set elsewhere, and otherwise far too fast and too small"
)
_UNPACKED = (
    "Samples are not packed, and each is priced at the full {seq_len} tokens. With shorter ones the real step is "
    "faster and needs less memory: for its time, set plan.seq_len to the usual longest sample of a micro-batch"
)


@dataclass(frozen=True)
class ImportedConfigs(ImportedLaunch):
    """Its `unmodelled_flags` are keys, with dots inside a section."""

    @property
    def costly_flags(self) -> list[str]:
        return [key for key in self.unmodelled_flags if not is_harmless(key)]

    def flag_notes(self) -> list[str]:
        costly = self.costly_flags
        return [f"not modelled, and can change time or memory: {' '.join(costly)}"] if costly else []


def import_configs(
    paths: Sequence[Path], gpus: int | None = None, topology: TopologySource | None = None, overrides: Overrides = ()
) -> ImportedConfigs:
    """`gpus` replaces what the files tell, and `overrides` any field."""
    changes = changes_of(overrides)
    for name in changes:
        require_field(name)
    given = apply_changes({"gpus": gpus}, {"topology": topology, **changes} if topology else changes)
    settings = Settings(_chosen_plan(given))
    configs = _configs_by_kind(paths)
    for kind, config in configs.items():
        _READERS[kind](config, settings)
        settings.configs.append(config)
    missing = _read_named_deepspeed(settings, configs.get("DeepSpeed"))
    _follow_chosen_sharding(settings)
    gpus = given["gpus"] if given.get("gpus") is not None else gpus_in_files(settings)
    _require_answers(settings, given, gpus, missing, paths)
    if not isinstance(gpus, int) or not 0 < gpus <= MAX_GPUS:
        raise InputError(f"{gpus} GPUs are outside the limits of 1 to {MAX_GPUS:,}. Give --gpus.")

    source = None if _names_a_model(given) else _model_source(settings)
    document = apply_changes({"model": source, "topology": None, "gpus": gpus}, {"topology": topology})
    sources = apply_changes(document, changes)
    model = _load_model(sources["model"], settings, _names_a_model(given))
    if settings["sharding"] == "megatron":
        sections = megatron_sections(settings, model, gpus)
    else:
        sections = {"plan": trainer_plan(settings, model, load_topology(sources["topology"]), gpus)}
    document["plan"] = _whole_plan(sections["plan"], settings, model, gpus)
    if model.experts:
        document["routing"] = sections.get("routing") or "natural"
    unread = [origin for config in settings.configs for origin in config.unread()]
    scenario = load(document, changes)
    complete_plan(scenario.plan, scenario.model, scenario.topology, scenario.gpus)
    _remark_on(scenario, settings, has_trainer=any(kind in configs for kind in _TRAINERS))
    keys = dict.fromkeys(origin.key for origin in unread if origin.value not in ([], {}, ""))
    return ImportedConfigs(scenario, tuple(keys), tuple(settings.notes), tuple(dict.fromkeys(settings.warnings)))


def _chosen_plan(given: Mapping[str, Any]) -> dict[str, Any]:
    """The user's own plan fields, checked. A file of lengths is read with the scenario."""
    if not isinstance(fields := given.get("plan", {}), Mapping):
        raise InputError("plan should be a set of fields. Give each alone, as in --set plan.ep=8.")
    plan = parse(Plan, {"global_batch": 1, **fields, "document_lens": None}, "plan")
    return {name: getattr(plan, name) for name in plan.model_fields_set & fields.keys()}


def _configs_by_kind(paths: Sequence[Path]) -> dict[str, Config]:
    found: dict[str, Config] = {}
    for path in {path.resolve(): path for path in sorted(paths)}.values():
        kind, config = read_config(path)
        for rival in (each for each in found if each == kind or (each in _TRAINERS and kind in _TRAINERS)):
            raise InputError(
                f"{found[rival].path} is {rival}'s config and {path} is {kind}'s, but a job has only one of them. Give "
                "one trainer's file, and at most one each of Accelerate and DeepSpeed."
            )
        found[kind] = config
    return {kind: found[kind] for kind in _READERS if kind in found}


def _read_named_deepspeed(settings: Settings, given: Config | None) -> list[Origin]:
    """Returns the names that lead nowhere. A DeepSpeed file that is given stands for them."""
    missing = []
    for origin in settings.named_deepspeed:
        if isinstance(origin.value, Mapping):
            config = Config(origin.path, origin.value, f"{origin.key}.")
        elif path := find_named(origin):
            if any(path.samefile(each.path) for each in settings.configs):
                continue
            config = Config(path, read_keys(path))
        else:
            if given:
                settings.notes.append(f"{given.path.name} is taken for {origin.value}, which {origin.path.name} names")
            elif "zero" in settings.chosen:
                settings.warn(
                    origin, "That file was not found: any offload in it would be slower, with less GPU memory"
                )
            else:
                missing.append(origin)
            continue
        read_deepspeed(config, settings)
        settings.configs.append(config)
    return missing


def _follow_chosen_sharding(settings: Settings) -> None:
    """What follows from the sharding, such as master weights, follows from the user's too."""
    chosen, sharding = settings.chosen, settings["sharding"]
    leaves_deepspeed = sharding == "deepspeed" and chosen.get("framework") in ("transformers", "fsdp2")
    leaves_ddp = sharding in (None, "ddp") and (chosen.get("zero") or chosen.get("fsdp"))
    if chosen.get("framework") == "deepspeed" and sharding != "megatron":
        settings.force("sharding", "deepspeed")
    elif leaves_deepspeed or leaves_ddp:
        settings.force("sharding", "fsdp")


def _names_a_model(given: Mapping[str, Any]) -> bool:
    """And not just some fields of the files' own."""
    model = given.get("model")
    return bool(model) and (
        not isinstance(model, Mapping) or "base" in model or {"layers", "hidden", "vocab"} <= {*model}
    )


def _require_answers(
    settings: Settings, given: Mapping[str, Any], gpus: Any, missing: list[Origin], paths: Sequence[Path]
) -> None:
    known = {"model": settings["model"] or _names_a_model(given), "seq_len": settings["seq_len"]}
    known |= {"gpus": gpus is not None, "topology": given.get("topology")} | dict.fromkeys(open_batch_fields(settings))
    questions = [question for name, question in _QUESTIONS.items() if not known.get(name, True)]
    if settings["sharding"] == "deepspeed" and settings["zero"] is None and not missing:
        questions.append(("which ZeRO stage it runs", "--set plan.zero=STAGE"))
    sentences = [
        f"{origin}, but there is no such file. Give it too, under any name, or put it beside that one."
        for origin in missing
    ]
    if questions:
        subject = f"{paths[0]} does" if len(paths) == 1 else "the files do"
        asked, options = zip(*questions, strict=True)
        sentences.insert(0, f"{subject} not tell {', '.join(asked)}. Give {' '.join(options)}.")
        if not settings["loads"] and not known["model"]:
            sentences.append("Or give the config of TRL, Axolotl or LLaMA-Factory too.")
    if sentences:
        raise InputError(" ".join(sentences))


def _model_source(settings: Settings) -> str:
    """A folder wins over a Hugging Face id, as in transformers."""
    name, origin = settings["model"].strip(), settings.origins["model"]
    for path in (locate(name, origin.path.parent), locate(name, Path())):
        if os.path.isfile(path / "config.json"):
            return os.path.abspath(path)
    if preset := (name if name.lower() in model_presets() else checkpoint_of(name).preset):
        settings.notes.append(f"{name} is priced as the preset {preset}, by its name; its config.json was not read")
    return preset or name


def _load_model(source: Any, settings: Settings, is_chosen: bool) -> Model:
    """Its config.json, if it has one, also tells its family and how its weights are stored."""
    try:
        with noting_reads() as files:
            model = load_model(source)
    except InputError as error:
        if is_chosen:
            raise
        raise InputError(
            f"{settings.origins['model']}, which could not be read. Give --set model=NAME with a preset or a "
            f"config.json.\n{error}"
        ) from None
    for path in (path for path in files if path.suffix == ".json"):
        read_checkpoint(Config(path, read_keys(path)), settings)
    settings.default("checkpoint_form", checkpoint_of(settings["model"] or "").form)
    return model


def _whole_plan(plan: dict[str, Any], settings: Settings, model: Model, gpus: int) -> dict[str, Any]:
    degrees = [settings.chosen.get(name) or plan.get(name) or 1 for name in ("tp", "cp", "pp")]
    batch = batch_fields(settings, max(gpus // (degrees[0] * degrees[1] * degrees[2]), 1))
    sizes = batch | {"seq_len": settings["seq_len"]}
    plan = {"framework": None} | sizes | plan | sizes | {"packed": settings["packed"] or None}
    plan |= lora_fields(settings, model)
    return {name: value for name, value in plan.items() if value is not None}


def _remark_on(scenario: Scenario, settings: Settings, has_trainer: bool) -> None:
    plan, per_node = scenario.plan, scenario.topology.gpus_per_node
    if not has_trainer:
        settings.warnings.append(
            "No trainer's config is given, so this is a full fine-tune with Adam, priced without checkpointing or "
            "packing unless a file or --set says otherwise. With those or LoRA, the real job needs less memory"
        )
    elif not (settings["full_sequences"] or plan.packed):
        settings.warnings.append(_UNPACKED.format(seq_len=f"{plan.seq_len:,}"))
    if settings["dtype"] == "fp32" or (has_trainer and not settings["dtype"]):
        settings.warnings.append(_NO_PRECISION)
    if settings["nodes"] and settings["gpus"] == scenario.gpus and settings["nodes"] != -(-scenario.gpus // per_node):
        settings.notes.append(f"num_machines is {settings['nodes']}, but the topology has {per_node} GPUs a node")
    settings.notes += document_notes(plan)
