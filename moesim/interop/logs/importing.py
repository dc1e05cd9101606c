"""Turns what an attempt printed into a scenario, or says what is missing."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from moesim.interop.launch.importing import ImportedLaunch, document_notes, load_job, unmodelled_flags
from moesim.interop.logs.attempts import Printed
from moesim.interop.logs.draft import Draft
from moesim.interop.logs.gpu import topology_of
from moesim.interop.logs.megatron_scenario import megatron_draft
from moesim.interop.logs.torchtitan import gpus_of, step_tokens
from moesim.interop.logs.torchtitan_scenario import torchtitan_draft
from moesim.scenario.overrides import apply_changes
from moesim.scenario.scenario import load

_ORDER = ("model", "topology", "gpus", "plan", "routing")
_NEEDED = {
    "topology": "The log does not tell the cluster. Give a preset or a file, as in --set topology=h100.",
    "gpus": "The log does not tell how many GPUs ran. Give --set gpus=COUNT.",
}
_NEEDED_IN_PLAN = {
    "global_batch": "The log does not tell the global batch. Give --set plan.global_batch=SEQUENCES.",
    "micro_batch": "The log does not tell the micro-batch. Give --set plan.micro_batch=SEQUENCES.",
    "seq_len": "The log does not tell the sequence length. Give --set plan.seq_len=TOKENS.",
}


def draft_of(printed: Printed, changes: Mapping[str, Any]) -> Draft:
    """The document is without the `changes`, but what they give is not missing."""
    facts = printed.facts
    if gpus_of(facts) or step_tokens(facts) or "torchtitan" in printed.dumps:
        draft = torchtitan_draft(printed, changes)
    else:
        draft = megatron_draft(printed, facts.get("last_batch", 0), changes)
    document: dict[str, Any] = draft.document | {
        "topology": topology_of(facts, [] if "topology" in changes else draft.notes)
    }
    if "month" in facts and "plan.release" not in changes:
        document["plan"]["release"] = facts["month"]
        draft.notes.append("plan.release is the month of the run; set it earlier if the software was older")
    draft.document = {name: document[name] for name in _ORDER if document.get(name) is not None}
    changed = apply_changes(draft.document, changes)
    draft.missing += [question for name, question in _NEEDED.items() if name not in changed]
    if isinstance(plan := changed.get("plan"), Mapping):
        draft.missing += [question for name, question in _NEEDED_IN_PLAN.items() if name not in plan]
    return draft


def imported(draft: Draft, changes: Mapping[str, Any], name: str) -> ImportedLaunch:
    """Of a draft that lacks nothing."""
    document, flags = draft.document, []
    if draft.arguments is None:
        scenario = load(document, changes)
    else:
        scenario = load_job(document, draft.arguments, changes, draft.notes)
        flags = [flag for flag in unmodelled_flags(draft.arguments, scenario, scenario.model) if flag in draft.switches]
    if "name" not in changes:
        scenario = replace(scenario, name=name)
    found = ImportedLaunch(scenario, tuple(flags), (*draft.notes, *document_notes(scenario.plan)))
    return replace(found, unmodelled_flags=tuple(found.costly_flags))
