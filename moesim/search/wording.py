"""Plans, their memory and their skew limits in a few words, and the footnotes of a table of them."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import count, product
from string import ascii_lowercase
from typing import TYPE_CHECKING, Any

from moesim.base import units
from moesim.model.layout import is_layout_string

if TYPE_CHECKING:
    from moesim.search.ranking import Switch
    from moesim.search.skew_limit import SkewLimit

SWITCH_LEGEND = "A software switch is a field of the plan. To fuse an operator, take it out of plan.unfused."
_DEGREES = ("tp", "cp", "pp", "ep", "etp", "fsdp")


def degrees_and_schedule(plan: Mapping[str, Any]) -> tuple[str, str]:
    degrees = " ".join(f"{name.upper()}{plan[name]}" for name in _DEGREES if plan[name] > 1) or "DP only"
    return degrees, f"interleaved x{plan['vp']}" if plan["schedule"] == "interleaved" else plan["schedule"]


def describe_plan(plan: Mapping[str, Any]) -> str:
    """What a search chooses, from a plan with every field resolved."""
    degrees, schedule = degrees_and_schedule(plan)
    words = {
        degrees: True,
        f"mb {plan['micro_batch']}": plan["micro_batch"] > 1,
        schedule: plan["pp"] > 1 or schedule != "1f1b",
        "even layers": plan["layout"] == "even" and (plan["pp"] > 1 or plan["vp"] > 1),
        "even stages": plan["layout"] == "count-embedding-and-loss",
        "own layout": is_layout_string(plan["layout"]),
        plan["dispatcher"]: plan["ep"] > 1,
        "a2a overlap": plan["a2a_overlap"],
        "shared overlap": plan["shared_expert_overlap"],
        "a2a CP": plan["cp"] > 1 and plan["cp_comm"] == "a2a",
        f"ZeRO-{plan['zero']}": plan["zero"] in (0, 2),
        "weights kept": plan["fsdp"] and not plan["fsdp_reshard"],
        f"recompute {units.setting(plan['recompute'])}": plan["recompute"],
    }
    return ", ".join(word for word, applies in words.items() if applies)


def describe_fine_tuning(plan: Mapping[str, Any]) -> list[str]:
    """What a search leaves as it is, from a plan with every field resolved."""
    words = {
        f"LoRA rank {plan['lora_rank']}": plan["lora_rank"],
        f"{plan['base_weights']} base weights": plan["lora_rank"] and plan["base_weights"] != "bf16",
        f"offload {units.setting(plan['offload'])}": plan["offload"],
        "packed": plan["packed"],
        "Muon": plan["optimizer"] == "muon",
    }
    return [word for word, applies in words.items() if applies]


def describe_setting(name: str, value: Any) -> str:
    """As a user would type it, but for a histogram of lengths, which would fill the screen."""
    if not (name.endswith("document_lens") and isinstance(value, Mapping)):
        return units.setting(value)
    counts = {int(length): number for length, number in value.items()}  # JSON's keys are text
    if not (documents := sum(counts.values())):
        return "none"
    mean = sum(length * number for length, number in counts.items()) / documents
    return f"{documents:,} of {min(counts):,} to {max(counts):,} tokens, mean {mean:,.0f}"


def _joined(words: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), *words[-1:])))


def describe_changes(changes: Mapping[str, Any]) -> str:
    return _joined([f"{name}={units.setting(value)}" for name, value in changes.items()])


def describe_switches(switches: Iterable["Switch"]) -> str:
    gains = [f"{each.name} ({each.speedup - 1:+.1%})" for each in switches]
    return f"Software changes to make, with the speed that each adds: {_joined(gains)}."


def describe_held(degrees: Sequence[str], how: str = "") -> str:
    names, them = _joined([name.upper() for name in degrees]), "them" if len(degrees) > 1 else "it"
    return (
        f"{names} {'were' if len(degrees) > 1 else 'was'} held at 1, as this framework uses {them} only when asked. If "
        f"your trainer has {them}, {how or f'set {them} in the plan or pass --open ' + ','.join(degrees)}."
    )


def memory_cell(reserved_gib: float, allocated_gib: float) -> str:
    """Reserved memory leads, since it decides whether a plan fits."""
    return f"{reserved_gib:,.1f} ({allocated_gib:,.1f})"


def memory_legend(limits_gib: Iterable[float] = (), offloads: bool = False) -> str:
    """Explains `memory_cell`, with the limit if all rows share it."""
    limits = set(limits_gib)
    limit = f"; the limit is {limits.pop():.1f}" if len(limits) == 1 else ""
    host = " Host is the GiB that one node offloads." if offloads else ""
    return f"GiB are reserved, with the allocated part in brackets{limit}.{host}"


def describe_skew_limit(limit: "SkewLimit") -> str:
    load = f"one rank gets {limit.rank_imbalance:.2f} times the mean load in every layer and micro-batch"
    words = {
        "limited": f"The plan fits until {load}.",
        "always fits": f"The plan fits even if {load}, the most that routing can send it.",
        "never fits": f"The plan does not fit even without skew: it needs {limit.peak_reserved_gib:,.1f} GiB.",
    }
    fits = "fits" if limit.fits_young else "does not fit"
    return (
        f"{words[limit.verdict]} With a young router it {fits}, at {limit.young_peak_reserved_gib:,.1f} GiB reserved."
    )


def footnotes(caveats_by_row: Iterable[list[str]]) -> tuple[list[str], list[str]]:
    """Each row's marks, such as `[a,b]`, and the lines that explain them. A caveat of every row needs no mark."""
    rows = list(caveats_by_row)
    distinct = dict.fromkeys(caveat for row in rows for caveat in row)
    common = [caveat for caveat in distinct if all(caveat in row for row in rows)]
    letters = ("".join(word) for length in count(1) for word in product(ascii_lowercase, repeat=length))
    letter_of = {caveat: next(letters) for caveat in distinct if caveat not in common}
    marks = [",".join(letter_of[caveat] for caveat in row if caveat in letter_of) for row in rows]
    lines = [f"[{letter}] {caveat}" for caveat, letter in letter_of.items()]
    lines += [f"{'Caveat for all' if len(rows) > 1 else 'Caveat'}: {caveat}" for caveat in common]
    return [mark and f"[{mark}]" for mark in marks], lines
