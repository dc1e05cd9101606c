"""The price of a task: what it asks of the GPU, the host and each link. Nothing here knows a plan."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moesim.cost.collectives import Network, Transfer
from moesim.cost.custom_all_reduce import custom_all_reduce
from moesim.cost.dispatch import Dispatcher, Load, token_bytes
from moesim.cost.gemm import NO_EXPERTS, ExpertRows
from moesim.cost.kernels import Gpu
from moesim.cost.limits import US, Seconds
from moesim.hardware.fabric import LINKS
from moesim.hardware.routes import Ring
from moesim.model.tasks import Collective, CpuUpdate, HostCopy, Kernel, Task, TokenExchange

PRICED_LINKS = (*LINKS, "to host", "from host")
LinkSeconds = NDArray[np.float64]
"""For each of `PRICED_LINKS`: how long its busiest link is kept busy, on average over the routing samples."""
IDLE_LINKS: LinkSeconds = np.zeros(len(PRICED_LINKS))
_TRAFFIC_OF_GROUP = {"tp": "tp", "etp": "tp", "cp": "cp", "pp": "pp"}
"""The kind of traffic of each group. Every other group moves weights or gradients: `dp`."""
CPU_SOCKETS = 2
TRANSFERS = ("all_to_all", "tp", "cp", "dp", "pp", "offload")


class Price(NamedTuple):
    seconds: Seconds
    """On an otherwise idle GPU and network."""
    host_s: float
    part: str
    """Of the breakdown: a kind of kernel, or a kind of traffic."""
    link_s: LinkSeconds = IDLE_LINKS
    sms: float = 0
    """That a transfer holds while it runs."""


class Dispatch(NamedTuple):
    """How the tokens of a rank's expert-parallel groups travel."""

    dispatcher: Dispatcher
    sms: int
    loads: Sequence[Load]
    """Both directions of every group that differs."""


@dataclass(frozen=True, eq=False)
class Pricer:
    """One GPU in its place in the cluster."""

    gpu: Gpu
    network: Network
    groups: Mapping[str, Ring] = field(default_factory=dict)
    """That its collectives name."""
    experts: ExpertRows = NO_EXPERTS
    dispatch: Dispatch | None = None
    kernels: dict[Kernel, Price] = field(default_factory=dict)
    """Those priced so far. Pricers of one GPU and the same experts can share them."""
    _known: dict[Task, Price] = field(default_factory=dict)

    def price(self, task: Task) -> Price:
        if (price := self._known.get(task)) is None:
            price = self._known[task] = self._price(task)
        return price

    @property
    def operator_s(self) -> float:
        """Host time of one of PyTorch's own operators."""
        return self.gpu.constants.operator_us * self.gpu.constants.host_slowdown * US

    def _host_copy(self, task: HostCopy) -> Price:
        network, link_s = self.network, IDLE_LINKS.copy()
        seconds = task.bytes / (network.host_bytes_per_s * self.gpu.constants.host_link_efficiency)
        link_s[PRICED_LINKS.index("to host" if task.to_host else "from host")] = seconds
        if network.shares_pcie_port:
            link_s[PRICED_LINKS.index("nvlink")] = min(task.bytes / network.nvlink_bytes_per_s, seconds)
        return Price(seconds, self.operator_s, "offload", link_s)

    def _price(self, task: Task) -> Price:
        c = self.gpu.constants
        host_s_per_us = c.host_slowdown * US
        if isinstance(task, Collective):
            size = task.bytes + task.row_bytes * self.experts.rows if task.row_bytes else task.bytes
            if task.custom and task.op == "all_reduce":
                transfer = custom_all_reduce(self.network, self.groups[task.group], size)
            else:
                transfer = self.network.collective(task.op, self.groups[task.group], size)
            host_s, sms = c.collective_launches * c.launch_us * host_s_per_us, min(c.ring_sms, self.gpu.sms / 2)
            return Price(
                _plain(transfer.seconds), host_s, _TRAFFIC_OF_GROUP.get(task.group, "dp"), _link_s(transfer), sms
            )
        if isinstance(task, HostCopy):
            return self._host_copy(task)
        if isinstance(task, CpuUpdate):  # one process reaches only its own socket's memory
            return Price(task.bytes * max(task.ranks, CPU_SOCKETS) / (c.cpu_update_gb_per_s * 1e9), 0.0, "offload")
        if isinstance(task, TokenExchange):
            assert self.dispatch
            (dispatcher, sms, loads), size = self.dispatch, token_bytes(task.width, task.fp8, task.fp4)
            own = [load for load in loads if load.returns == task.returns]
            transfers = [dispatcher.transfer(self.network, load, size, task.width, sms) for load in own]
            seconds = np.max([each.seconds for each in transfers], 0)
            link_s = _on_fabric(np.max([each.link_s for each in transfers], 0).mean(1))
            host_s = dispatcher.launches * c.dispatch_call_launches * c.launch_us * host_s_per_us
            return Price(
                float(seconds[0]) if len(seconds) == 1 else seconds[:, None], host_s, "all_to_all", link_s, sms
            )
        if task not in self.kernels:
            seconds, host_us, part = self.gpu.price(task, self.experts)
            self.kernels[task] = Price(_plain(seconds), host_us * host_s_per_us, part)
        return self.kernels[task]


def _plain(seconds: Seconds) -> Seconds:
    return seconds if isinstance(seconds, np.ndarray) else float(seconds)


def _link_s(transfer: Transfer) -> LinkSeconds:
    link_s = np.array(transfer.link_s, float)
    return _on_fabric(link_s if link_s.ndim == 1 else link_s.max(-1).mean(-1))


def _on_fabric(link_s: NDArray[np.float64]) -> LinkSeconds:
    return np.concatenate([link_s, IDLE_LINKS[len(LINKS) :]])
