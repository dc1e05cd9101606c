"""Which blocks each pipeline stage holds, in Megatron's notation: E embedding, t layer, m MTP, L loss."""

import re
from itertools import accumulate, groupby

from moesim.base.errors import InputError
from moesim.model.architecture import Model
from moesim.model.structure import structure_of

AUTO = "auto"
EVEN = "even"
COUNT_ENDS = "count-embedding-and-loss"
MAX_EXPANDED_LENGTH = 16_384

Layout = tuple[str, ...]


def is_layout_string(layout: str) -> bool:
    return layout.strip().lower() not in (AUTO, EVEN, COUNT_ENDS)


def block_letters(model: Model) -> str:
    return "E" + "t" * model.layers + "m" * model.mtp_layers + "L"


def parse_layout(text: str) -> Layout:
    """`Et*3|(tt|)*2,L` as one string of blocks for each stage."""
    expanded = re.sub(r"[\s,\\]", "", text).translate(str.maketrans("eTMl", "EtmL"))
    for repeated in (r"\(([^()]*)\)\*([0-9]{1,5})(?![0-9])", r"([EtmL|])\*([0-9]{1,5})(?![0-9])"):
        if sum(len(unit) * int(times) for unit, times in re.findall(repeated, expanded)) > MAX_EXPANDED_LENGTH:
            raise InputError(f"plan.layout expands past {MAX_EXPANDED_LENGTH:,} blocks. Check its repeat counts.")
        expanded = re.sub(repeated, lambda match: match[1] * int(match[2]), expanded)
    if stray := re.search(r"[^EtmL|]", expanded):
        raise InputError(
            f"plan.layout: {stray[0]!r} in {text[:60]!r} is not understood. Use E, t, m, L, | between stages, x*3 and "
            f"(...)*3 without nesting; or {AUTO}, {EVEN} or {COUNT_ENDS}."
        )
    return tuple(expanded.split("|"))


def format_layout(layout: Layout) -> str:
    def short(stage: str) -> str:
        return re.sub(r"t{3,}", lambda run: f"t*{len(run[0])}", stage)

    runs = [(short(stage), len(list(same))) for stage, same in groupby(layout[:-1])]
    return "".join(f"({stage}|)*{n}" if n > 2 else f"{stage}|" * n for stage, n in runs) + short(layout[-1])


def check_layout(layout: Layout, model: Model) -> None:
    blocks = "".join(layout)
    for letter, count, what in (("t", model.layers, "layers"), ("m", model.mtp_layers, "mtp_layers")):
        if blocks.count(letter) != count:
            raise InputError(
                f"plan.layout holds {blocks.count(letter)} of {letter}, but the model has {what} = {count}. "
                f"Make them equal, or use {AUTO}."
            )
    if blocks != block_letters(model) or not layout[0].startswith("E") or not layout[-1].endswith("L"):
        raise InputError("plan.layout must start with one E, then every t, then every m, and end with one L.")
    if sum("m" in stage for stage in layout) > 1:
        raise InputError("plan.layout splits the MTP layers. Put every m in one stage.")


def splits_evenly(model: Model, stages: int, layout: str) -> bool:
    return (model.layers + (2 if layout == COUNT_ENDS else 0)) % stages == 0


def even_layout(model: Model, stages: int, counts_ends: bool) -> Layout:
    """Equally many layers in each stage, where the embedding and the loss may count as one. MTP stays with the loss."""
    first, last = "E", "m" * model.mtp_layers + "L"
    units = [first, *"t" * model.layers, last] if counts_ends else list("t" * model.layers)
    if not counts_ends:
        units[0] = first + units[0]
        units[-1] += last
    size = len(units) // stages
    return tuple("".join(units[stage * size : (stage + 1) * size]) for stage in range(stages))


def index_cuts(model: Model) -> set[int]:
    """Counts of blocks after which a cut would part sparse attention from the indexer whose choice it reuses."""
    return {layer + 1 for layer in structure_of(model).index_borrowers}


def keeps_indexers(model: Model, stages: int, layout: str) -> bool:
    """Whether no stage needs an indexer of an earlier one. `auto` sees to that while there are enough other cuts."""
    if stages == 1 or not (unwanted := index_cuts(model)):
        return True
    if (name := layout.strip().lower()) == AUTO:
        between_mtp = range(model.layers + 2, model.layers + 1 + model.mtp_layers)
        return stages <= len(block_letters(model)) - len(unwanted.union(between_mtp))
    held = parse_layout(layout) if is_layout_string(layout) else even_layout(model, stages, name == COUNT_ENDS)
    return unwanted.isdisjoint(accumulate(map(len, held)))
