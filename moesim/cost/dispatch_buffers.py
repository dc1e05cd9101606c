"""The GPU memory that each dispatcher's library allocates for itself, which PyTorch's allocator never sees."""

from math import ceil
from typing import NamedTuple

from moesim.model.tasks import BF16_BYTES, FP32_BYTES

MIB = 2**20
NCCL_CONNECTION_BYTES = 12 * MIB  # the queues of three protocols, rounded up, and the sender's flags
NCCL_CHANNELS = 32
NCCL_PEERS_PER_CHANNEL = 8
NCCL_MULTI_NODE_CHANNELS_PER_PEER = 2
NCCL_NETWORK_BYTES = 128 * MIB  # one pool serves every peer behind a NIC
DEEPEP_WORKSPACE_BYTES = 32 * MIB
DEEPEP_SLOT_EXTRA_BYTES = 8 + 128 * (8 + 4 + 4)  # a token's source, and room for 128 expert ids, weights and scales
DEEPEP_NVLINK_SLOTS = {8: 256, 64: 288, 96: 480, 128: 560}
"""Of one queue, in groups of up to so many ranks."""
DEEPEP_MOST_NVLINK_SLOTS = 720
DEEPEP_RDMA_SLOTS = 128
LOW_LATENCY_HEADER_BYTES = 16
NVSHMEM_PAGE_BYTES = 512 * MIB


class Group(NamedTuple):
    """An expert-parallel group, as its buffers are sized."""

    ranks: int
    domains: int
    tokens: int
    """Of one rank."""
    width: int
    local_experts: int
    sms: int

    @property
    def domain_ranks(self) -> int:
        return ceil(self.ranks / self.domains)

    @property
    def row_bytes(self) -> int:
        """Buffers are sized for BF16 even where tokens travel in FP8, since they return in BF16."""
        return self.width * BF16_BYTES


def _nvshmem_heap_bytes(wanted_bytes: int) -> int:
    return ceil(wanted_bytes / NVSHMEM_PAGE_BYTES) * NVSHMEM_PAGE_BYTES


def alltoall_bytes(group: Group) -> int:
    """NCCL connects each pair of a domain on every channel that the pair may use."""
    connections = group.domain_ranks - 1
    if group.domains > 1:
        return connections * NCCL_MULTI_NODE_CHANNELS_PER_PEER * NCCL_CONNECTION_BYTES + NCCL_NETWORK_BYTES
    return connections * max(NCCL_CHANNELS // ceil(group.ranks / NCCL_PEERS_PER_CHANNEL), 1) * NCCL_CONNECTION_BYTES


def allgather_bytes(group: Group) -> int:
    """A ring has one connection on each channel."""
    return NCCL_CHANNELS * NCCL_CONNECTION_BYTES


def deepep_bytes(group: Group) -> int:
    """Each pair of SMs has a queue for each rank of the domain, and two for each domain. Tokens do not matter."""
    queue_bytes_per_slot = ceil(group.sms / 2) * (group.row_bytes + DEEPEP_SLOT_EXTRA_BYTES)
    fitting = (slots for ranks, slots in DEEPEP_NVLINK_SLOTS.items() if group.ranks <= ranks)
    size = DEEPEP_WORKSPACE_BYTES + group.domain_ranks * next(fitting, DEEPEP_MOST_NVLINK_SLOTS) * queue_bytes_per_slot
    if group.domains > 1:
        size += _nvshmem_heap_bytes(2 * group.domains * DEEPEP_RDMA_SLOTS * queue_bytes_per_slot)
    return size


def low_latency_bytes(group: Group) -> int:
    """A slot for each expert of the model and each token: to send and to receive, for two calls in flight."""
    slots = 2 * 2 * group.ranks * group.local_experts * group.tokens
    return DEEPEP_WORKSPACE_BYTES + _nvshmem_heap_bytes(slots * (group.row_bytes + LOW_LATENCY_HEADER_BYTES))


def hybridep_bytes(group: Group) -> int:
    """Room for every token of the group to reach this rank, with the gate weights of all its domain's experts."""
    slots = group.ranks * group.tokens
    if group.domains > 1:  # its own tokens, and for each other domain those received, summed and returned
        slots += (1 + 3 * (group.domains - 1)) * group.tokens
    return slots * (group.row_bytes + group.domain_ranks * group.local_experts * FP32_BYTES)


def nvlink_bytes(group: Group) -> int:
    """A slot for every token of the group, to arrive in and to be read back from."""
    return 2 * group.ranks * group.tokens * group.row_bytes
