"""From the bytes that tensors need to the bytes that a GPU gives up for them."""

from typing import NamedTuple

from moesim.cost.dispatch_buffers import Group
from moesim.train.job import Job


class Unallocated(NamedTuple):
    """Bytes that are reserved beyond those of the tensors."""

    wanted: float
    """If the GPU has the room."""
    least: float


def unallocated_bytes(job: Job, passing_bytes: float, has_experts: bool) -> Unallocated:
    """The dispatcher's own buffers, and the slack of PyTorch's allocator.

    That caches freed blocks, so its slack grows with the tensors that come and go, and more where their sizes vary. On
    a full GPU it stops to hand back every block that is wholly free, which leaves the gaps between live tensors.
    """
    c, plan, slack, buffers = job.constants, job.plan, job.constants.allocator_slack, 0
    if has_experts and plan.ep > 1:
        group = Group(
            plan.ep, job.ep_domains, job.batch.tokens, job.model.token_width, job.local_experts, job.dispatcher_sms
        )
        buffers = job.dispatcher.own_buffer_bytes(group)
        if (job.routing.trace or job.routing.policy != "balanced") and not job.padded_rows:
            slack += c.routed_allocator_slack
    return Unallocated(buffers + slack * passing_bytes, buffers + min(slack, c.stranded_slack) * passing_bytes)
