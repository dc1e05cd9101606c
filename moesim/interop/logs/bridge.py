"""Megatron-Bridge, which prints its config as YAML, or from 0.3 as the values that differ from Megatron-Core's."""

import re
from typing import Any

from moesim.interop.logs.attempts import Log, Printed, rule
from moesim.interop.logs.core_config import core_arguments
from moesim.interop.logs.dumps import IndentedDump, SummaryDump
from moesim.interop.logs.values import Settings, renamed, section

_ATTENTION_BACKENDS = {1: "flash", 2: "fused", 3: "unfused", 4: "local", 5: "auto"}
_GRAPH_SCOPES = {1: "full_iteration", 2: "attn", 3: "mlp", 4: "moe", 5: "moe_router", 6: "moe_preprocess", 7: "mamba"}
_MLA_DEFAULTS = {"multi_latent_attention": True, "q_lora_rank": 512, "kv_lora_rank": 512}
_ELSEWHERE = {
    "train.global_batch_size": "global_batch_size",
    "train.micro_batch_size": "micro_batch_size",
    "dataset.sequence_length": "seq_length",
    "dataset.seq_length": "seq_length",
    "dist.use_torch_fsdp2": "use_torch_fsdp2",
    "dist.use_tp_pp_dp_mapping": "use_tp_pp_dp_mapping",
    "peft._target_": "peft",
}
_LAYOUT_SYMBOLS = {"embedding": "E", "decoder": "t", "mtp": "m", "loss": "L"}


def _yaml(log: Log, found: re.Match[str]) -> None:
    log.begin_dump("bridge", IndentedDump(found.string[: found.start()]))


def _summary(log: Log, found: re.Match[str]) -> None:
    log.begin_dump("bridge summary", SummaryDump(found.string[: found.start()]))


RULES = (
    rule(
        ".config.ConfigContainer", r"_target_: megatron\.(?:bridge|hub)\.training\.config\.ConfigContainer *\n", _yaml
    ),
    rule("Configuration Summary (Non-", r"Configuration Summary \(Non-Default Values vs Megatron Core\) *\n", _summary),
    rule("Step Time : ", r"Step Time : (REAL)s GPU util", lambda log, at: log.series("bridge").append(float(at[1]))),
)


def is_printed(printed: Printed) -> bool:
    return bool(_config(printed))


def _config(printed: Printed) -> Settings:
    """The summary comes after the overrides of precision and overlap are applied, and the YAML may come before."""
    return printed.settings("bridge") | printed.settings("bridge summary")


def bridge_arguments(printed: Printed, notes: list[str]) -> Settings:
    config = _config(printed)
    fields: Settings = {}
    for name in ("optimizer", "ddp", "model"):
        fields |= section(config, name)
    for name in ("mixed_precision", "comm_overlap"):
        overrides = {key: value for key, value in section(config, name).items() if value is not None}
        fields = overrides | fields if printed.settings("bridge summary") else fields | overrides
    if isinstance(recipe := config.get("mixed_precision"), str) and not printed.settings("bridge summary"):
        fields["bf16"] = "16" in recipe
        notes.append(f"the log only names its precision, {recipe}: for other than BF16, set plan.precision")
    fields |= renamed(config, _ELSEWHERE)
    fields["vocab_size"] = fields.get("vocab_size") or printed.facts.get("vocab_size")
    if config.get("model._mcore_") == "MLATransformerConfig":
        fields = _MLA_DEFAULTS | fields
    if "share_embeddings_and_output_weights" not in fields:
        notes.append("the log does not tell whether the embeddings are tied; if so, set model.tied_embeddings=true")
    return core_arguments(fields | _objects(fields))


def _objects(fields: Settings) -> Settings:
    """In YAML, a dtype is a `_target_`, and an enum a `_target_` with its number in `_args_`."""
    found = {
        name.removesuffix("._target_"): value for name, value in fields.items() if name.endswith("_dtype._target_")
    }
    for number in _listed(fields.get("attention_backend._args_")):
        found["attention_backend"] = _ATTENTION_BACKENDS.get(number)
    if numbers := _listed(fields.get("cuda_graph_scope")):
        found["cuda_graph_scope"] = [_GRAPH_SCOPES.get(number, number) for number in numbers]
    stages = fields.get("pipeline_model_parallel_layout")
    if isinstance(stages, list) and all(isinstance(stage, list) for stage in stages):
        symbols = ("".join(_LAYOUT_SYMBOLS.get(str(block), "?") for block in stage) for stage in stages)
        found["pipeline_model_parallel_layout"] = "|".join(symbols)
    return found


def _listed(value: Any) -> list[int]:
    return [each for each in value if isinstance(each, int)] if isinstance(value, list) else []
