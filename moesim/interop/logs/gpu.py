"""Which GPU a log names."""

from math import isclose

from moesim.interop.discover import preset_of_gpu
from moesim.interop.logs.attempts import rule
from moesim.interop.logs.values import Settings

_AMD_BY_TARGET = {"gfx942": ("MI300X", 192), "gfx950": ("MI355X", 288)}

RULES = (
    rule(
        "NVIDIA ",
        r"(?P<gpu>NVIDIA (?:G?[AHBL]\d{2,3}S?|RTX \w+)\b[\w-]*(?: (?:\d+GB|HBM\w*|PCIe|NVL|SXM\d?)\b)*)(?=\W)",
    ),
    rule("Instinct MI", r"(?P<gpu>Instinct MI\d+\w*)\W"),
    rule("Detected GPU model: ", r"Detected GPU model: (?P<gpu>\w[\w -]*)\n"),
    rule(" capacity: ", r" capacity: (?P<device>.{1,80}) with (?P<capacity_gib>REAL)GiB memory"),
    rule("gfx9", r"\b(?P<target>gfx9\w\w)/"),  # the folder of a loaded kernel; lists of build targets tell nothing
)


def topology_of(facts: Settings, notes: list[str]) -> str | None:
    name, capacity_gib = facts.get("device") or facts.get("gpu"), facts.get("capacity_gib")
    if not name and capacity_gib and facts.get("target") in _AMD_BY_TARGET:
        usual, usual_gib = _AMD_BY_TARGET[facts["target"]]
        if isclose(capacity_gib, usual_gib, rel_tol=0.02):
            name = usual
            notes.append(f"the GPU is taken to be the {name}, from {facts['target']} and its {usual_gib} GiB alone")
    if not name:
        return None
    if preset := preset_of_gpu(str(name), memory_gib=capacity_gib):
        notes.append(f"a log does not tell the network, so it is that of the preset {preset}")
    else:
        notes.append(f"no preset is known to be the log's GPU, {name}")
    return preset
