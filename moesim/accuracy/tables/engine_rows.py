"""What the tables of inference engines' kernels share: their spellings, and the engine's own constants."""

from collections.abc import Callable
from typing import Annotated, Literal

from moesim.accuracy.tables.kind import Predictor
from moesim.base.schema import AnyCase
from moesim.cost.kernels import Gpu
from moesim.cost.limits import US
from moesim.hardware.constants import ENGINE_SCOPES, Constants, resolve_constants
from moesim.hardware.topology import Topology
from moesim.model.tasks import WEIGHT_BYTES, EngineGemm
from moesim.software.frameworks import BARE_KERNELS

STANDALONE = "standalone"  # the kernel alone, with no engine
USUAL, OTHER_KERNEL = "", "not the fastest kernel"
ENGINE_DTYPES = {name: name for name in WEIGHT_BYTES} | {
    "fp8_block": "fp8-blockwise",
    "int4_wo": "int4",
    "w4a16_mxfp4": "mxfp4",
    "w4a8_mxfp4_mxfp8": "mxfp4",
}
WeightDtype = Annotated[Literal[*ENGINE_DTYPES], AnyCase]  # type: ignore[valid-type]
KvDtype = Annotated[Literal["bf16", "fp8"], AnyCase]


def engine_scope(engine: str) -> str:
    """Of a cell such as `sglang 0.5.14`."""
    return next((name for name in ENGINE_SCOPES if engine.lower().startswith(name)), BARE_KERNELS.name)


def engine_constants(topology: Topology, engine: str) -> Constants:
    return resolve_constants((*topology.scopes, engine_scope(engine)), topology.constants)


def in_engine(engine: str, seconds: Callable[[Gpu], float]) -> Predictor:
    def predict(hardware: Topology) -> dict[str, float]:
        return {"time_us": float(seconds(Gpu(hardware, engine_constants(hardware, engine)))) / US}

    return Predictor(predict, framework=engine_scope(engine))


def missed_share(read_bytes: float, l2_mb: float) -> float:
    """Of the bytes that a benchmark reads again on each replay, those that come from HBM."""
    size = (read_bytes / (l2_mb * 1e6)) ** 2
    return size / (1 + size)


def replayed_gemm_s(gpu: Gpu, gemm: EngineGemm) -> float:
    return gpu.engine_gemm_s(gemm, missed_share(gemm.n * gemm.k * WEIGHT_BYTES[gemm.dtype], gpu.constants.replay_l2_mb))
