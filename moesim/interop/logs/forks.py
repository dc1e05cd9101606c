"""The arguments of Megatron-DeepSpeed and Primus, as Megatron-LM would name them."""

from moesim.base.errors import InputError
from moesim.interop.launch.flags import SHARDING_STRATEGIES
from moesim.interop.logs.values import Settings, count, renamed
from moesim.model.pattern import MAX_LAYERS

_DEEPSPEED = {"topk": "moe_router_topk", "moe_expert_parallel_size": "expert_model_parallel_size"}
_PRIMUS_V4 = {
    "compress_ratios": "csa_compress_ratios",
    "attn_sliding_window": "csa_window_size",
    "kv_channels": "v_head_dim",
    "hc_mult": "mhc_num_residual_streams",
    "index_n_heads": "dsa_indexer_n_heads",
    "index_head_dim": "dsa_indexer_head_dim",
    "index_topk": "dsa_indexer_topk",
    "o_groups": "output_projection_groups",
    "o_lora_rank": "output_projection_lora_rank",
}
_PRIMUS_PIPELINES = ("patch_zero_bubble", "patch_primus_pipeline")


def without_forks(arguments: Settings, facts: Settings, notes: list[str]) -> Settings:
    if "expert_interval" in arguments or arguments.get("deepspeed"):
        return arguments | _deepspeed(arguments, facts, notes)
    return arguments | _primus(arguments, notes)


def require_priced(arguments: Settings) -> None:
    """Refuses the layers that only a fork has, which would otherwise pass for plain ones."""
    experts = arguments.get("num_experts")
    if isinstance(experts, list):
        raise InputError("moesim cannot cost layers with different numbers of experts.")
    if arguments.get("mlp_type") == "residual":
        raise InputError("moesim cannot cost DeepSpeed's residual MoE.")


def _deepspeed(arguments: Settings, facts: Settings, notes: list[str]) -> Settings:
    notes.append("this is Megatron-DeepSpeed, which is priced as Megatron with the same sizes and ZeRO stage")
    found: Settings = {}
    # DeepSpeed's own config file overrules the flag.
    zero = facts.get("deepspeed_zero", arguments.get("zero_stage")) if arguments.get("deepspeed") else None
    if zero is not None and zero in range(len(SHARDING_STRATEGIES)):
        found |= {"use_distributed_optimizer": zero > 0, "use_megatron_fsdp": zero > 1}
        found["data_parallel_sharding_strategy"] = SHARDING_STRATEGIES[int(zero)]
    if kv_heads := count(arguments, "num_key_value_heads"):
        found |= {"group_query_attention": True, "num_query_groups": kv_heads}
    if (ranks := count(arguments, "ds_sequence_parallel_size")) > 1:
        found |= {"context_parallel_size": ranks, "cp_comm_type": "a2a"}
    experts = arguments.get("num_experts")
    if isinstance(experts, list) and experts and experts.count(experts[0]) == len(experts):
        experts = found["num_experts"] = None if experts[0] == 1 else experts[0]
    if not experts:
        return found
    every, layers = count(arguments, "expert_interval", 1), min(count(arguments, "num_layers"), MAX_LAYERS)
    found |= renamed(arguments, _DEEPSPEED) | {"moe_token_dispatcher_type": "alltoall", "moe_grouped_gemm": False}
    found["moe_layer_freq"] = [int((layer + 1) % every == 0) for layer in range(layers)]
    if not arguments.get("enable_expert_tensor_parallelism"):
        found["expert_tensor_parallel_size"] = 1
    if arguments.get("moe_token_dropping"):
        found["moe_expert_capacity_factor"] = arguments.get("moe_train_capacity_factor")
        found["moe_pad_expert_input_to_capacity"] = True
    return found


def _primus(arguments: Settings, notes: list[str]) -> Settings:
    found: Settings = {}
    if arguments.get("enable_primus_turbo"):
        notes.append("Primus-Turbo's kernels are priced as Megatron's own")
        if arguments.get("use_turbo_deepep"):
            found |= {"moe_token_dispatcher_type": "flex", "moe_flex_dispatcher_backend": "deepep"}
            found |= renamed(arguments, {"turbo_deepep_num_cu": "moe_deepep_num_sms"})
    if any(map(arguments.get, _PRIMUS_PIPELINES)):
        notes.append("Primus's own pipeline schedule is priced as Megatron's; set plan.schedule to the one that ran")
    if arguments.get("compress_ratios") and arguments.get("hybrid_attention_enabled"):
        notes.append("Primus's DeepSeek-V4 layers are priced as Megatron's, and hash routing as a learned router")
        found |= renamed(arguments, _PRIMUS_V4) | {"enable_mhc_connections": count(arguments, "hc_mult") > 1}
        found |= {"multi_latent_attention": True, "experimental_attention_variant": "dsv4_hybrid"}
    return found
