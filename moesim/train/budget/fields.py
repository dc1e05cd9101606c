"""The scenario's `budget` section."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from moesim.base.errors import InputError
from moesim.base.schema import Count, CountOrZero, Numeric, Positive, Record, field_name

MAX_PHASES = 16
MAX_SPARE_NODES = 2**16
_OF_THE_RUN = ("budget.ramp", "budget.phases")
Seconds = Annotated[float, Field(ge=0, le=10**7), Numeric]


class Ramp(Record):
    start_batch: Count = Field(description="The first `global_batch`.")
    tokens: Positive = Field(description="Tokens before the plan's own batch is reached. They count towards the run's.")
    increment: Count | None = Field(None, description="Sequences added at each rise; `start_batch` by default.")


class Phase(Record):
    name: str = Field("", max_length=200, coerce_numbers_to_str=True, description="Shown in the table.")
    tokens: Positive | None = Field(
        None, description="One phase may leave it out, and take the rest of `train_tokens`."
    )
    plan: dict[str, Any] = Field({}, description="The plan fields that differ from the scenario's.")
    set: dict[str, Any] = Field({}, description="Any other changes, as `--set` takes them: `{gpus: 512}`.")

    @property
    def changes(self) -> dict[str, Any]:
        return {**self.set, **{f"plan.{name}": value for name, value in self.plan.items()}}

    @field_validator("set")
    @classmethod
    def _only_its_own(cls, changes: dict[str, Any]) -> dict[str, Any]:
        for name in map(field_name, changes):
            if name.partition(".")[0] == "plan":
                raise InputError(f"{name} belongs under the phase's own `plan`. Move it there.")
            if name in ("name", "train_tokens", "budget", "budget.seed") or name.startswith(_OF_THE_RUN):
                raise InputError(f"{name} is the whole run's, so a phase cannot change it. Leave it out.")
        return changes


class Budget(Record):
    """The user's choices are those in `model_fields_set`."""

    failures_per_1000_node_days: Annotated[float, Field(ge=0, le=10**9), Numeric] = Field(
        3.8, description="Unplanned stops. Any node's stops the whole job."
    )
    detection_s: Seconds = Field(300, description="From a failure until it is noticed.")
    restart_s: Seconds = Field(600, description="From then until the job begins to load its checkpoint.")
    checkpoint_interval_s: Positive | None = Field(
        None, description="Training time between checkpoints, rounded to whole steps; the best one by default."
    )
    checkpoint_stall_s: Seconds | None = Field(
        None, description="Training stops for this long to copy its state; by default from the checkpoint's size."
    )
    async_save: bool = Field(True, description="Training goes on while the copy is written to storage.")
    save_gb_per_s: Positive | None = Field(None, description="Of the whole job; by default 2 per node, up to 111.")
    load_gb_per_s: Positive | None = Field(None, description="Of the whole job; by default 2 per node, up to 44.")
    spare_nodes: CountOrZero | None = Field(
        None,
        le=MAX_SPARE_NODES,
        description="Idle nodes that you pay for. By default a failed node is replaced at once and for free.",
    )
    repair_hours: Annotated[float, Field(ge=0, le=10**5), Numeric] = Field(
        24, description="With `spare_nodes`: until a failed node is a spare again."
    )
    seed: CountOrZero = Field(0, description="Of the simulated failures.")
    ramp: Ramp | None = Field(None, description="The run starts with smaller batches.")
    phases: tuple[Phase, ...] = Field((), max_length=MAX_PHASES, description="The parts of the run, in order.")

    @field_validator("phases", mode="before")
    @classmethod
    def _a_list(cls, value: Any) -> Any:
        if isinstance(value, Mapping | str | int | float):
            raise InputError("this should be a list, as in [{tokens: 1e12}, {tokens: 1e11, plan: {seq_len: 32768}}].")
        return value

    @model_validator(mode="after")
    def _repairs_need_spares(self) -> Self:
        if "repair_hours" in self.model_fields_set and self.spare_nodes is None:
            raise InputError("repair_hours matters only with spare_nodes. Give that too; 0 waits for every repair.")
        return self

    def given(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_unset=True)

    def phase_tokens(self, train_tokens: float | None) -> list[float]:
        """Of each phase. `train_tokens` is None where the scenario leaves it out."""
        named = [phase.tokens for phase in self.phases if phase.tokens]
        total, open_phases = sum(named), len(self.phases) - len(named)
        if open_phases > 1 or (open_phases and train_tokens is None):
            raise InputError("budget.phases: give each phase its tokens, or all but one together with train_tokens.")
        rest = 0.0 if train_tokens is None else train_tokens - total
        if rest < 1 if open_phases else abs(rest) > 1e-9 * total:
            remedy = "Raise train_tokens" if open_phases else "Leave out train_tokens, or one phase's tokens"
            raise InputError(f"budget.phases name {total:g} tokens, and train_tokens is {train_tokens:g}. {remedy}.")
        return [phase.tokens or rest for phase in self.phases]
