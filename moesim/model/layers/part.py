"""A part is one residual branch of a layer, with its norm: a token mixer or an MLP."""

from typing import ClassVar, Literal, NamedTuple

from pydantic import Field

from moesim.base.schema import Record
from moesim.model.operators import Operator, Shard


class Heads(NamedTuple):
    """Something that TP splits, and so must divide."""

    what: str
    number: int
    copied: bool = False
    """Past that many ranks, each holds a copy."""
    split_by_cp: Literal["never", "a2a", "always"] = "never"
    """Whether CP splits it further: under `cp_comm: a2a`, or in any case."""


class Cache(NamedTuple):
    """What inference keeps of one sequence, without TP."""

    token_bytes: float = 0
    window: int = 0
    """The most tokens that are kept; 0 for all."""
    state_bytes: float = 0
    """Whatever the length."""
    heads: int = 1
    """TP splits the tokens' bytes by these, and past that many ranks copies them. It always splits the state."""


class Part(Record):
    """Its fields are what a user writes under `model.parts`. Equal parts compare equal."""

    kind: ClassVar[str]
    attends: ClassVar[bool] = False
    """It is softmax attention of some kind."""
    modules: ClassVar[tuple[str, ...]] = ()
    """That `recompute` and `cuda_graphs` can name only in a model with this part."""
    hidden: int = Field(0, exclude=True)
    """The model fills it in."""

    @property
    def name(self) -> str:
        """Its share of a layer's name."""
        return self.kind.replace("_", " ")

    @property
    def label(self) -> str:
        """As a model's pattern is shown."""
        return self.kind

    def check(self) -> None:
        """Raises InputError unless the sizes go together."""

    def operators(self, shard: Shard) -> list[Operator]:
        raise NotImplementedError

    def head_counts(self) -> tuple[Heads, ...]:
        return ()

    def caches(self) -> tuple[Cache, ...]:
        return ()
