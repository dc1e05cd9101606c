"""A scenario in the making."""

from dataclasses import dataclass, field
from typing import Any

from moesim.interop.launch.flags import Arguments

GIVE_MODEL = "Give --set model=NAME: a preset, a config.json or a Hugging Face id."


@dataclass
class Draft:
    document: dict[str, Any] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    arguments: Arguments | None = None
    """Megatron's flags, if the whole document was read from them."""
    switches: frozenset[str] = frozenset()
    """Those of the flags that are on and take no value."""
