"""Plain words about a served placement: what it gains, or why it is not worth having."""

from moesim.base import units
from moesim.placement.serving.scoring import ServingScore
from moesim.placement.verdict import LEAST_GAIN
from moesim.results.serving.simulate import MS

NOISE = 0.005
"""A change of step time reshuffles which requests meet, and that alone moves a service's figures by about this."""
OUTDONE = "The engine's balancer makes the service {share:.1%} faster than the recommended placement does."
BOTH_POOLS = "serve.redundant_experts changes too, and a prefill pool with a named placement follows it."
MADE_UP = "{name} makes up which experts are hot, so this shows what a trace could gain. Do not deploy the file."


def speedup_of(before: ServingScore, after: ServingScore, is_open_loop: bool) -> float:
    """Arrivals set the throughput of a server that keeps up with them, so there a request's time counts."""
    if is_open_loop and not (before.overloaded or after.overloaded):
        for name in ("e2e_ms", "tpot_ms", "ttft_ms"):
            if getattr(before, name) and getattr(after, name):
                return getattr(before, name) / getattr(after, name)
    return after.tokens_per_s_per_gpu / before.tokens_per_s_per_gpu


def drawback_of(before: ServingScore, after: ServingScore, speedup: float, phase: str) -> str:
    """Why the new placement should not be taken, if it should not."""
    gain = 1 - after.step_time_ms / before.step_time_ms
    if before.fits and not after.fits:
        return "does not fit in memory"
    if gain < LEAST_GAIN:
        return f"makes a {phase} step {-gain:.1%} longer" if gain <= -LEAST_GAIN else f"makes no {phase} step shorter"
    if speedup < 1 - NOISE or (after.overloaded and not before.overloaded):
        lost_gib = before.kv_cache_gib - after.kv_cache_gib
        cache = f", with {lost_gib:.1f} GiB less KV cache on each GPU" if lost_gib > 0 else ""
        return f"makes a {phase} step {gain:.1%} shorter, but the service {1 - speedup:.1%} slower{cache}"
    return ""


def gain_in_words(before: ServingScore, after: ServingScore, speedup: float, phase: str, limit: str) -> str:
    gain = 1 - after.step_time_ms / before.step_time_ms
    step = (
        f"A {phase} step gets {gain:.1%} shorter than with the "
        f"{before.placement} placement, from {units.seconds(before.step_time_ms * MS)} to "
        f"{units.seconds(after.step_time_ms * MS)}"
    )
    if speedup < 1 + NOISE:
        return f"{step}, but the service gains nothing. {limit}"
    if speedup - 1 < gain / 4:
        return f"{step}, but the service only {speedup - 1:.1%} faster. {limit}"
    return f"{step}, and the service {speedup - 1:.1%} faster."
