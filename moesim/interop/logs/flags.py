"""Turns Megatron's parsed arguments back into the flags that would give them."""

from typing import Any

from moesim.interop.launch.flags import Flags
from moesim.interop.launch.spelling import megatron_flag_names
from moesim.interop.logs.values import Settings, count, renamed

_FLAG_NAMES = {
    "fp8": "fp8_format",
    "fp4": "fp4_format",
    "virtual_pipeline_model_parallel_size": "num_virtual_stages_per_pipeline_rank",
    "activations_checkpoint_method": "recompute_method",
    "activations_checkpoint_num_layers": "recompute_num_layers",
}
_FLAGS_WHEN_FALSE = {
    "add_bias_linear": "disable_bias_linear",
    "apply_rope_fusion": "no_rope_fusion",
    "bias_swiglu_fusion": "no_bias_swiglu_fusion",
    "bias_gelu_fusion": "no_bias_gelu_fusion",
    "moe_grouped_gemm": "no_moe_grouped_gemm",
    "accumulate_allreduce_grads_in_fp32": "grad_reduce_in_bf16",
}
_ONE_WORD = ("moe_layer_freq", "linear_attention_freq", "window_attn_skip_freq", "csa_compress_ratios", "window_size")
# On by default, or read under another name.
_UNREMARKABLE = {
    *("apply-rope-fusion", "apply-query-key-layer-scaling", "attention-softmax-in-fp32", "enable-msc", "fp8-hybrid"),
    *("fp8-wgrad", "log-batch-size-to-tensorboard", "log-learning-rate-to-tensorboard", "moe-token-dropping"),
    *("no-moe-grouped-gemm", "tp-comm-overlap-ag", "tp-comm-overlap-rs", "use-rotary-position-embeddings"),
}


def chosen_switches(flags: Flags) -> frozenset[str]:
    """A dump gives every value, asked for or not. Only a switch that is on was surely chosen."""
    return frozenset(f"--{name}" for name, value in flags.items() if value is True and name not in _UNREMARKABLE)


def flags_of(arguments: Settings) -> Flags:
    given = arguments | renamed(arguments, _FLAG_NAMES)
    given |= {flag: True for name, flag in _FLAGS_WHEN_FALSE.items() if arguments.get(name) is False}
    given |= _implied(given)
    flags = {name.replace("_", "-"): _flag_value(name, value) for name, value in given.items() if _is_given(value)}
    return {name: value for name, value in flags.items() if name in megatron_flag_names()}


def _is_given(value: Any) -> bool:
    return value is not False and value not in (None, "", [])


def _flag_value(name: str, value: Any) -> Any:
    if name not in _ONE_WORD or not isinstance(value, list):
        return value
    items = ",".join(map(str, value))
    return items if name == "window_size" else f"[{items}]"


def _implied(given: Settings) -> Settings:
    """A dump also holds the defaults that nothing uses, and lacks the arguments of later releases."""
    implied: Settings = {"transformer_impl": given.get("transformer_impl", "local")}
    if count(given, "num_virtual_stages_per_pipeline_rank"):
        implied["num_layers_per_virtual_pipeline_stage"] = None
    if given.get("use_torch_fsdp2"):
        implied["data_parallel_sharding_strategy"] = None
    if count(given, "tensor_model_parallel_size", 1) == 1 or not given.get("sequence_parallel"):
        implied["tp_comm_overlap"] = False
    if given.get("fp8_hybrid") is True and "fp8" not in given:
        implied["fp8_format"] = "hybrid"
    if given.get("activations_checkpoint_method"):
        implied["recompute_granularity"] = given.get("recompute_granularity") or "full"
    if given.get("recompute_method") == "block" and given.get("recompute_num_layers") == 0:
        implied["recompute_granularity"] = None if given.get("recompute_granularity") == "full" else "selective"
    if given.get("moe_router_score_function") == "sqrtsoftplus":  # it too scores each expert on its own
        implied["moe_router_score_function"] = "sigmoid"
    if "full_iteration" in str(given.get("cuda_graph_scope")) and given.get("cuda_graph_impl") == "local":
        implied["cuda_graph_impl"] = "full_iteration"
    return implied
