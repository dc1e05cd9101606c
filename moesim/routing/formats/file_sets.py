"""Finds the files that make up one trace: engines write one for each rank."""

import re
from collections.abc import Collection
from pathlib import Path

from moesim.base.errors import InputError

_RANK = re.compile(r"(.*rank_?)(\d+)(\.\w+)", re.IGNORECASE)
_SGLANG = re.compile(r"expert_distribution_recorder_(\d+(?:\.\d+)?)_(\d+)\.pt")
_SIDE_FILE = re.compile(r"\.|(router_state|cooccurrence|token_selected_experts)_rank|meta_info\.json")
# Each SGLang rank stamps its file with its own clock.
SAME_DUMP_S = 60


def rank_of(path: Path) -> int | None:
    match = _SGLANG.fullmatch(path.name) or _RANK.fullmatch(path.name)
    return int(match[2]) if match else None


def files_of(path: Path, suffixes: Collection[str]) -> list[Path]:
    """In rank order. `path` is a lone file, a folder, or one file of a set."""
    if not path.is_dir() and not path.is_file():
        raise InputError(f"{path}: no such file or folder. Check the path.")
    if path.is_file() and path.name != "meta_info.json":
        return _set_of(path)
    folder = path if path.is_dir() else path.parent
    folder = folder / "tokens_per_expert" if (folder / "tokens_per_expert").is_dir() else folder
    found = sorted(
        each
        for each in folder.iterdir()
        if each.is_file() and each.suffix.lower() in suffixes and not _SIDE_FILE.match(each.name)
    )
    if not found:
        raise InputError(f"{path} holds no trace. Traces end in {', '.join(sorted(suffixes))}.")
    ranked = [each for each in found if rank_of(each) is not None]
    files = _set_of((ranked or found)[0])
    if others := [each for each in ranked or found if each not in files]:
        if not ranked and len({re.sub(r"\d+", "", each.name) for each in found}) == 1 and found[0].suffix != ".pt":
            return sorted(found, key=lambda each: (len(each.name), each.name))  # numbered parts, such as responses
        raise InputError(f"{path} holds several traces, such as {files[0].name} and {others[0].name}. Name one.")
    return files


def _set_of(path: Path) -> list[Path]:
    by_rank: dict[int, Path] = {}
    if own := _SGLANG.fullmatch(path.name):
        matches = filter(None, (_SGLANG.fullmatch(each.name) for each in path.parent.iterdir()))
        for gap_s, rank, name in sorted((abs(float(m[1]) - float(own[1])), int(m[2]), m[0]) for m in matches):
            if gap_s <= SAME_DUMP_S:
                by_rank.setdefault(rank, path.with_name(name))
    elif own := _RANK.fullmatch(path.name):
        matches = filter(None, (_RANK.fullmatch(each.name) for each in path.parent.iterdir()))
        by_rank = {int(m[2]): path.with_name(m[0]) for m in matches if m.group(1, 3) == own.group(1, 3)}
    return [by_rank[rank] for rank in sorted(by_rank)] or [path]
