"""A dense MLP."""

from typing import ClassVar

from pydantic import Field

from moesim.base.schema import Count
from moesim.model import eager
from moesim.model.layers.part import Part
from moesim.model.operators import Operator, Shard, activation, linear, norm, placed, residual_add


def mlp_norm(shard: Shard, hidden: int) -> Operator:
    operator = norm(shard, "mlp norm", shard.residual_tokens, hidden)
    operator.rerun_by = ("layernorm",)
    return operator


class Mlp(Part):
    """A dense MLP."""

    kind: ClassVar[str] = "mlp"
    modules: ClassVar[tuple[str, ...]] = ("mlp",)
    width: Count = Field(le=2**22, description="Its inner width.")
    gated: bool = Field(True, description="It has a gate (SwiGLU): three matrices, not two.")

    @property
    def name(self) -> str:
        return "dense"

    def operators(self, shard: Shard) -> list[Operator]:
        first, last = mlp_norm(shard, self.hidden), residual_add(shard.residual_tokens, self.hidden)
        return placed([first, *self.projections(shard, "mlp", "mlp"), last], "main", "mlp")

    def projections(self, shard: Shard, module: str, name: str) -> list[Operator]:
        """Without the norm and the residual. `module` is its name for recomputation."""
        parts = (1, 1) if self.gated else (1,)
        up = linear(shard, f"{name} up", self.hidden, len(parts) * self.width, "column", parts=parts)
        swiglu = eager.SWIGLU if "dense" in shard.kernels.separate_projections else eager.JOINED_SWIGLU
        act = activation(shard, self.gated, -(-self.width // shard.tp), swiglu, tokens=shard.tokens)
        down = linear(shard, f"{name} down", self.width, self.hidden, "row")
        up.rerun_by, up.freed_by = (module,), ("layernorm",)
        return [up, act.within(module), down.within(module)]
