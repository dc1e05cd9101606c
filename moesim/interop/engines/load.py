"""A workload as the engines' benchmarks can send it: lengths around their means, and users or a rate."""

from dataclasses import dataclass

from moesim.interop.engines.commands import MODEL, Options
from moesim.serve.service import Service

SEEDS = 2**32  # NumPy's global generator takes no more


@dataclass(frozen=True)
class Load:
    requests: int
    input_len: int
    prefix_len: int
    """Of `input_len`, what all prompts share."""
    output_len: int
    spread: float
    options: Options
    """Those that both benchmarks spell alike."""
    notes: list[str]


def load_of(service: Service) -> Load:
    workload, requests, notes = service.setup.workload, service.requests, []
    input_len, output_len = round(requests.input_lens.mean()), round(requests.output_lens.mean())
    prefix_len = min(round(input_len * (workload.prefix_hit_share or 0)), input_len - 1)
    rate_per_s = workload.rate_per_s
    if not rate_per_s and requests.arrivals_s is not None and requests.arrivals_s[-1]:
        rate_per_s = float(f"{(len(requests) - 1) / requests.arrivals_s[-1]:.6g}")
    if workload.trace:
        notes.append(
            f"the benchmark does not replay {workload.trace.name}: it sends as many requests, of its mean lengths and "
            "at its mean rate, without its bursts, long prompts or hashed prefixes"
        )
    if prefix_len and workload.length_spread:
        notes.append("with a shared prefix, the benchmark sends the mean lengths, without length_spread")
    if workload.warmed_up:  # with the same seed, the second run would find its prompts in the prefix cache
        notes.append(f"warm the server first, with other prompts: benchmark --seed {(workload.seed + 1) % SEEDS}")
    options = [
        ("model", MODEL),
        ("num-prompts", len(requests)),
        ("max-concurrency", workload.concurrency),
        ("request-rate", rate_per_s or "inf"),
        ("seed", workload.seed % SEEDS),
    ]
    return Load(
        len(requests), input_len, prefix_len, output_len, 0 if prefix_len else workload.length_spread, options, notes
    )
