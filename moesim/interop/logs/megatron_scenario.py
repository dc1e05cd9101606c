"""The scenario of a log of Megatron's family, through the importer of launch scripts."""

from collections import defaultdict
from collections.abc import Mapping
from math import prod
from typing import Any

from moesim.base.errors import InputError
from moesim.base.schema import parse
from moesim.interop.launch.flags import EXPERT_PLAN_FLAGS, MODEL_FLAGS, PLAN_FLAGS, Arguments, Flag, Flags, as_words
from moesim.interop.launch.importing import named_model, read_job
from moesim.interop.launch.model_flags import matching_preset, read_model
from moesim.interop.logs import bridge
from moesim.interop.logs.attempts import Printed
from moesim.interop.logs.draft import GIVE_MODEL, Draft
from moesim.interop.logs.flags import chosen_switches, flags_of
from moesim.interop.logs.forks import require_priced, without_forks
from moesim.interop.logs.nemo import nemo_arguments
from moesim.interop.logs.values import Settings, count, section
from moesim.model.architecture import Model
from moesim.model.load import load_model
from moesim.scenario.overrides import apply_changes

_DEGREES = ("tp", "pp", "cp")
_SIZES = (*MODEL_FLAGS, Flag("num-layers", "layers"), Flag("num-attention-heads", "heads"))


def megatron_draft(printed: Printed, batch: int, changes: Mapping[str, Any]) -> Draft:
    """`batch` is that of the last steps, if their lines tell it."""
    draft = Draft()
    given = apply_changes({}, changes)
    settings = _arguments(printed, draft.notes)
    is_whole = bool(settings)
    settings = settings or section(printed.facts, "core")
    flags = flags_of(settings | ({"global_batch_size": batch} if batch else {}))
    plan = _fields(flags, PLAN_FLAGS + (EXPERT_PLAN_FLAGS if "num-experts" in flags or not is_whole else ()))
    given_plan = given["plan"] if isinstance(given.get("plan"), Mapping) else {}
    for flag in PLAN_FLAGS:
        if flag.field not in plan and count(given_plan, flag.field):
            flags[flag.name] = given_plan[flag.field]
    gpus = count(printed.facts, "world_size") or count(settings, "world_size")
    gpus = _with_micro_batches(plan, gpus, count(printed.facts, "micro_batches"))
    draft.document = {"model": _fields(flags, _SIZES) or None, "gpus": gpus or None, "plan": plan}

    if not is_whole:
        if "model" not in given:
            name = f", but for its name, {printed.facts['model_name']}" if "model_name" in printed.facts else ""
            draft.missing.append(f"The log does not tell the model{name}. {GIVE_MODEL}")
        if not {*_DEGREES, "ep"} & {*plan, *given_plan}:
            draft.missing.append("The log does not tell the plan. Give its degrees, as in --set plan.tp=2.")
        draft.notes.append("the log holds no whole configuration, so what it leaves open has moesim's defaults")
        return draft
    if settings.get("peft") and "lora_rank" not in given_plan:
        draft.missing.append("The log is of a run with adapters. Give --set plan.lora_rank=RANK and their targets.")
    if not (settings.get("bf16") or settings.get("fp16")):
        draft.notes.append("the run is in FP32, which moesim cannot cost: as BF16, it is far too fast and too small")
    arguments = Arguments(word for name, value in flags.items() for word in as_words(name, value))
    model = _model(draft, arguments, settings, changes)
    gpus = gpus or count(given, "gpus")
    if model and gpus and {"seq-length", "micro-batch-size"} <= flags.keys():
        _read_job(draft, arguments, flags, model, gpus, "recompute" in given_plan)
    return draft


def _arguments(printed: Printed, notes: list[str]) -> Settings:
    if arguments := printed.settings("megatron"):
        vocab = printed.facts.get("vocab_size") or arguments.get("vocab_size")  # the tokenizer is built later
        return without_forks(arguments | {"vocab_size": vocab}, printed.facts, notes)
    if bridge.is_printed(printed):
        return bridge.bridge_arguments(printed, notes)
    return nemo_arguments(printed) if "model.hidden_size" in printed.settings("nemo") else {}


def _fields(flags: Flags, table: tuple[Flag, ...]) -> dict[str, Any]:
    """What can be reported even if the rest cannot be read."""
    return {flag.field: flags[flag.name] for flag in table if type(flags.get(flag.name)) is flag.kind}


def _with_micro_batches(plan: dict[str, Any], gpus: int, micro_batches: int) -> int:
    """The GPUs. The number of micro-batches gives them from the micro-batch's size, or the other way round."""
    replica = prod(count(plan, degree, 1) for degree in _DEGREES)
    sequences = count(plan, "global_batch") // micro_batches if micro_batches else 0
    if not gpus and count(plan, "micro_batch"):
        return sequences // plan["micro_batch"] * replica
    if gpus and "tp" in plan and (size := sequences * replica // gpus):
        plan.setdefault("micro_batch", size)
    return gpus


def _model(draft: Draft, arguments: Arguments, settings: Settings, changes: Mapping[str, Any]) -> Model | None:
    if "model" in changes:
        return load_model(apply_changes({}, changes)["model"])
    try:
        require_priced(settings)
        fields = read_model(arguments)
        model = parse(Model, {"vocab": 1} | fields, "model")
    except InputError as error:
        draft.missing.append(f"The log's model cannot be read: {error} {GIVE_MODEL}")
        return None
    if "vocab" not in fields and "model.vocab" not in changes and not matching_preset(model, any_vocab=True):
        draft.missing.append("The log does not tell the vocabulary's size. Give --set model.vocab=SIZE.")
        draft.document["model"] = {name: value for name, value in model.given().items() if name != "vocab"}
        return model
    model, draft.document["model"] = named_model(fields, changes, draft.notes)
    return model


def _read_job(
    draft: Draft, arguments: Arguments, flags: Flags, model: Model, gpus: int, recompute_is_set: bool
) -> None:
    # In groups of any size each layer is recomputed once, so only the memory differs.
    takes_as_long = flags.get("recompute-method") == "uniform"
    try:
        draft.document |= read_job(
            arguments, defaultdict(str), model, gpus, draft.notes, recompute_is_set or takes_as_long
        )
    except InputError as error:
        draft.missing.append(f"The log's plan cannot be read: {error}")
        return
    draft.arguments = arguments
    draft.switches = chosen_switches(flags)
