"""Megatron's flags: those that are one field of a scenario, and a reader that remembers which ones were used."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from moesim.base.errors import InputError
from moesim.interop.launch.shell.unknowns import marks, without_marks
from moesim.interop.launch.spelling import harmless_flags, megatron_flag_names, misspells

MAX_FLAGS = 2000

Flags = dict[str, Any]
"""By name without the dashes: True for a switch, else a value or a list of values."""


class Flag(NamedTuple):
    name: str
    field: str
    kind: type = int
    default: Any = None
    """Megatron's. A flag at its default is not written."""


MODEL_FLAGS = (
    Flag("hidden-size", "hidden"),
    Flag("vocab-size", "vocab"),
    Flag("ffn-hidden-size", "dense_width", int, 0),
    Flag("swiglu", "gated", bool, False),
    Flag("mtp-num-layers", "mtp_layers", int, 0),
    Flag("mtp-use-repeated-layer", "tied_mtp", bool, False),
    Flag("num-experts", "experts", int, 0),
)
EXPERT_FLAGS = (
    Flag("moe-router-topk", "top_k"),
    Flag("moe-ffn-hidden-size", "expert_width"),
    Flag("moe-latent-size", "latent_width", int, 0),
    Flag("moe-router-score-function", "score", str, "softmax"),
)
GROUP_FLAGS = (Flag("moe-router-num-groups", "groups"), Flag("moe-router-group-topk", "top_groups"))
MLA_FLAGS = (
    Flag("q-lora-rank", "q_lora_rank", int, 0),
    Flag("kv-lora-rank", "kv_lora_rank", int, 32),
    Flag("qk-pos-emb-head-dim", "rope_dim", int, 64),
    Flag("v-head-dim", "v_head_dim", int, 128),
)
PLAN_FLAGS = (
    Flag("global-batch-size", "global_batch"),
    Flag("micro-batch-size", "micro_batch"),
    Flag("seq-length", "seq_len"),
    Flag("tensor-model-parallel-size", "tp"),
    Flag("context-parallel-size", "cp"),
    Flag("pipeline-model-parallel-size", "pp"),
    Flag("tp-comm-overlap", "tp_overlap", bool, False),
    Flag("overlap-grad-reduce", "dp_overlap", bool, False),
)
EXPERT_PLAN_FLAGS = (
    Flag("expert-model-parallel-size", "ep"),
    Flag("expert-tensor-parallel-size", "etp"),
    Flag("overlap-moe-expert-parallel-comm", "a2a_overlap", bool, False),
    Flag("moe-shared-expert-overlap", "shared_expert_overlap", bool, False),
)
ROUTING_FLAGS = (
    Flag("moe-expert-capacity-factor", "capacity_factor", float),
    Flag("moe-pad-expert-input-to-capacity", "pad_to_capacity", bool, False),
)

FP8_RECIPES = {"fp8": "tensorwise", "fp8-blockwise": "blockwise", "mxfp8": "mxfp8"}
SHARDING_STRATEGIES = ("no_shard", "optim", "optim_grads", "optim_grads_params")  # by ZeRO stage

# No field chooses these, so they are always written, and an import lists other values as not modelled.
ASSUMED: Flags = {
    "bf16": True,
    "transformer-impl": "transformer_engine",
    "normalization": "RMSNorm",
    "position-embedding-type": "rope",
    "attention-dropout": "0.0",
    "hidden-dropout": "0.0",
}
ASSUMED_WITH_EXPERTS: Flags = {"moe-router-dtype": "fp32"}


def write_flags(table: Iterable[Flag], fields: Mapping[str, Any]) -> Flags:
    return {flag.name: fields[flag.field] for flag in table if fields[flag.field] != flag.default}


def as_words(name: str, value: Any) -> list[str]:
    return [f"--{name}", *map(str, () if value is True else value if isinstance(value, list) else (value,))]


class Arguments:
    """As in argparse, the last of a repeated flag counts."""

    def __init__(self, words: Iterable[str]) -> None:
        self._values: dict[str, list[str]] = {}
        self._used: set[str] = set()
        self.unknown = ""
        """The marks of the unknowns that can change the answer."""
        name, values = "", list[str]()
        for word in words:
            if flag := re.fullmatch(r"--([A-Za-z][\w-]*)(=.*)?", without_marks(word), re.DOTALL):
                name = flag[1]
                values = self._values[name] = [word.partition("=")[2]] if flag[2] else []
            elif word:
                values.append(word)
            # Past a harmless flag's own value, an unknown word may be any flags.
            may_be_flags = not flag and not without_marks(word) and len(values) > harmless_flags().get(name, 0)
            if name.endswith("data-path") and len(values) > 1 and re.fullmatch(r"[0-9.]+", values[-2]):
                may_be_flags = False  # a path follows its weight
            if name not in harmless_flags() or may_be_flags or (not flag and without_marks(word).startswith("--")):
                self.unknown += marks(word)
        if len(self._values) > MAX_FLAGS:
            raise InputError(f"the command has over {MAX_FLAGS:,} different flags. Check that this is a launch script.")
        self._foreign = [name for name in self._values if name not in megatron_flag_names()]

    def significant(self) -> dict[str, list[str]]:
        return {name: values for name, values in self._values.items() if name not in harmless_flags()}

    def names(self, name: str) -> bool:
        """Whether the flag may be given, whatever its value. A misspelling of it is an error."""
        for given in self._foreign:
            if given != name and misspells(given, name):
                raise InputError(
                    f"Megatron has no --{given}. Did you mean --{name}? Correct it, or remove it if a fork adds it."
                )
        return name in self._values

    def peek(self, name: str) -> str:
        """Its value, without counting the flag as modelled."""
        return "".join(self._values.get(name, ())).strip("'\"")

    def values(self, name: str, most: int = 64) -> list[str] | None:
        self._used.add(name)
        if not self.names(name):
            return None
        values = self._values[name]
        if len(values) > most:
            raise InputError(f"--{name} is followed by the stray word {values[most][:40]!r}. Check its quotes.")
        return [value.strip("'\"") for value in values]

    def has(self, *names: str) -> bool:
        return any([self.values(name, 0) is not None for name in names])  # noqa: C419 - each is to count as used

    def get(self, name: str, kind: type = str, default: Any = None) -> Any:
        if kind is bool:
            return self.has(name)
        if (values := self.values(name, 1)) is None:
            return default
        try:
            return kind(values[0])
        except (IndexError, ValueError):
            raise InputError(
                f"--{name} needs {'a value' if kind is str else 'a number'}, but has {''.join(values)[:40] or 'none'}. "
                "Correct it, or check that the script is whole."
            ) from None

    def choice(self, name: str, known: Iterable[str], default: str) -> str:
        if (value := self.get(name, str, default)) not in known:
            raise InputError(f"moesim cannot cost --{name} {value[:40]}. Use one of {', '.join(known)}.")
        return str(value)

    def fields(self, table: Iterable[Flag]) -> dict[str, Any]:
        found = {flag.field: self.get(flag.name, flag.kind) for flag in table}
        return {field: value for field, value in found.items() if value is not None}

    def unused(self, implied: Flags) -> list[str]:
        """Flags that nothing has read, other than those that say what `implied` does."""
        return [
            f"--{name}"
            for name, values in self._values.items()
            if name not in self._used and (name not in implied or as_words(name, implied[name])[1:] != values)
        ]
