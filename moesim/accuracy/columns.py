"""Which field each column of a measured table stands for, and which columns may be ignored."""

import re
from difflib import get_close_matches
from functools import lru_cache
from itertools import filterfalse
from pathlib import Path

from moesim.accuracy.tables.kind import TableKind
from moesim.base.errors import InputError
from moesim.base.spreadsheets import Table

MAX_COLUMNS = 1000
_LABELS = ("id", "topology", "gpu")
_CONFIG_SECTIONS = re.compile(r"^((plan|model|parallelism|train(ing|er)?|strategy|data(set)?|config|args)\.)+")
_SIZE = "(size|degree)?"
_PARALLEL = f"(model)?parallel(ism)?{_SIZE}"
# Names that mean just what the field means, without their punctuation.
_SPELLINGS = {
    "gpu": "gpu(type|model)",
    "gpus": "(n|num|total)gpus|gpucount|worldsize|(n|num)?ranks",
    "global_batch": "gbs|global(batchsize|bsz?)",
    "micro_batch": "m(icro)?bsz?|(pipelineparallel)?microbatchsize|trainmicrobatchsizepergpu|perdevicetrainbatchsize",
    "seq_len": "seq|(encoder)?seq(uence)?len(gth)?",
    "tp": f"tp{_SIZE}|tensor{_PARALLEL}",
    "cp": f"cp{_SIZE}|context{_PARALLEL}",
    "pp": f"pp{_SIZE}|pipeline{_PARALLEL}",
    "vp": f"vpp?{_SIZE}|virtualpipeline{_PARALLEL}|numvirtualstagesperpipelinerank",
    "ep": f"ep{_SIZE}|expert{_PARALLEL}",
    "etp": f"etp{_SIZE}|experttensor{_PARALLEL}",
    "sequence_parallel": "sp|enablesequenceparallel",
    "cp_comm": "cpcommtype",
    "zero": "zerostage",
    "schedule": "(pp|pipeline|pipelineparallel)schedule",
    "layout": "(pp|pipeline|pipelinemodelparallel)layout",
    "precision": "dtype",
    "recompute": "recompute(granularity|modules)|activationcheckpointmode",
    "dispatcher": "(moe)?(token)?dispatcher(type)?",
    "dispatcher_sms": "moe(deepep|hybridep|flexdispatcher)numsms",
    "a2a_overlap": "overlapmoeexpertparallelcomm",
    "shared_expert_overlap": "moesharedexpertoverlap",
    "tp_overlap": "(ub)?tpcommoverlap|enableasynctensorparallel",
    "dp_overlap": "overlapgrad(reduce|sync)",
    "layers": "(n|num|numhidden)layers",
    "dense_layers": "firstkdensereplace",
    "mtp_layers": "mtpnumlayers|numnextnpredictlayers",
    "heads": "(n|num|numattention)heads",
    "kv_heads": "(n|num)(kv|keyvalue)heads",
    "hidden": "hidden(size|dim)",
    "experts": "(n|num)(moe|routed)?experts",
    "expert_width": "moe(ffnhidden|intermediate)size",
    "top_k": "moeroutertopk|numtopk|numexpertspertok",
    "batch": "batchsize",
    "dtype": "precision|datatype",
    "sms": "numsms",
}
_SERVING_SPELLINGS = {
    "input_len": "isl|(random)?(input|prompt)(len|length|tokens)",
    "output_len": "osl|(random)?output(len|length|tokens)",
    "concurrency": "conc|(max)?concurrency|(num)?users",
    "rate_per_s": "requestrate",
    "requests": "num(prompts|requests)",
    "kv_cache": "kv(cache)?dtype",
    "max_batch": "maxnumseqs",
    "max_step_tokens": "maxnumbatchedtokens",
    "draft_tokens": "numspeculativetokens",
    "memory_share": "gpumemoryutilization",
    "ttft_ms": "meanttftms",
    "ttft_median_ms": "(median|p50)ttftms",
    "tpot_ms": "meantpotms",
    "e2e_ms": "meane2e(l|latency)ms",
}
# Where a framework's word for a value is not moesim's. Megatron's `selective` is not torchtitan's.
_VALUES = {
    "recomputegranularity": {"selective": "core_attn", "null": "none"},
    "virtualpipelinemodelparallelsize": {"none": "1", "null": "1"},
    "pipelineparallelschedule": {
        "interleaved1f1b": "interleaved",
        "interleavedzerobubble": "zb1p",
        "zbvzerobubble": "zbv",
    },
}

# A column looks like a setting if its name holds one of these stems, or one of these whole words.
_SETTING_STEMS = re.compile(
    "parr?al|pipeline|virtual|interleav|ulysses|shard|fsdp|batch|accum|recomput|checkpointing|(act|grad)ckpt|"
    "activation|offload|overlap|wgrad|dispatch|deepep|hybridep|expert|router|routing|capacity|balanc|topk|precision|"
    "dtype|datatype|cudagraph|compile|optimizer|layer|hidden|vocab|attention|querygroups|layout|placement|framework|"
    "masterweight|losskernel|unfused|cpubind|paramgather|rankorder|pernode|perdomain|lowlatency|transpose|nvlink|oversubscription|powerlimit|"
    "bsz|localbs|maxlen|blocksize|tokensper(step|iter|update)|distopt|groupedgemm|permute|dualpipe|"
    "lorarank|loratarget|baseweights|documentlen|packed|packing|"
    "intermediate|embd|^d(model|ff)$|nproc|并行|批|重计算"
)
_SETTING_WORDS = re.compile(
    "(e?[tcpd]p|vpp?|[esm]p|ddp|hsdp|zero|[gml]?bs|gas?)[0-9]*|plan|strategy|args|flags|release|tensor|pipe|stages|"
    "chunks|schedule|s?ac|remat|moe|mtp|a2a|alltoall|drop(less)?|seq|sequence|len(gth)?|context|ctx|heads?|dim|ffn|"
    "attn|flash|causal|window|(mx|nv)?fp(4|8|16|32)|bf16|amp|quant(ization)?|graphs|fused|fusion|lora|peft|packed|"
    "packing|n?nodes|gpus|sms|nics?|fabric|pxn|trans[ab]?|devices|hosts|world|[tpe]mp|sched|1f1b|zbv|cf|lb|skew|overrides"
)
_SERVING_STEMS = re.compile(
    "spec|draft|accept|eagle|prefill|decode|disagg|prefix|kv|eplb|rate|[qr]ps|running|weight|memfrac"
)
_DESCRIPTION = re.compile(r"(notes?|comments?|source|log|lr)([^a-z0-9]|$)")
# The last word of a column that holds another result, or a label.
_RESULT_WORDS = re.compile(
    "s|sec|seconds|ms|us|time|gib|gb|tflops|throughput|imbalance|loss|memory|std|inferred|notes?|url|date|id"
)
# Settings that the prediction of this kind of row does not depend on.
_HARMLESS_IN = {"collectives": {"dtype", "datatype"}, "memory_ops": {"dtype"}, "dualpipe_profile": {"sms"}}
_REMEDIES = {
    "dataparallelshard|dpshard": "Give fsdp, the size of the sharding group, which includes cp",
    "^(dp|dataparallel)": "gpus, tp, cp and pp set the data-parallel size, so remove it",
    "nodes$|pernode": "gpus and the topology set the nodes, so remove it",
    "batchsize$|accum|microbatches": "Give the batch as global_batch and micro_batch",
}


def _bare(column: str) -> str:
    return re.sub("[^a-z0-9]", "", _CONFIG_SECTIONS.sub("", column.lstrip("_")))


@lru_cache(maxsize=4096)
def _meanings(column: str) -> tuple[str, ...]:
    bare = _bare(column)
    return tuple(name for name, spelling in (_SPELLINGS | _SERVING_SPELLINGS).items() if re.fullmatch(spelling, bare))


def _fields(kind: TableKind) -> list[str]:
    return [*_LABELS, *kind.inputs.model_fields, *kind.measured, *kind.labels]


def known_columns(kind: TableKind, columns: list[str]) -> dict[str, str]:
    """The field of each column that a table of this kind reads."""
    fields = {_bare(name): name for name in _fields(kind)}
    known: dict[str, str] = {}
    for column in columns[:MAX_COLUMNS]:
        for name in (column, *_meanings(column)):
            if _bare(name) in fields:
                known.setdefault(column, fields[_bare(name)])
    return known


def missing_columns(kind: TableKind, columns: list[str]) -> list[str]:
    present = known_columns(kind, columns).values()
    return [name for name, each in kind.inputs.model_fields.items() if each.is_required() and name not in present]


def rows_by_field(path: Path, kind: TableKind, table: Table) -> list[dict[str, str]]:
    """The filled cells of each row. A setting that would be ignored is an error, as a default would stand in for it."""
    if len(table.columns) > MAX_COLUMNS:
        raise InputError(
            f"{path} is over the limit of {MAX_COLUMNS:,} columns. Remove those that moesim does not read."
        )
    known = known_columns(kind, table.columns)
    unread = [column for column in table.columns if column not in known and any(row[column] for row in table.rows)]
    _check_unread(path, kind, unread, [name for name in _fields(kind) if name not in known.values()])
    translations = {column: _VALUES.get(_bare(column), {}) for column in known}
    rows = []
    for row, line in zip(table.rows, table.lines, strict=True):
        cells: dict[str, str] = {}
        for column in filter(row.get, known):
            name, cell = known[column], translations[column].get(row[column].lower(), row[column])
            if cells.setdefault(name, cell) != cell:
                both = " and ".join(each for each in known if known[each] == name)
                raise InputError(f"{path}, line {line}: the columns {both} give different values of {name}. Keep one.")
        rows.append(cells)
    return rows


def _looks_like_a_setting(column: str, kind: TableKind) -> bool:
    words = re.findall(r"[^\W_]+", column)
    if not words or _RESULT_WORDS.fullmatch(words[-1]):
        return False
    if kind.name == "serving_runs" and any(map(_SERVING_STEMS.match, (*words, "".join(words)))):
        return True
    # Serving's names mean nothing in other tables, where `users` or `input_tokens` may be a label or a result.
    meant = [name for name in _meanings(column) if name not in _SERVING_SPELLINGS]
    return bool(meant or _SETTING_STEMS.search("".join(words)) or any(map(_SETTING_WORDS.fullmatch, words)))


def _check_unread(path: Path, kind: TableKind, columns: list[str], absent: list[str]) -> None:
    problems = []
    for column in filterfalse(_DESCRIPTION.match, columns):
        # Short names resemble too much: tps is no slip for tp.
        if meant := get_close_matches(column, [name for name in absent if len(name) > 3], 1, 0.8):
            problems.append(f"{column[:60]}: Rename it {meant[0]} if it holds that, in that unit.")
        elif _looks_like_a_setting(column, kind) and _bare(column) not in _HARMLESS_IN.get(kind.name, ()):
            remedy = next((text for name, text in _REMEDIES.items() if re.search(name, _bare(column))), None)
            problems.append(f"{column[:60]}: {remedy}." if remedy and kind.name == "runs" else column[:60])
    if problems:
        raise InputError(
            f"{path}: moesim does not read these columns, and would predict the rows without them:\n  "
            + "\n  ".join(problems[:20])
            + f"\nA table of {kind.name} reads {', '.join(kind.inputs.model_fields)}. Use those, or put note_ before "
            "a column's name to have it ignored."
        )
