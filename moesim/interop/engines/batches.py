"""The largest batch that a launch names. Engines size their graphs and buffers by it, which simulation does not."""

from math import ceil

from moesim.serve.pools import Pool
from moesim.serve.service import Service

LOW_LATENCY_TOKENS = 1024  # the most that one GPU can send in DeepEP's low-latency mode
UNEVEN_RANKS = 2  # a rank may get this many times its share of the users


def uses_low_latency(pool: Pool) -> bool:
    return pool.dispatcher == "deepep-low-latency" and pool.role != "prefill"


def decode_tokens(service: Service, pool: Pool) -> int:
    """Of one attention-DP rank's largest decode step."""
    return launched_batch(service, pool) * (1 + service.drafts)


def launched_batch(service: Service, pool: Pool) -> int:
    """The user's `max_batch`, or else what the cache, the workload and the dispatcher let one rank reach."""
    if service.setup.serve.max_batch and pool is service.decode_pool:
        return pool.max_batch
    memory, limits = service.memory(pool), [pool.max_batch]
    if memory.fits:
        limits.append(ceil(memory.kv_cache_bytes / memory.kv.bytes_of(float(service.requests.input_lens.mean()))))
    if users := service.setup.workload.concurrency:
        limits.append(min(users, ceil(UNEVEN_RANKS * users / (pool.replicas * pool.dp))))
    if uses_low_latency(pool):
        limits.append(LOW_LATENCY_TOKENS // (1 + service.drafts))
    if pool.role == "prefill":
        limits.append(pool.max_step_tokens)
    return min(limits)
