"""NeMo. Version 1 prints its whole config; version 2 only the ranks' groups, and the optimizer's and DDP's configs."""

import re

from moesim.interop.logs.attempts import Log, Printed, rule
from moesim.interop.logs.core_config import core_arguments
from moesim.interop.logs.dumps import IndentedDump
from moesim.interop.logs.values import Settings, count, keywords, renamed, section

_CONTINUATION = "    "  # its logger indents all but a message's first line
_CORE_NAMES = {
    "encoder_seq_length": "seq_length",
    "data.seq_length": "seq_length",
    "override_vocab_size": "vocab_size",
    "tokenizer.type": "tokenizer_type",
    "bias": "add_bias_linear",
    "ub_tp_comm_overlap": "tp_comm_overlap",
    "activations_checkpoint_granularity": "recompute_granularity",
    "activations_checkpoint_method": "recompute_method",
    "activations_checkpoint_num_layers": "recompute_num_layers",
    "optim.overlap_grad_sync": "overlap_grad_reduce",
    "optim.overlap_param_sync": "overlap_param_gather",
    "fp8_params": "fp8_param",
}
_DEFAULTS = {"share_embeddings_and_output_weights": True, "bias_activation_fusion": True}
_GROUPS = {
    "tensor model": "tensor_model_parallel_size",
    "pipeline model": "pipeline_model_parallel_size",
    "context": "context_parallel_size",
    "expert model": "expert_model_parallel_size",
}
_STEP = re.compile(r"global_step ?[:=] ?(\d{1,12}(?:\.\d*)?(?:e\+\d\d?)?)")
_ITERATION = re.compile(r"iteration (\d{1,12})/")
_BATCH = re.compile(r"global_batch_size ?[:=] ?(\d{1,12})[ ,|]")


def _config(log: Log, found: re.Match[str]) -> None:
    prefix = found.string[: found.start()].removesuffix(_CONTINUATION)
    log.begin_dump("nemo", IndentedDump(prefix, found.start() - len(prefix)))


def _step(log: Log, found: re.Match[str]) -> None:
    if step := _ITERATION.search(found.string) or _STEP.search(found.string):
        batch = _BATCH.search(found.string)
        log.series("nemo").add(int(min(float(step[1]), 1e12)), float(found[1]), int(batch[1]) if batch else 0)


def _group(log: Log, found: re.Match[str]) -> None:
    log.begin()
    log.printed.tell({f"core.{_GROUPS[found[1]]}": found[2].count(",") + 1})


def _core_config(log: Log, found: re.Match[str]) -> None:
    log.printed.tell({f"core.{name}": value for name, value in keywords(found[1]).items()})


RULES = (
    rule("* Experiment configuration *", r"(?<!\*)\*+ Experiment configuration \*+ *\n", _config),
    rule("train_step_timing", r"train_step_timing(?: in s)? ?[:=] ?(REAL)", _step),
    rule(", MEMBER: ", r"GLOBAL_RANK: INT, MEMBER: INT/(?P<world_size>INT)"),
    rule("] Rank 0 has ", rf"Rank 0 has ({'|'.join(_GROUPS)}) parallel group ?: \[([\d, ]+)\]", _group),
    rule("Padded vocab_size: ", r"Padded vocab_size: INT, original vocab_size: (?P<tokenizer_vocab>INT)"),
    rule(" with config ", r" with config (?:DistributedDataParallel|Optimizer)Config(\(.*\))", _core_config),
)


def timing_window(printed: Printed) -> int:
    return count(printed.settings("nemo"), "exp_manager.step_timing_kwargs.buffer_size", 1)


def nemo_arguments(printed: Printed) -> Settings:
    config = printed.settings("nemo")
    model = _DEFAULTS | section(config, "model")
    fields = model | renamed(model, _CORE_NAMES)
    fields.setdefault("vocab_size", printed.facts.get("tokenizer_vocab"))
    fields["gated_linear_unit"] = str(model.get("activation")).endswith("glu")
    fields["fp8"] = ("e4m3" if model.get("fp8_e4m3") else "hybrid") if model.get("fp8") else None
    fields["use_distributed_optimizer"] = "distributed" in str(model.get("optim.name"))
    fields["grad_reduce_in_fp32"] = str(model.get("optim.grad_sync_dtype")) not in ("bf16", "fp16", "16")
    if model.get("optim.name") == "distributed_fused_adam":  # Apex's overlaps unless it is told not to
        fields = {"overlap_grad_reduce": True} | fields
    if model.get("mcore_gpt") is False or model.get("transformer_engine") is False:
        fields |= {"transformer_impl": "local", "use_flash_attn": model.get("use_flash_attention")}
    if model.get("fsdp"):
        fields["use_torch_fsdp2"] = True
    fields["bf16"] = "16" in str(config.get("trainer.precision"))
    fields["world_size"] = count(config, "trainer.devices") * count(config, "trainer.num_nodes")
    if model.get("peft.peft_scheme") not in (None, "none"):
        fields["peft"] = model["peft.peft_scheme"]
    return core_arguments(fields | section(printed.facts, "core"))
