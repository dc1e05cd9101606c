"""SGLang's commands. Its TP size counts all GPUs of a stage, and its limits are per server, not per DP rank."""

from collections.abc import Iterator, Sequence
from math import ceil, floor

from moesim.base.units import GIB
from moesim.interop.engines.batches import decode_tokens, launched_batch, uses_low_latency
from moesim.interop.engines.commands import MODEL, QUANTIZATIONS, Command, Expanded, Options
from moesim.interop.engines.load import Load
from moesim.interop.engines.nodes import Server, prefix_of
from moesim.serve.experts import BALANCER
from moesim.serve.pools import Pool
from moesim.serve.service import Service

RELEASE = "SGLang 1.0.1"
ROUTER = "python3 -m sglang_router.launch_router"
PAGE_TOKENS = 64  # the largest that an attention kernel asks for; a chunk must be whole pages
DEEPEP_TOKEN_MULTIPLE = 128
LEAST_STATIC_SHARE = 0.05
_BACKENDS = {"nvlink": "flashinfer_nvlink_one_sided", "deepep": "deepep", "deepep-low-latency": "deepep"}
_RUNNERS_OVER_NVLINK = {"bf16": "flashinfer_cutlass", "nvfp4": "flashinfer_cutlass", "fp8": "deep_gemm"}


def unsupported(service: Service, pool: Pool) -> Iterator[str]:
    name = prefix_of(service, pool)
    if pool.dispatcher == "alltoall":
        yield "serve.dispatcher: it has no alltoall; use allgather, nvlink or a mode of DeepEP"
    if pool.dispatcher == "nvlink" and pool.dp == 1:
        yield f"serve.dispatcher: nvlink needs {name}dp above 1"
    if pool.pp > 1 and service.drafts:
        yield "serve.draft_tokens need serve.pp = 1"
    if pool.dp > 1 and not service.model.experts:
        yield f"{name}dp would share the MLPs of a dense model among its ranks; use {name}replicas"


def notes(service: Service, pool: Pool) -> Iterator[str]:
    if pool.role != "decode" and _chunk_tokens(pool) != pool.max_step_tokens:
        yield f"{prefix_of(service, pool)}max_step_tokens is rounded to whole pages: {_chunk_tokens(pool)}"
    if pool.tp > 1 and pool.dp > 1 and len(service.model.moe_layer_ids) < service.model.layers:
        yield "dense MLPs are split over all of a stage's GPUs, where moesim prices them split by tp"
    if pool.two_batch_overlap:
        yield "two-batch overlap is written for the layers of DeepSeek, Qwen3-MoE and MiMo; others fail at the start"


def needs_placement_file(service: Service, pool: Pool) -> bool:
    return pool.ep > 1 and service.placement_of(pool) not in ("contiguous", BALANCER)


def placement_variable(pool: Pool) -> Expanded:
    return Expanded(f"$PLACEMENTS/{pool.role}.json")


def pool_command(service: Service, pool: Pool) -> Command:
    """What all of the pool's servers share."""
    serve, has_dp = service.serve, pool.dp > 1
    options = [
        ("model-path", MODEL),
        ("dtype", "bfloat16"),
        ("quantization", QUANTIZATIONS.get(str(serve.weights))),
        ("kv-cache-dtype", "fp8_e4m3" if serve.kv_cache == "fp8" else "bf16"),
        ("tp-size", pool.stage_gpus),
        ("attn-dp-size", pool.dp),
        ("ep-size", pool.ep),
        ("pp-size", pool.pp),
        ("enable-dp-lm-head", has_dp),
        ("moe-dense-tp-size", 1 if has_dp and pool.tp == 1 else None),
        ("max-running-requests", launched_batch(service, pool) * pool.dp),
        ("chunked-prefill-size", _chunk_tokens(pool) * pool.dp),
        ("mem-fraction-static", _static_share(service, pool)),
        *_dispatcher_options(service, pool),
        *_placement_options(service, pool),
    ]
    if service.drafts:  # a prefill pool too, which fills the cache of the MTP layer
        options += [
            ("speculative-algorithm", "EAGLE"),
            ("speculative-num-steps", service.drafts),
            ("speculative-eagle-topk", 1),
            ("speculative-num-draft-tokens", service.drafts + 1),
        ]
    if pool.role != "both":
        options += [("disaggregation-mode", pool.role), ("disaggregation-transfer-backend", "mooncake")]
    environment = {}
    if uses_low_latency(pool):
        multiples = ceil(decode_tokens(service, pool) / pool.tp / DEEPEP_TOKEN_MULTIPLE)
        environment["SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK"] = multiples * DEEPEP_TOKEN_MULTIPLE
    if pool.dispatcher == "nvlink":
        most_tokens = max(decode_tokens(service, pool), _chunk_tokens(pool))
        environment["SGLANG_FLASHINFER_NUM_MAX_DISPATCH_TOKENS_PER_RANK"] = most_tokens
    return Command("sglang serve", options, environment)


def _chunk_tokens(pool: Pool) -> int:
    return max(pool.max_step_tokens // PAGE_TOKENS, 1) * PAGE_TOKENS


def _static_share(service: Service, pool: Pool) -> float:
    """Unlike `memory_share`, it leaves out the activations."""
    share = (service.usable_bytes - service.memory(pool).activations_bytes) / (service.topology.memory_gib * GIB)
    return max(floor(1000 * share) / 1000, LEAST_STATIC_SHARE)


def _dispatcher_options(service: Service, pool: Pool) -> Options:
    backend = _BACKENDS.get(pool.dispatcher, "none")
    mode = "normal"
    if uses_low_latency(pool):
        mode = "low_latency" if pool.role == "decode" else "auto"
    return [
        ("moe-a2a-backend", backend if service.model.experts else None),
        ("deepep-mode", mode if backend == "deepep" else None),
        ("moe-runner-backend", pool.dispatcher == "nvlink" and _RUNNERS_OVER_NVLINK[str(service.serve.weights)]),
        ("enable-two-batch-overlap", pool.two_batch_overlap),
    ]


def _placement_options(service: Service, pool: Pool) -> Options:
    return [
        ("ep-num-redundant-experts", pool.redundant_experts or None),
        ("ep-dispatch-algorithm", "dynamic" if pool.redundant_experts else None),  # copies share tokens evenly
        ("enable-eplb", pool.ep > 1 and service.placement_of(pool) == BALANCER),
        ("init-expert-location", needs_placement_file(service, pool) and placement_variable(pool)),
    ]


def server_command(server: Server) -> Command:
    """What is the server's own."""
    options: list[tuple[str, object]] = [("host", server.host), ("port", server.port)]
    if server.nodes > 1:
        address = Expanded(f"{server.leader_host.text}:{server.rendezvous_port}")
        options += [("nnodes", server.nodes), ("node-rank", server.node_rank), ("dist-init-addr", address)]
    if server.pool.role == "prefill":
        options.append(("disaggregation-bootstrap-port", _bootstrap_port(server)))
    return Command("", options)


def _bootstrap_port(server: Server) -> int:
    return server.port + 1


def pools_router_options(leaders: Sequence[Server]) -> Options:
    return [
        ("pd-disaggregation", True),
        *(("prefill", [each.url, _bootstrap_port(each)]) for each in leaders if each.pool.role == "prefill"),
        *(("decode", each.url) for each in leaders if each.pool.role == "decode"),
    ]


def benchmark(load: Load) -> Command:
    """It draws a length between the one that it is given and a share of that."""
    if load.prefix_len:
        lengths = [
            ("dataset-name", "generated-shared-prefix"),
            ("gsp-num-groups", 1),
            ("gsp-prompts-per-group", load.requests),
            ("gsp-system-prompt-len", load.prefix_len),
            ("gsp-question-len", load.input_len - load.prefix_len),
            ("gsp-output-len", load.output_len),
        ]
    else:
        lengths = [
            ("dataset-name", "random-ids"),
            ("tokenize-prompt", True),
            ("random-input-len", round(load.input_len * (1 + load.spread))),
            ("random-output-len", round(load.output_len * (1 + load.spread))),
            ("random-range-ratio", round((1 - load.spread) / (1 + load.spread), 6)),
        ]
    return Command("python3 -m sglang.benchmark.server_traffic", [("backend", "sglang"), *lengths, *load.options])
