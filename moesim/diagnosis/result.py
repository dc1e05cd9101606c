"""What `diagnose` returns."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from moesim.base.errors import InputError
from moesim.base.files import write_text
from moesim.diagnosis.findings import Finding
from moesim.diagnosis.measured import Measured
from moesim.diagnosis.parts import Part
from moesim.diagnosis.switches import Switch
from moesim.interop.profiles import Profile
from moesim.results.result import Result

if TYPE_CHECKING:
    import plotly.graph_objects as go


@dataclass(frozen=True)
class Predicted:
    step_time_s: float
    step_time_interval_s: tuple[float, float]
    peak_allocated_gib: float
    peak_reserved_gib: float
    caveats: list[str]
    assumptions: list[str]

    @classmethod
    def of(cls, result: Result) -> "Predicted":
        memory_gib = result.peak_memory_gib, result.peak_reserved_gib
        return cls(result.step_time_s, result.step_time_interval_s, *memory_gib, result.caveats, result.assumptions)


@dataclass(frozen=True)
class Diagnosis:
    verdict: str
    scenario: dict[str, Any] | None
    """As a file would hold it, as far as the inputs tell."""
    measured: Measured
    predicted: Predicted | None
    profile: Profile | None
    parts: list[Part]
    """The largest gap first. Without a profile only the predicted side is known."""
    findings: list[Finding]
    ruled_out: dict[str, str]
    """The causes that cannot explain the step time, and why."""
    switches: list[Switch]
    missing: list[str]
    """What to give for a fuller answer."""
    notes: list[str]
    result: Result | None = field(repr=False, compare=False)
    """The whole simulation behind `predicted`."""
    files: list[Path] = field(repr=False, compare=False)

    @property
    def cause(self) -> str | None:
        """That of the largest finding, if there is evidence for it."""
        return self.findings[0].cause if self.findings and self.findings[0].has_evidence else None

    def to_dict(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "cause": self.cause,
            "scenario": self.scenario,
            "measured": asdict(self.measured),
            "predicted": self.predicted and asdict(self.predicted),
            "profile": self.profile and self.profile.to_dict(),
            "parts": [asdict(part) for part in self.parts],
            "findings": [asdict(finding) for finding in self.findings],
            "ruled_out": self.ruled_out,
            "switches": [asdict(switch) for switch in self.switches],
            "missing": self.missing,
            "notes": self.notes,
        }

    def bars(self) -> list[Part]:
        """The whole step, and then its parts."""
        measured_s, predicted_s = self.measured.step_time_s, self.predicted.step_time_s if self.predicted else None
        gap_s = measured_s - predicted_s if measured_s and predicted_s else None
        step = [Part("step", "the step", measured_s, predicted_s, gap_s)] if measured_s or predicted_s else []
        return step + self.parts

    def figure(self) -> "go.Figure":
        from moesim.diagnosis.plot import parts_figure

        return parts_figure(self.bars(), self.verdict)

    def write_plot(self, path: str | Path) -> None:
        """One HTML page, which needs no network."""
        require_page(Path(path))
        write_text(Path(path), self.figure().to_html(), self.files)


def require_page(path: Path) -> None:
    if path.suffix.lower() not in ("", ".html", ".htm"):
        raise InputError(f"the plot is a web page, and cannot be written as {path.suffix}. Name it {path.stem}.html.")
