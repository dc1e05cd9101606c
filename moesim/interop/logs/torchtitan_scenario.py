"""The scenario of a torchtitan log."""

from collections.abc import Mapping
from typing import Any

from moesim.interop.launch.torchtitan import SCHEDULES
from moesim.interop.logs.attempts import Printed
from moesim.interop.logs.draft import GIVE_MODEL, Draft
from moesim.interop.logs.torchtitan import gpus_of, step_tokens
from moesim.interop.logs.torchtitan_model import logged_model, printed_sizes
from moesim.interop.logs.values import Settings, count


def torchtitan_draft(printed: Printed, changes: Mapping[str, Any]) -> Draft:
    facts, draft = printed.settings("torchtitan") | printed.facts, Draft()
    model = logged_model(facts, draft.notes)
    if not model and "model" not in changes:
        name = f", {facts['model_name']}," if "model_name" in facts else ""
        draft.missing.append(f"The log's model{name} is no preset, and its sizes cannot be read. {GIVE_MODEL}")
    if "fp4" in facts and "plan.precision" not in changes:
        draft.missing.append("moesim cannot cost the log's NVFP4. Give --set plan.precision=mxfp8 for the nearest.")
    plan: dict[str, Any] = {"framework": "torchtitan"} | _degrees(facts) | _batch(facts) | _switches(facts, draft.notes)
    if gpus_of(facts) and facts["pp"] > 1:
        plan |= _pipeline(facts, draft.notes)
    draft.document = {
        "model": model or printed_sizes(facts.get("model_arguments", {})) or None,
        "gpus": gpus_of(facts) or None,
        "plan": plan,
    }
    if any(value is True for name, value in facts.items() if name.endswith("moe_force_load_balance")):
        draft.document["routing"] = "balanced"
    return draft


def _degrees(facts: Settings) -> dict[str, Any]:
    if not gpus_of(facts):
        return {}
    plan = {name: facts[name] for name in ("tp", "cp", "pp")}
    plan["ep"] = count(facts, "parallelism.expert_parallel_degree", count(facts, "ep", 1))
    if (etp := count(facts, "etp", count(facts, "parallelism.expert_tensor_parallel_degree"))) > 1:
        plan["etp"] = etp
    if facts["dp_replicate"] > 1:
        plan["fsdp"] = facts["dp_shard"] * facts["cp"]
    return plan


def _batch(facts: Settings) -> dict[str, Any]:
    if not (seq_len := count(facts, "seq_len")):
        return {}
    local = count(facts, "local_batch") or count(facts, "local_tokens") // seq_len
    if count(facts, "pp") > 1:
        size = count(facts, "parallelism.pipeline_parallel_microbatch_size", 1)
        local = local // count(facts, "pp_micro_batches") if count(facts, "pp_micro_batches") else size
    return {"global_batch": step_tokens(facts) // seq_len, "micro_batch": max(local, 1), "seq_len": seq_len}


def _pipeline(facts: Settings, notes: list[str]) -> dict[str, Any]:
    named = str(facts.get("schedule") or facts.get("parallelism.pipeline_parallel_schedule"))
    plan: dict[str, Any] = {"fsdp_reshard": facts.get("parallelism.fsdp_reshard_after_forward") == "always"}
    if schedule := {theirs.lower(): ours for ours, theirs in SCHEDULES.items()}.get(named.lower()):
        plan["schedule"] = schedule
    else:
        notes.append("the pipeline schedule is none that moesim knows; set plan.schedule to the nearest")
    usual = 1 if schedule in ("gpipe", "1f1b", None) else 2
    plan["vp"] = count(facts, "stages") // facts["pp"] or usual
    return plan


def _switches(facts: Settings, notes: list[str]) -> dict[str, Any]:
    plan: dict[str, Any] = {}
    model = facts.get("model_arguments", {})
    if (mode := str(facts.get("recompute") or "none").lower()) != "none":
        plan["recompute"] = ["full" if "full" in mode else "selective"]
        if "full" not in mode and facts.get("activation_checkpoint.selective_ac_option") != "op":
            notes.append("selective recomputation is priced by operator, though it may be of every few layers")
    if "compile" in facts:
        plan["compile"] = True
    elif facts.get("compile.enable") is True:
        notes.append(
            "only parts of the model are compiled, and it is priced as eager; plan.compile=true is the other end"
        )
    if "mxfp8" in facts:
        plan["precision"] = "mxfp8"
    elif "fp8" in facts or "fp8_layers" in facts:
        plan |= {"precision": "fp8", "fp8_param_gather": facts.get("fp8_gather") is True}
    if "async_tp" in facts:
        plan["tp_overlap"] = True
    if "offload" in facts:
        plan["offload"] = ["optimizer", "parameters"]
    if "flex" in facts or model.get("use_flex_attn") or "flex" in (model.get("attn_type"), model.get("attn_backend")):
        plan["attention_kernel"] = "flex"
    elif model.get("use_flex_attn") is False:
        plan["attention_kernel"] = "sdpa"
    if model.get("use_grouped_mm") is False and model.get("moe_enabled", True):
        plan["expert_kernel"] = "loop"
    if count(facts, "loss.num_chunks") > 1:
        plan["loss_kernel"] = "chunked"
    if "bfloat16" in (facts.get("training.dtype"), facts.get("precision.dtype")):
        plan |= {"master_weights": False, "optimizer_precision": "bf16"}
    if "bfloat16" in (facts.get("training.mixed_precision_reduce"), facts.get("precision.reduce_dtype")):
        plan["grad_precision"] = "bf16"
    if (reshard := facts.get("parallelism.fsdp_reshard_after_forward")) in ("always", "never"):
        plan["fsdp_reshard"] = reshard == "always"
    if (backend := facts.get("parallelism.expert_parallel_comm_backend")) in ("deepep", "hybridep"):
        plan["dispatcher"] = backend
    if not any(name.startswith("training.") for name in facts):
        notes.append("the log holds neither the config nor the command, so the weights' precision is the default")
    return plan
