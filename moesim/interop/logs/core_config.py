"""The fields of Megatron-Core's config classes, which NeMo and Megatron-Bridge print, as Megatron-LM's arguments."""

from moesim.interop.logs.values import Settings, count, renamed

_ARGUMENT_NAMES = {
    "num_moe_experts": "num_experts",
    "gated_linear_unit": "swiglu",
    "num_layers_in_first_pipeline_stage": "decoder_first_pipeline_num_layers",
    "num_layers_in_last_pipeline_stage": "decoder_last_pipeline_num_layers",
    "grad_reduce_in_fp32": "accumulate_allreduce_grads_in_fp32",
    "fp8_param": "fp8_param_gather",
}
_DEFAULTS = {
    "transformer_impl": "transformer_engine",
    "position_embedding_type": "rope",
    "apply_rope_fusion": False,
    "moe_grouped_gemm": False,
    "moe_token_dispatcher_type": "allgather",
    "grad_reduce_in_fp32": False,
}


def core_arguments(fields: Settings) -> Settings:
    fields = _DEFAULTS | fields
    arguments = fields | renamed(fields, _ARGUMENT_NAMES)
    arguments["fp8_param_gather"] = bool(fields.get("fp8_param") or fields.get("fp8_param_gather"))
    arguments["group_query_attention"] = bool(count(fields, "num_query_groups"))
    arguments["untie_embeddings_and_output_weights"] = not fields.get("share_embeddings_and_output_weights")
    arguments["bias_swiglu_fusion"] = arguments["bias_gelu_fusion"] = bool(fields.get("bias_activation_fusion"))
    if not count(fields, "ffn_hidden_size"):
        arguments["ffn_hidden_size"] = 4 * count(fields, "hidden_size")
    if not fields.get("cpu_offloading"):
        arguments["cpu_offloading_num_layers"] = None
    if fields["position_embedding_type"] == "yarn":
        arguments["position_embedding_type"] = "rope"
    return arguments
