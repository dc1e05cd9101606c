"""The lines of torchtitan, also under Primus. Its config becomes facts under its own dotted names."""

import re
from math import prod

from moesim.interop.logs.attempts import Log, begin_and_tell, rule
from moesim.interop.logs.dumps import IndentedDump
from moesim.interop.logs.values import Settings, count, keywords, parse_value

_DENSE_AXES = ("pp", "dp_replicate", "dp_shard", "cp", "tp")
_OPTION = re.compile(r"--([\w.-]+)(?:[= ](?!--)(\S+))?")
_SECTION = re.compile(r"'(\w+)': \{([^{}]*)")
_FIELD = re.compile(r"'(\w+)': (\[[^][]*\]|[^,]*)")


def _command(log: Log, found: re.Match[str]) -> None:
    log.relaunch()
    options = _OPTION.findall(found[1])
    log.printed.tell({name.replace("-", "_"): parse_value(value or "true") for name, value in options})


def _config(log: Log, found: re.Match[str]) -> None:
    if found[1]:  # a dict on one line
        for name, fields in _SECTION.findall(found[1]):
            log.printed.tell({f"{name}.{key}": parse_value(value) for key, value in _FIELD.findall(fields)})
    else:
        log.begin_dump("torchtitan", IndentedDump(found.string.partition("[titan]")[0], least_indent=1))


def _older_mesh(log: Log, found: re.Match[str]) -> None:
    sizes = dict(zip(re.findall(r"\w+", found[1]), map(int, re.findall(r"\d{1,9}", found[2])), strict=False))
    mesh = {name: sizes.get(name, 1) for name in _DENSE_AXES}
    mesh["dp_shard"] = prod(size for name, size in sizes.items() if name == "dp" or name.startswith("dp_shard"))
    # Experts are split over the ranks of CP too, and over those of TP unless they are split by it themselves.
    mesh["ep"] = sizes["dp_shard_in_ep"] * mesh["cp"] if "dp_shard_in_ep" in sizes else 1
    log.begin()
    log.printed.tell(mesh)


def _model(log: Log, found: re.Match[str]) -> None:
    log.printed.tell({"model_arguments": keywords(found[1])})


def _step(log: Log, found: re.Match[str]) -> None:
    """The series holds tokens per second and GPU."""
    log.series("torchtitan").add(int(found["number"]), float(found["tps"].replace(",", "")))
    log.current.reach("reserved_gib", float(found["reserved"]))


_BATCH = (
    r"with local batch size (?P<local_batch>INT), global batch size (?P<global_batch>INT), "
    r"(?:gradient accumulation steps INT, )?sequence length (?P<seq_len>INT)"
)
_TOKENS = (
    r"with (?P<local_tokens>INT) tokens per DP rank, (?P<step_tokens>INT) tokens per train step, "
    r"gradient accumulation steps INT, maximum context length (?P<seq_len>INT)"
)
RULES = (
    rule("Setting OMP_NUM_THREADS ", "for each process", lambda log, found: log.relaunch()),  # torchrun's first words
    rule("torchtitan.train ", r"torchtitan\.train (--.*)\n", _command),
    rule("Running with ", r"Running with (?:args|configs): \{(.*)\n", _config),
    rule(
        "arguments ",  # Primus's
        r"\barguments (\w+(?:\.\w+)+)\.* (.*)\n",
        lambda log, found: log.printed.tell({found[1]: parse_value(found[2])}),
    ),
    rule("Building ", r"-D device mesh with \[([^][]*)\], \[([^][]*)\]", _older_mesh),
    rule(
        "Building ",
        r"device mesh with parallelism: pp=(?P<pp>INT), dp_replicate=(?P<dp_replicate>INT), "
        r"dp_shard=(?P<dp_shard>INT), cp=(?P<cp>INT), tp=(?P<tp>INT), ep=(?P<ep>INT)(?:, etp=(?P<etp>INT))?",
        begin_and_tell,
    ),
    rule("Building ", r"Building \S+ \S+ with \w+Args(\(.*\))", _model),
    rule(
        " total parameters",
        r"Model (?P<model_name>\S{1,80}(?: \S{1,80})?) size: (?P<parameters>[\d,]+) total parameters",
    ),
    rule(", total steps ", _BATCH),
    rule(", total steps ", _TOKENS),
    rule("Using pipeline schedule ", r"Using pipeline schedule (?P<schedule>\w+)"),
    rule("Using pipeline schedule ", r"with (?P<pp_micro_batches>INT) microbatches and (?P<stages>INT) stages"),
    rule("Applied ", r"Applied (?P<recompute>\w+) activation checkpointing"),
    rule("Applied ", r"Applied (?P<recompute>\w*Remat[\w.]*) to INT transformer blocks"),
    rule("Applied ", r"Applied (?P<offload>CPU Offloading)"),
    rule("Applied ", r"Applied (?:Float8 tensorwise )?(?P<async_tp>Async) Tensor Parallelism"),
    rule("Async TP is enabled", r"(?P<async_tp>Async)"),
    rule("Compiling each ", r"(?P<compile>Compiling) each TransformerBlock"),
    rule("Float8", r"(?P<fp8>Float8)(?: \w+ scaled)? training active|Swapped to (?P<fp8_layers>Float8)Linear"),
    rule("Float8", r"enable_fsdp_float8_all_gather=(?P<fp8_gather>True|False)"),
    rule("mxfp8", r"(?:MX training active with recipe|to use dynamic) (?P<mxfp8>mxfp8)"),
    rule(" to MX", r"(?:Swapped|Converted Linear layers) to (?P<mxfp8>MX)"),
    rule(" NVFP4", r"Converted .{1,40} (?P<fp4>NVFP4)"),
    rule("AUTOTUNE flex_attention(", r"(?P<flex>flex)"),
    rule(
        "GiB(",
        r"(?<!validate )step: +(?P<number>INT) .{0,200}?memory: +(?P<reserved>REAL)GiB\([^)]*\) +"
        r"[tw]ps: (?P<tps>\d[\d,]{0,15}(?:\.\d+)?)\s",
        _step,
    ),
)


def gpus_of(facts: Settings) -> int:
    return prod(count(facts, name) for name in _DENSE_AXES)


def step_tokens(facts: Settings) -> int:
    return count(facts, "step_tokens") or count(facts, "global_batch") * count(facts, "seq_len")
