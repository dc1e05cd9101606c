"""What a family of models needs beyond the keys that all families share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

Keys = Mapping[str, Any]
"""A config's keys, with those of its text decoder on top, and without those that are null."""
Fields = dict[str, Any]
"""Of `Model`."""


class UnsupportedMechanism(Exception):
    """Says what the model uses, such as "an encoder (is_encoder_decoder)"."""


@dataclass(frozen=True)
class Family:
    fields: Fields = field(default_factory=dict)
    """What its code does without saying so in its config. A common key overrides it."""
    defaults: Keys = field(default_factory=dict)
    """For the keys that a config omits, as in transformers."""
    read: Callable[[Keys, Fields], Fields] | None = None
    """From the keys and the common fields to the fields that differ; None removes one. It answers for every
    mechanism in the config, and raises UnsupportedMechanism for one that has no cost model."""
    windowed: Callable[[int, int], bool] | None = None
    """Whether a layer, from 0, of that many has the window, where the config lists no `layer_types`."""
