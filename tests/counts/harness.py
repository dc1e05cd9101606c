"""Count the kernels that PyTorch code would launch on a GPU, the bytes that they move and the bytes kept for backward.

The code runs on small CPU tensors under a dispatch mode. One operator counts as one launch, although CUDA takes several
for a sort, and so for an accumulating `index_put`.
"""

import gc
import math
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

PLUMBING = ("torch.", "torch_remat", "spmd_types", __name__, f"{__package__}.cuda_kernels")
GEMMS = {"mm", "addmm", "bmm", "baddbmm"}
NO_KERNEL = {
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "scalar_tensor"),
    *("wait_tensor", "_wrap_tensor_autograd", "_local_scalar_dense"),
}
SYNCS = {"nonzero", "_local_scalar_dense"}  # on a GPU, the host waits for their results
FILLS = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "fill_", "zero_"}
GATHERS = {"index", "index_select", "gather", "embedding"}
SCATTERS = {"index_put", "_index_put_impl", "index_copy", "scatter", "index_add", "scatter_add"}


@dataclass(frozen=True)
class Kernel:
    name: str
    kind: str  # memory, gemm, grouped_gemm, attention or collective
    phase: str  # forward, recompute or backward
    site: str  # the function that called it or, in backward, that called its forward
    read_bytes: int
    written_bytes: int
    flops: int  # of GEMMs only


@dataclass(frozen=True, eq=False)
class Storage:
    site: str
    name: str  # of the operator that wrote it
    size_bytes: int


@dataclass
class Count:
    kernels: list[Kernel]
    saved: list[Storage]
    peak_bytes: int  # with the input, the output and their gradients; without parameters and theirs
    syncs: int

    def select(self, phase: str | None = None, kind: str | None = None, site: str = "") -> list[Kernel]:
        return [k for k in self.kernels if phase in (None, k.phase) and kind in (None, k.kind) and site in k.site]

    def launches(self, phase: str | None = None, kind: str | None = None, site: str = "") -> int:
        return len(self.select(phase, kind, site))

    def moved_bytes(self, phase: str | None = None, kind: str | None = "memory", site: str = "") -> int:
        return sum(k.read_bytes + k.written_bytes for k in self.select(phase, kind, site))

    def flops(self, phase: str | None = None, kind: str | None = None, site: str = "") -> int:
        return sum(k.flops for k in self.select(phase, kind, site))

    def saved_bytes(self, site: str = "") -> int:
        return sum(s.size_bytes for s in self.saved if site in s.site)

    def table(self, unit_bytes: float = 1) -> str:
        """Each site's kernels and saved storages, with their bytes in multiples of `unit_bytes`."""
        lines = []
        for site in dict.fromkeys(["input", *(k.site for k in self.kernels)]):
            lines.append(site)
            for phase in ("forward", "recompute", "backward"):
                kernels = [k for k in self.select(phase) if k.site == site]
                sizes = [(k.read_bytes + k.written_bytes) * (k.kind == "memory") / unit_bytes for k in kernels]
                listed = [
                    f"{k.name} {size:.3g}" if size >= 0.05 else k.name for k, size in zip(kernels, sizes, strict=True)
                ]
                if kernels:
                    lines.append(f"  {phase}: {len(kernels)} launches, {sum(sizes):.2f}: {', '.join(listed)}")
            if kept := [f"{s.name} {s.size_bytes / unit_bytes:.2f}" for s in self.saved if s.site == site]:
                lines.append(f"  saved: {', '.join(kept)}")
        return "\n".join(lines)


def tensors(tree) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def size_bytes(tree) -> int:
    """Bytes of the distinct elements: a broadcast axis counts once, and so does a tensor passed twice."""
    return sum(
        t.element_size()
        * math.prod(size for size, stride in zip(t.shape, t.stride(), strict=True) if stride or not size)
        for t in {id(t): t for t in tensors(tree)}.values()
    )


def kind_of(func) -> str:
    name = func.overloadpacket.__name__
    if "c10d" in func.namespace:
        return "collective"
    if name in GEMMS:
        return "gemm"
    if name == "_grouped_mm":
        return "grouped_gemm"
    return "attention" if "attention" in name else "memory"


def gemm_flops(name: str, args) -> int:
    left, right = args[1:3] if "add" in name else args[:2]
    return 2 * left.numel() * right.shape[-1]


def traffic_bytes(name: str, args, kwargs, result) -> tuple[int, int]:
    """Bytes read and written. Indexed operators touch only the elements that they name."""
    inputs = (args, {key: value for key, value in kwargs.items() if key != "out"})
    written = size_bytes(result)
    if name in FILLS:
        return 0, written
    if name == "copy_":
        return size_bytes(args[1]), written
    if name in GATHERS:
        return written + size_bytes(args[1:]), written
    if name == "nll_loss_forward":
        return size_bytes(args[1]) + args[1].numel() * args[0].element_size(), written
    if name == "nll_loss_backward":
        return size_bytes(args[2]), written
    if name.removeprefix("deterministic_").rstrip("_") in SCATTERS:
        if "index_put" in name:
            touched = torch.ops.aten.index(args[0], args[1]).numel() * args[0].element_size()
            adds = len(args) > 3 and args[3]
        else:
            touched, adds = tensors(args)[-1].numel() * args[0].element_size(), "add" in name
        read = size_bytes(args[1:]) + (touched if adds else 0)
        # Autograd's own formulas scatter in place, except under a dispatch mode.
        in_formula = torch._C._current_autograd_node() is not None and not calling_site()[1]
        copied = 0 if name.endswith("_") or in_formula else written
        return read + copied, touched + copied
    return size_bytes(inputs), written


def calling_site() -> tuple[str, bool]:
    """The innermost function of the model's code on the stack, and whether a module's `forward` is running."""
    frame, site = sys._getframe(), ""
    while frame and frame.f_code is not count.__code__:
        module, code = frame.f_globals.get("__name__", ""), frame.f_code
        if not module.startswith(PLUMBING) or (module.startswith("torch.nn.modules") and code.co_name == "forward"):
            site = site or code.co_qualname
            if code.co_name == "forward" and code.co_varnames[0] == "self":  # not an autograd function's
                return site, True
        frame = frame.f_back
    return site, False


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.kernels: list[Kernel] = []
        self.in_backward = False
        self.syncs = 0
        self.live: dict[int, Storage] = {}
        self.history: list[set[Storage]] = []  # what was live after each allocation
        self.node_sites: dict[int, str] = {}
        self.next_node = torch.autograd._get_sequence_nr()

    def claim_nodes(self, site: str) -> None:
        """The autograd nodes made since the last operator belong to this one."""
        first, self.next_node = self.next_node, torch.autograd._get_sequence_nr()
        self.node_sites |= dict.fromkeys(range(first, self.next_node), site)

    def track(self, made: list[torch.Tensor], site: str, name: str) -> None:
        for storage in (tensor.untyped_storage() for tensor in made):
            if id(storage) not in self.live:
                self.live[id(storage)] = Storage(site, name, storage.nbytes())
                weakref.finalize(storage, self.live.pop, id(storage))
                self.history.append(set(self.live.values()))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(tensor_type not in (torch.Tensor, torch.nn.Parameter) for tensor_type in types):
            return NotImplemented  # a wrapper, which comes back with its plain tensors
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name, kind = func.overloadpacket.__name__, kind_of(func)
        self.syncs += name in SYNCS
        site, in_forward = calling_site()
        node = torch._C._current_autograd_node()
        if node is not None and not (self.in_backward and in_forward):
            phase, site = "backward", self.node_sites.get(node._sequence_nr(), node.name())
        else:
            phase = "recompute" if self.in_backward else "forward"
            self.claim_nodes(site)
        given = {id(t.untyped_storage()) for t in tensors((args, kwargs))}
        made = [t for t in tensors(result) if id(t.untyped_storage()) not in given]
        self.track(made, site, name)
        writes = func._schema.is_mutable and torch.Tag.inplace_view not in func.tags
        if name not in NO_KERNEL and (kind == "collective" or ((made or writes) and size_bytes(result))):
            flops = gemm_flops(name, args) if "gemm" in kind else 0
            self.kernels.append(Kernel(name, kind, phase, site, *traffic_bytes(name, args, kwargs, result), flops))
        return result


def count(function: Callable, *inputs: torch.Tensor) -> Count:
    """Run `function(*inputs)` forward and backward. Inputs count as saved if kept; outputs never do."""
    recorder = Recorder()
    leaves = [t.detach().requires_grad_(t.is_floating_point()) for t in inputs]
    copies = [t.clone() for t in leaves]  # so that an input lives only as long as autograd holds it
    recorder.track(copies, "input", "input")
    recorder.claim_nodes("input")
    with recorder:
        outputs = tensors(function(*copies))
    del copies
    gc.collect(1)
    saved = list(recorder.live.values())
    outputs = [t for t in outputs if t.requires_grad]
    gradients = [torch.ones_like(t, memory_format=torch.contiguous_format) for t in outputs]
    recorder.track(gradients, "output", "gradient")
    recorder.in_backward = True
    with recorder:
        torch.autograd.backward(outputs, gradients)
    for leaf in leaves:
        leaf.grad = None
    lasting = set(recorder.live.values())
    # Of what outlives backward, the rest is the parameters' gradients and running statistics.
    state = lasting - {recorder.live.get(id(t.untyped_storage())) for t in (*outputs, *gradients)}
    return Count(
        recorder.kernels,
        saved=[storage for storage in saved if storage not in lasting],
        peak_bytes=max(sum(storage.size_bytes for storage in live - state) for live in recorder.history),
        syncs=recorder.syncs,
    )
