"""Small logs, written with the format strings of each framework's printing code."""

import json

import yaml

MIXTRAL = {
    "num_layers": 32,
    "hidden_size": 4096,
    "ffn_hidden_size": 14336,
    "num_attention_heads": 32,
    "num_query_groups": 8,
    "add_bias_linear": False,
    "moe_router_topk": 2,
    "moe_grouped_gemm": True,
    "moe_token_dispatcher_type": "alltoall",
    "tensor_model_parallel_size": 2,
    "sequence_parallel": True,
    "pipeline_model_parallel_size": 4,
    "virtual_pipeline_model_parallel_size": 2,
    "expert_model_parallel_size": 8,
    "expert_tensor_parallel_size": 1,
    "apply_rope_fusion": True,
    "bf16": True,
}
ARGUMENTS = MIXTRAL | {
    "accumulate_allreduce_grads_in_fp32": True,
    "attention_backend": "AttnBackend.fused",
    "num_experts": 8,
    "swiglu": True,
    "group_query_attention": True,
    "untie_embeddings_and_output_weights": True,
    "position_embedding_type": "rope",
    "transformer_impl": "transformer_engine",
    "use_distributed_optimizer": True,
    "overlap_grad_reduce": True,
    "overlap_param_gather": True,
    "global_batch_size": 256,
    "micro_batch_size": 1,
    "seq_length": 4096,
    "fp8": None,
    "vocab_size": None,
    "world_size": 64,
}
TIMES_MS = (30000.0, 9000.0, 5000.0, 5100.0, 4900.0, 5000.0, 8000.0, 5050.0, 4950.0)


def arguments(**changes):
    lines = [f"  {name} {'.' * (48 - len(name))} {value}" for name, value in sorted((ARGUMENTS | changes).items())]
    return (
        "------------------------ arguments ------------------------\n"
        + "\n".join(lines)
        + "\n-------------------- end of arguments ---------------------\n"
        " > padded vocab (size: 32000) with 0 dummy tokens (new size: 32000)\n"
    )


def iteration(number, milliseconds, batch=256):
    return (
        f" [2026-02-03 10:00:00] iteration {number:8d}/{1000:8d} | consumed samples: {number * batch:12d} |"
        f" elapsed time per iteration (ms): {milliseconds:.1f} | learning rate: 1.000000E-05 |"
        f" global batch size: {batch:5d} | lm loss: 1.000000E+01 |\n"
    )


def iterations(times_ms=TIMES_MS, numbers=None):
    return "".join(map(iteration, numbers or range(1, len(times_ms) + 1), times_ms))


def memory(rank=0, allocated=51200.0, reserved=61440.0):
    return (
        f"[Rank {rank}] (after 2 iterations) memory (MB) | allocated: 100.0 | max allocated: {allocated}"
        f" | reserved: 200.0 | max reserved: {reserved}\n"
    )


def megatron(**changes):
    return arguments(**changes) + iterations() + memory()


BRIDGE_MODEL = MIXTRAL | {"num_moe_experts": 8, "gated_linear_unit": True, "bias_activation_fusion": True}
BRIDGE_DDP = {"use_distributed_optimizer": True, "overlap_grad_reduce": True, "overlap_param_gather": True}
BRIDGE_DDP["grad_reduce_in_fp32"] = True
BRIDGE_TRAIN = {"global_batch_size": 256, "micro_batch_size": 1}
BRIDGE_START = "INFO:megatron.core.num_microbatches_calculator:setting number of microbatches to constant 32\n"
BRIDGE_END = iterations() + (
    "[Rank 0] (after 1 iterations) memory (GB) | mem-allocated-gigabytes: 30.0 | mem-max-allocated-gigabytes: 53.687"
    " | mem-max-reserved-gigabytes: 64.425 | mem-alloc-retires: 3 | mem-allocated-count: 400\n"
)


def enum(name, number):
    return {"_target_": f"megatron.core.transformer.enums.{name}", "_call_": True, "_args_": [number]}


def bridge_yaml(**changes):
    model = BRIDGE_MODEL | {"seq_length": 4096, "vocab_size": 32000, "share_embeddings_and_output_weights": False}
    config = {
        "_target_": "megatron.bridge.training.config.ConfigContainer",
        "ddp": BRIDGE_DDP,
        "model": model | {"attention_backend": enum("AttnBackend", 2)} | changes,
        "optimizer": {"exp_avg_dtype": {"_target_": "torch.float32", "_call_": False}},
        "peft": None,
        "train": BRIDGE_TRAIN,
    }
    return f"{BRIDGE_START}------- Task Configuration -------\n{yaml.safe_dump(config)}\n{'-' * 34}\n{BRIDGE_END}"


def bridge_summary():
    lines = ["=" * 70, "Configuration Summary (Non-Default Values vs Megatron Core)", "=" * 70]
    for name, kind, fields in (
        ("ddp", "DistributedDataParallelConfig", BRIDGE_DDP),
        ("model", "TransformerConfig", BRIDGE_MODEL),
    ):
        lines.append(f"\n[{name}] Non-default values (vs Mcore {kind}):")
        lines += [f"  {key}: {value!r}  (Mcore default: None)" for key, value in sorted(fields.items())]
    lines.append("  attention_backend: <AttnBackend.fused: 2>  (Mcore default: <AttnBackend.auto: 5>)")
    lines += ["\n" + "-" * 70, "Other Configuration Values:", "-" * 70, "\n[train]:"]
    lines += [f"  {key}: {value!r}" for key, value in BRIDGE_TRAIN.items()]
    return BRIDGE_START + "\n".join([*lines, "\n" + "=" * 70, BRIDGE_END])


NEMO = "[NeMo I 2026-02-03 10:00:00 nemo_logging:393] "


def nemo():
    model = {name: value for name, value in MIXTRAL.items() if name != "add_bias_linear"} | BRIDGE_TRAIN
    model |= {"num_moe_experts": 8, "activation": "fast-swiglu", "bias": False, "encoder_seq_length": 4096}
    model |= {"override_vocab_size": 32000, "share_embeddings_and_output_weights": False, "fp8": False}
    model["optim"] = {"name": "mcore_distributed_optim", "overlap_grad_sync": True, "overlap_param_sync": True}
    config = {"trainer": {"precision": "bf16"}, "exp_manager": {"step_timing_kwargs": {"buffer_size": 5}}}
    dump = "".join(f"    {line}\n" for line in yaml.safe_dump(config | {"model": model}).splitlines())
    bars = [
        f"\rEpoch 0: :  5%| | 1/20 [00:20<06:29, global_step={step:.3f}, train_step_timing in s={seconds:.3f}]" * 2
        for step, seconds in enumerate((30, 17.5, 13.3, 11.2, 10, 5, 5.1, 4.9))
    ]
    return (
        f"| model:\n|   # context_parallel_size: 2\n{NEMO}\n    \n"
        f"    ************** Experiment configuration ***********\n{NEMO}\n{dump}    \n"
        f"Initializing distributed: GLOBAL_RANK: 0, MEMBER: 1/64\n{''.join(bars)}\n"
    )


def nemo2():
    steps = [
        f"Training epoch 0, iteration {step}/99 | lr: 1e-06 | global_batch_size: 256 | global_step: {step} |"
        f" reduced_train_loss: 11.0 | train_step_timing in s: {ms / 1000}\n"
        for step, ms in enumerate(TIMES_MS)
    ]
    return (
        f"{NEMO}Rank 0 has tensor model parallel group: [0, 1]\n"
        f"{NEMO}Rank 0 has pipeline model parallel group: [0, 16, 32, 48]\n"
        f"{NEMO}Rank 0 has expert model parallel group: [0, 2, 4, 6]\n"
        f"Initializing distributed: GLOBAL_RANK: 0, MEMBER: 1/64\n{NEMO}setting number of microbatches to constant 16\n"
        + "".join(steps)
    )


def titan(*messages):
    return "".join(f"[titan] 2025-09-03 10:00:00,000 - root - INFO - {message}\n" for message in messages)


def titan_steps(rates=(100, 3000, 4096, 4000, 4200, 4096)):
    return titan(
        *(
            f"\x1b[31mstep: {step:2}  \x1b[32mloss:  9.0000  \x1b[38;2;54;234;195mmemory: 70.25GiB(88.00%)  "
            f"\x1b[34mtps: {tps:,}  \x1b[36mtflops: 1,000.00  \x1b[35mmfu: N/A\x1b[39m"
            for step, tps in enumerate(rates, 1)
        )
    )


def torchtitan(*more):
    return (
        titan(
            "Building 3-D device mesh with ['pp', 'dp_replicate', 'dp_shard'], [2, 2, 4]",
            "Building llama3 8B with TransformerModelArgs(dim=4096, n_layers=32, n_heads=32, n_kv_heads=8, "
            "vocab_size=128256, multiple_of=1024, ffn_dim_multiplier=1.3, norm_eps=1e-05, use_flex_attn=False)",
            "CUDA capacity: NVIDIA H100 80GB HBM3 with 79.10GiB memory",
            "\x1b[34mModel llama3 8B \x1b[31msize: 8,030,261,248 total parameters\x1b[39m",
            "Using pipeline schedule Interleaved1F1B with 4 microbatches and 4 stages.",
            *more,
            "Trainer is initialized with local batch size 8, global batch size 64, gradient accumulation steps 1, "
            "sequence length 2048, total steps 100 (warmup 2)",
        )
        + titan_steps()
    )


def torchtitan_by_tokens():
    config = json.dumps({"precision.dtype": "bfloat16", "loss.num_chunks": 8}, indent=2)
    return (
        titan(
            "Building device mesh with parallelism: pp=1, dp_replicate=1, dp_shard=8, cp=1, tp=1, ep=8",
            f"Running with configs: {config}",
            "Model Qwen3Model.Config size: 30,532,122,624 total parameters, 3,353,032,704 architecturally active",
            "Trainer is initialized with 8192 tokens per DP rank, 131072 tokens per train step, gradient accumulation "
            "steps 2, maximum context length 4096, total steps 100 (warmup 2)",
        )
        + titan_steps()
    )


def mlperf():
    events = [("init_start", None), ("submission_platform", "8xNVIDIA B200"), ("global_batch_size", 256)]
    events += [("max_sequence_length", 4096), *(("tracked_stats", {"train_step_time": ms / 1000}) for ms in TIMES_MS)]
    return "".join(f":::MLLOG {json.dumps({'key': key, 'value': value, 'metadata': {}})}\n" for key, value in events)


EVERY = (megatron, bridge_yaml, bridge_summary, nemo, nemo2, torchtitan, torchtitan_by_tokens, mlperf)
