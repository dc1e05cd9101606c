"""What SGLang's `/server_info` tells of a deployment, as a scenario's fields."""

from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, PositiveInt

from moesim.base.errors import InputError

_WEIGHTS = {
    **dict.fromkeys(("fp8", "w8a8_fp8", "modelopt_fp8"), "fp8"),
    **dict.fromkeys(("awq", "awq_marlin", "moe_wna16", "w4afp8"), "int4"),
    "modelopt_fp4": "nvfp4",
    "mxfp4": "mxfp4",
}
_KV_CACHES = {"bf16": "bf16", "bfloat16": "bf16", "auto": "bf16", "fp8_e4m3": "fp8", "fp8_e5m2": "fp8"}
_DISPATCHERS = {"flashinfer": "nvlink", "flashinfer_nvlink_one_sided": "nvlink"}


class ServerInfo(BaseModel):
    """One server's resolved arguments, or a router's lists of them."""

    model_path: str | None = None
    quantization: str | None = None
    kv_cache_dtype: str = "auto"
    tp_size: PositiveInt | None = None
    """All the GPUs of a pipeline stage."""
    pp_size: PositiveInt = 1
    dp_size: PositiveInt = 1
    attn_dp_size: PositiveInt | None = None
    enable_dp_attention: bool = False
    ep_size: PositiveInt = 1
    attn_cp_size: PositiveInt = 1
    dcp_size: PositiveInt = 1
    moe_dp_size: PositiveInt = 1
    ep_num_redundant_experts: int = 0
    moe_a2a_backend: str | None = None
    enable_deepep_moe: bool = False
    deepep_mode: str | None = None
    enable_two_batch_overlap: bool = False
    speculative_algorithm: str | None = None
    speculative_num_draft_tokens: int | None = None
    max_running_requests: int | None = None
    chunked_prefill_size: int | None = None
    """Already divided among the attention-DP ranks."""
    disaggregation_mode: str | None = None
    prefill: list["ServerInfo"] = []
    decode: list["ServerInfo"] = []


@dataclass
class Server:
    model_id: str | None = None
    gpus: int | None = None
    serve: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def server_of(info: ServerInfo) -> Server:
    server = _pool(info.decode or [info])
    if info.prefill and server.gpus and (prefill := _pool(info.prefill)).gpus:
        server.gpus += prefill.gpus
        names = [name for name in ("replicas", "tp", "dp", "ep", "max_step_tokens") if name in prefill.serve]
        server.serve |= {"prefill_gpus": prefill.gpus} | {f"prefill_{name}": prefill.serve[name] for name in names}
        server.notes += [note for note in prefill.notes if note not in server.notes]
    elif (info.decode or [info])[0].disaggregation_mode in ("prefill", "decode"):
        server.gpus = None
        server.notes.append("server_info describes one of two pools. Give gpus and serve.prefill_gpus.")
    return server


def _pool(workers: list[ServerInfo]) -> Server:
    info = workers[0]
    if info.tp_size is None:
        return Server(info.model_path)
    if info.attn_dp_size and (info.attn_dp_size > 1 or not info.enable_dp_attention):
        dp, copies = info.attn_dp_size, info.dp_size
    else:  # in older releases, dp_size is one or the other
        dp, copies = (info.dp_size, 1) if info.enable_dp_attention else (1, info.dp_size)
    if info.tp_size % dp or info.tp_size % info.ep_size:
        raise InputError(f"server_info: DP and EP do not divide tp_size = {info.tp_size}. Check the file.")
    replicas, notes = copies * len(workers), []
    serve: dict[str, Any] = {
        "engine": "sglang",
        "weights": _WEIGHTS.get(info.quantization or ""),
        "kv_cache": _KV_CACHES.get(info.kv_cache_dtype),
        "tp": info.tp_size // dp,
        "dp": dp,
        "ep": info.ep_size,
        "etp": info.tp_size // info.ep_size,
        "pp": info.pp_size,
        "replicas": replicas,
        "redundant_experts": info.ep_num_redundant_experts,
        "dispatcher": _dispatcher(info, dp),
        "two_batch_overlap": info.enable_two_batch_overlap,
        "draft_tokens": 0,
    }
    if info.speculative_algorithm and info.speculative_num_draft_tokens:
        serve["draft_tokens"] = info.speculative_num_draft_tokens - 1  # SGLang counts the token that they follow
    if info.max_running_requests:
        serve["max_batch"] = max(info.max_running_requests // dp, 1)
    if info.chunked_prefill_size and info.chunked_prefill_size > 0:
        serve["max_step_tokens"] = info.chunked_prefill_size
    sources = {"weights": "quantization", "kv_cache": "kv_cache_dtype", "dispatcher": "moe_a2a_backend"}
    unread = [source for name, source in sources.items() if getattr(info, source) and not serve[name]]
    unread += [name for name in ("attn_cp_size", "dcp_size", "moe_dp_size") if getattr(info, name) > 1]
    notes += [f"The server's {name} = {getattr(info, name)} is not modelled." for name in unread]
    if any(worker != info for worker in workers):
        notes.append("The servers of a pool differ. All are taken to be like the first.")
    serve = {name: value for name, value in serve.items() if value is not None}
    return Server(info.model_path, info.tp_size * info.pp_size * replicas, serve, notes)


def _dispatcher(info: ServerInfo, dp: int) -> str | None:
    if info.enable_deepep_moe or info.moe_a2a_backend in ("deepep", "deepep_v2"):
        return "deepep" if info.deepep_mode == "normal" else "deepep-low-latency"
    if info.moe_a2a_backend in (None, "none"):
        return "allreduce" if dp == 1 else "allgather"
    return _DISPATCHERS.get(info.moe_a2a_backend or "")
