"""What the files say of one job, each value with the key that it came from."""

from collections.abc import Mapping
from typing import Any

from moesim.base.errors import InputError
from moesim.base.schema import parse
from moesim.interop.trainers.config import Config, Origin
from moesim.train.plan.fields import Plan

# The plan fields that settle a setting of another name.
_SETTLED_BY = {"accumulation": "global_batch", "sharding": "framework", "dtype": "precision", "replicas": "fsdp"}
_SETTLED_BY |= {"shards": "fsdp", "offloads_optimizer": "offload", "offloads_parameters": "offload"}


class Settings:
    """Most are named as plan fields. `chosen` are the user's own plan fields, which win over every file."""

    def __init__(self, chosen: Mapping[str, Any]) -> None:
        self.chosen = chosen
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self.configs: list[Config] = []
        """All that were read."""
        self.named_deepspeed: list[Origin] = []
        self._values: dict[str, Any] = {}
        self.origins: dict[str, Origin] = {}

    def __getitem__(self, name: str) -> Any:
        return self.chosen.get(name, self._values.get(name))

    def chosen_release(self) -> Plan:
        """A plan that holds only the release of transformers that the user named, or else the latest."""
        return parse(
            Plan, {"global_batch": 1, "framework": "transformers", "release": self.chosen.get("release")}, "plan"
        )

    def state(self, name: str, value: Any, origin: Origin) -> None:
        """A file says so, and no other may say otherwise. None says nothing."""
        if value is None:
            return
        field = _SETTLED_BY.get(name, name)
        if name in self.origins and self._values[name] != value and field not in self.chosen:
            raise InputError(
                f"{self.origins[name]}, but {origin}. Make them agree, or settle it with --set plan.{field}=VALUE."
            )
        self._values[name], self.origins[name] = value, origin

    def read(self, name: str, config: Config, kind: Any, *keys: str, default: Any = None) -> None:
        self.state(name, config.get(kind, *keys), config.origin(*keys))
        self.default(name, default)

    def default(self, name: str, value: Any) -> None:
        """What holds unless a file says otherwise. Of two defaults, the first stays."""
        if self._values.get(name) is None:
            self._values[name] = value

    def force(self, name: str, value: Any) -> None:
        """One program overrules another."""
        self._values[name] = value

    def name_deepspeed(self, origin: Origin) -> None:
        """Its file is read once all that were given have been."""
        self.state("sharding", "deepspeed", origin)
        self.named_deepspeed.append(origin)

    def warn(self, origin: Origin, consequence: str) -> None:
        """Of something that changes the cost and that no scenario can say. `consequence` gives the direction."""
        self.warnings.append(f"{origin.path.name} has {origin.key}{_briefly(origin)}. {consequence}")

    def warn_if_on(self, config: Config, consequences: Mapping[str, str]) -> None:
        for key, consequence in consequences.items():
            if config.raw(key) and config.word(key) not in ("false", "none"):
                self.warn(config.origin(key), consequence)


def _briefly(origin: Origin) -> str:
    return "" if isinstance(origin.value, list | dict) else f": {origin.written}"
