"""The values that a plan's field may take, and the least change that makes a plan legal."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, get_args

from moesim.base.errors import InputError, divisors
from moesim.hardware.topology import Topology
from moesim.model.architecture import Model
from moesim.train.plan.defaults import complete_plan, degree_candidates
from moesim.train.plan.fields import Plan
from moesim.train.plan.legality import TOO_MANY_MICRO_BATCHES, IllegalPlan

DEGREES = ("tp", "cp", "pp", "ep", "etp")
MAX_OFFERED = 32
MAX_REPAIRS = 600


@dataclass(frozen=True)
class Choices:
    model: Model
    topology: Topology
    gpus: int
    slots: int = 0

    def error(self, plan: Plan) -> IllegalPlan | None:
        """Why the plan is illegal, if it is."""
        errors = []
        for candidate in degree_candidates(plan, self.model, self.topology, self.gpus):
            try:
                complete_plan(candidate, self.model, self.topology, self.gpus, self.slots)
            except IllegalPlan as error:
                errors.append(error)
            else:
                return None
        return errors[0]

    def repaired(self, plan: Plan, keep: Collection[str] = ()) -> Plan | None:
        """Lowers degrees, opens options and rounds the batch up until the plan is legal. `keep` stays as it is."""
        for _ in range(MAX_REPAIRS):
            if not (error := self.error(plan)):
                return plan
            if (plan := next(self._repairs(plan, error, keep), None)) is None:  # type: ignore[assignment]
                break
        return None

    def _repairs(self, plan: Plan, error: IllegalPlan, keep: Collection[str]) -> Iterator[Plan]:
        if error.fields[0] == "global_batch":
            step = plan.micro_batch * plan.dp(self.gpus)
            if "global_batch" not in keep and error.rule != TOO_MANY_MICRO_BATCHES:
                yield plan.replace(global_batch=(plan.global_batch // step + 1) * step)
            return
        for name in error.fields:
            if name in keep or name not in plan.model_fields_set or name == "seq_len":
                continue
            value = getattr(plan, name)
            if name in DEGREES and value > 1 and name == error.fields[0]:
                yield plan.replace(**{name: max(n for n in divisors(self.gpus) if n < value)})
            elif error.values:
                yield plan.replace(**{name: tuple(each for each in value if each not in error.values)})
            elif name not in DEGREES:
                yield plan.replace(**{name: None})

    def with_value(self, plan: Plan, field: str, value: Any) -> Plan | None:
        """A legal plan with that value, in which other fields give way if they must; the batch, only to a schedule."""
        keep = (field,) if field in ("schedule", "vp") else (field, "global_batch")
        with suppress(InputError):
            return self.repaired(plan.replace(**{field: value}), keep)
        return None

    def legal_values(self, plan: Plan, field: str) -> list[Any] | None:
        """Those for which `with_value` has a plan; for a list, its legal members. None where they are too many."""
        annotation = Plan.model_fields[field].annotation
        candidates: Collection[Any]
        if field in DEGREES:
            candidates = divisors(self.gpus)
        elif field in ("vp", "micro_batch"):
            candidates = range(1, MAX_OFFERED + 1)
        elif field in ("zero", "fsdp"):
            candidates = range(4) if field == "zero" else (0, *divisors(self.gpus))
        elif annotation is bool:
            candidates = (False, True)
        elif isinstance(getattr(plan, field), tuple):
            candidates = [name for name in get_args(get_args(annotation)[0]) if name != "none"]
        elif not (candidates := get_args(annotation)):
            return None
        return [value for value in candidates if self.with_value(plan, field, value)]
