"""The time of one rank's optimizer step: Adam on the GPU or on the CPU, and Muon."""

from collections import Counter

from moesim.model.tasks import BF16_BYTES, FP32_BYTES, Collective, CpuUpdate, Gemm, HostCopy, Memory, Task
from moesim.train.weights import RankWeights

ADAM_LAUNCHES = 8
NEWTON_SCHULZ_STEPS = 5


def optimizer_s(weights: RankWeights) -> float:
    return update_s(weights) + (_orthogonalise_s(weights) if weights.job.plan.optimizer == "muon" else 0)


def update_s(weights: RankWeights) -> float:
    """The gradient norm, the update, the copy back to BF16, zeroing the gradients, and casting weights for FP8."""
    job, plan = weights.job, weights.job.plan
    copied = FP32_BYTES + BF16_BYTES if plan.master_weights else 0
    updated = weights.shard * (2 * weights.updated_bytes + 2 * job.grad_bytes + copied) + 2 * weights.moments_bytes
    held = weights.shard if plan.gathers_every_micro_batch else weights.total.trained
    whole = held * (job.grad_bytes + (4 if plan.precision != "bf16" else 0))
    tasks: list[Task] = [Memory(updated * (1 - plan.host_share) + whole, access="adam", launches=ADAM_LAUNCHES)]
    if plan.host_share:
        tasks += _on_the_host(weights)
    return sum(weights.pricer.price(task).seconds for task in tasks)


def _on_the_host(weights: RankWeights) -> list[Task]:
    """Gradients go down and weights come back, unless they live there."""
    job, share = weights.job, weights.job.plan.host_share
    offloaded = weights.shard * share
    moved = offloaded * (2 * weights.updated_bytes + FP32_BYTES + BF16_BYTES) + 2 * share * weights.moments_bytes
    tasks: list[Task] = [CpuUpdate(moved, job.gpus_per_node)]
    if not weights.has_gradients_on_host:
        tasks.append(HostCopy(offloaded * job.grad_bytes, to_host=True))
    if "parameters" not in job.plan.offload:
        tasks.append(HostCopy(offloaded * BF16_BYTES, to_host=False))
    return tasks


def _orthogonalise_s(weights: RankWeights) -> float:
    """The ranks that shard the optimizer take whole matrices in turn, so each matrix is gathered and sent back."""
    pricer, seconds = weights.pricer, 0.0
    for name, group, matrices in zip(("dense", "experts"), weights.replicas, weights.matrices, strict=True):
        shapes = Counter[tuple[int, int]]()
        for (rows, columns), number in matrices.items():
            shapes[min(rows, columns), max(rows, columns)] += number
        gpu_s = host_s = 0.0
        for (short, long), number in shapes.items():
            prices = [pricer.price(kernel) for kernel in newton_schulz_step(short, long)]
            steps = NEWTON_SCHULZ_STEPS * number / group.shards.size
            gpu_s += steps * sum(price.seconds for price in prices)
            host_s += steps * len(prices) * pricer.operator_s
        shard_bytes = sum(short * long * number for (short, long), number in shapes.items()) / group.shards.size
        exchange = Collective("alltoall", f"{name} shards", shard_bytes * BF16_BYTES)
        seconds += max(gpu_s, host_s) + (2 * pricer.price(exchange).seconds if shapes else 0)
    return seconds


def newton_schulz_step(short: int, long: int) -> tuple[Gemm, ...]:
    """A = X X', B = b A + c A A, X = a X + B X. The sums are the GEMMs' epilogues."""
    added = 2 * BF16_BYTES
    return (
        Gemm(short, short, long),
        Gemm(short, short, short, output_bytes=added),
        Gemm(short, long, short, layout="nn", output_bytes=added),
    )
