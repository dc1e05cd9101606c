"""The latencies that a deployment must stay within."""

from dataclasses import dataclass
from math import isfinite
from numbers import Real

from moesim.base import units
from moesim.base.errors import InputError
from moesim.results.serving.result import ServingResult

LATENCIES = ("ttft", "tpot")


@dataclass(frozen=True)
class Limits:
    ttft_ms: float | None = None
    tpot_ms: float | None = None
    p99: bool = False
    """They hold for the 99th percentile, and not for the mean."""

    def check(self, phase: str) -> None:
        for name, limit_ms in self.given().items():
            if isinstance(limit_ms, bool) or not isinstance(limit_ms, Real) or not isfinite(limit_ms) or limit_ms <= 0:
                raise InputError(f"{name}_ms = {limit_ms!r}. Give a time in milliseconds above 0, or leave it out.")
            if phase == {"ttft": "decode", "tpot": "prefill"}[name]:
                raise InputError(f"serve.phase: {phase} has no {name.upper()}. Leave that limit out, or the phase.")
        if self.p99 and not self.given():
            raise InputError("p99 says what the limits hold for, and there is none. Give --ttft-ms or --tpot-ms.")

    def given(self) -> dict[str, float]:
        return {name: limit_ms for name in LATENCIES if (limit_ms := getattr(self, f"{name}_ms")) is not None}

    def reached_ms(self, result: ServingResult, name: str) -> float | None:
        return getattr(result, f"{name}_p99_ms" if self.p99 else f"{name}_ms")

    def broken(self, result: ServingResult) -> list[str]:
        return [name for name, limit_ms in self.given().items() if (self.reached_ms(result, name) or 0) > limit_ms]

    def are_met(self, result: ServingResult) -> bool:
        return result.fits and not result.overloaded and not self.broken(result)

    def excess(self, result: ServingResult) -> float:
        """The largest ratio of a latency to its limit."""
        return max(((self.reached_ms(result, name) or 0) / ms for name, ms in self.given().items()), default=0)

    def title(self, name: str) -> str:
        return f"{'p99' if self.p99 else 'mean'} {name.upper()}"

    def describe(self) -> str:
        return " and ".join(f"{self.title(name)} {units.seconds(ms / 1e3)}" for name, ms in self.given().items())
