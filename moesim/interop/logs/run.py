"""What a log tells of one run."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from moesim.base.errors import InputError
from moesim.hardware.topology import TopologySource
from moesim.interop.launch import ImportedLaunch
from moesim.interop.logs.attempts import Printed
from moesim.interop.logs.importing import draft_of, imported
from moesim.scenario.overrides import Overrides, changes_of
from moesim.scenario.scenario import Scenario

_SUMMARISED = ("tp", "pp", "ep", "cp", "global_batch", "micro_batch", "seq_len")
_MEASURED = (
    *("step_time_s", "step_time_spread_s", "steps_used", "warmup_steps"),
    *("peak_allocated_gib", "peak_reserved_gib", "allocator_retries", "timers_s"),
)


@dataclass(frozen=True)
class LoggedRun:
    path: Path
    document: dict[str, Any]
    """The scenario as a file would hold it, as far as the log tells."""
    missing: tuple[str, ...] = ()
    """What a scenario still needs, each as a sentence that says how to give it."""
    step_time_s: float | None = None
    """The median after warm-up."""
    step_time_spread_s: float | None = None
    """The interquartile range of the same entries, if there are several."""
    steps_used: int = 0
    warmup_steps: int = 0
    """Both count entries, each of which may be the mean of several steps."""
    step_times_s: tuple[float, ...] = field(default=(), repr=False)
    """Every entry, those of the warm-up first."""
    peak_allocated_gib: float | None = None
    peak_reserved_gib: float | None = None
    allocator_retries: int = 0
    timers_s: dict[str, float] = field(default_factory=dict)
    """Megatron's timers by name: the slowest rank's seconds in a steady step."""
    notes: tuple[str, ...] = ()
    """On the measurements, and on `document`."""
    measurement_notes: tuple[str, ...] = field(default=(), repr=False)
    printed: Printed = field(default_factory=Printed, repr=False, compare=False)

    def scenario(self, overrides: Overrides | None = None) -> Scenario:
        """`overrides` give what is `missing`, or change any field, as `--set` does."""
        return self.imported(overrides).scenario

    def imported(self, overrides: Overrides | None = None) -> ImportedLaunch:
        """The scenario with its notes, which no longer speak of what `overrides` have settled."""
        changes = changes_of(overrides or ())
        try:
            draft = draft_of(self.printed, changes)
            if draft.missing:
                raise InputError("\n".join([f"{self.summary()}.", *draft.missing]))
            found = imported(draft, changes, self.path.name.removesuffix(".gz").removesuffix(".log"))
        except InputError as error:
            raise InputError(f"{self.path}: {error}") from None
        return replace(found, notes=(*self.measurement_notes, *found.notes), measured=self.measured())

    def measured(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _MEASURED}

    def to_dict(self) -> dict[str, Any]:
        lists = {name: list(getattr(self, name)) for name in ("missing", "step_times_s", "notes")}
        return {"document": self.document, **self.measured(), **lists}

    def summary(self) -> str:
        """The job and its measurements, in a sentence."""
        model, plan = self.document.get("model"), self.document.get("plan", {})
        told = [model] if isinstance(model, str) else []
        if isinstance(model, dict):
            told += [f"{name} {model[name]}" for name in ("base", "layers", "hidden", "experts") if model.get(name)]
        told += [f"{name} {self.document[name]}" for name in ("topology", "gpus") if name in self.document]
        told += [f"{name} {plan[name]}" for name in _SUMMARISED if name in plan]
        return f"the log tells of {', '.join(told) or 'no configuration'}; it measured {self.measurements()}"

    def measurements(self) -> str:
        told = ["no steady step"]
        if self.step_time_s:
            spread = "" if self.step_time_spread_s is None else f", interquartile range {self.step_time_spread_s:.2g} s"
            entries = f"{self.steps_used:,} of {len(self.step_times_s):,} entries"
            told = [f"a step of {self.step_time_s:.5g} s (the median of {entries}{spread})"]
        for kind, gib in (("allocated", self.peak_allocated_gib), ("reserved", self.peak_reserved_gib)):
            if gib:
                told.append(f"{gib:.2f} GiB {kind}")
        if self.allocator_retries:
            told.append(f"allocator retries: {self.allocator_retries:,}")
        return ", ".join(told)


def with_cluster(overrides: Overrides, gpus: int | None, topology: TopologySource | None) -> dict[str, Any]:
    """`--gpus` and `--topology` as overrides, beneath the others."""
    options = {"gpus": gpus, "topology": topology}
    return {name: value for name, value in options.items() if value is not None} | changes_of(overrides)
