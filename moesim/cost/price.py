"""The price of a task: what it asks of the GPU, the host and each link. Nothing here knows a plan."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moesim.cost.collectives import Network, Transfer
from moesim.cost.dispatch import Dispatcher, Load, token_bytes
from moesim.cost.gemm import NO_EXPERTS, ExpertRows
from moesim.cost.kernels import Gpu
from moesim.cost.limits import US, Seconds
from moesim.hardware.fabric import LINKS
from moesim.hardware.routes import Ring
from moesim.model.tasks import Collective, Kernel, Task, TokenExchange

LinkSeconds = NDArray[np.float64]
"""For each of `LINKS`: how long its busiest link is kept busy, on average over the routing samples."""
IDLE_LINKS: LinkSeconds = np.zeros(len(LINKS))
_TRAFFIC_OF_GROUP = {"tp": "tp", "etp": "tp", "cp": "cp", "pp": "pp"}
"""The kind of traffic of each group. Every other group moves weights or gradients: `dp`."""
TRANSFERS = ("all_to_all", "tp", "cp", "dp", "pp")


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

    def _price(self, task: Task) -> Price:
        c = self.gpu.constants
        host_s_per_us = c.host_slowdown * US
        if isinstance(task, Collective):
            size = task.bytes + task.row_bytes * self.experts.rows if task.row_bytes else task.bytes
            transfer = self.network.collective(task.op, self.groups[task.group], size)
            host_s, sms = c.collective_launches * c.launch_us * host_s_per_us, min(c.ring_sms, self.gpu.sms / 2)
            return Price(
                _plain(transfer.seconds), host_s, _TRAFFIC_OF_GROUP.get(task.group, "dp"), _link_s(transfer), sms
            )
        if isinstance(task, TokenExchange):
            assert self.dispatch
            (dispatcher, sms, loads), size = self.dispatch, token_bytes(task.width, task.fp8)
            own = [load for load in loads if load.returns == task.returns]
            transfers = [dispatcher.transfer(self.network, load, size, task.width, sms) for load in own]
            seconds = np.max([each.seconds for each in transfers], 0)
            link_s = np.max([each.link_s for each in transfers], 0).mean(1)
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
    return link_s if link_s.ndim == 1 else link_s.max(-1).mean(-1)
