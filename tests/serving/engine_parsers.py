"""Reads commands as SGLang or vLLM does: `python engine_parsers.py ENGINE COMMANDS.json RESULTS.json`.

The engine's own code parses, resolves and checks them, for a small config on a pretended B200. Nothing is served. It is
a program of its own, so that the stand-ins for kernels and web servers reach no other test.
"""

import abc
import argparse
import base64
import json
import os
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from unittest import mock

ABSENT = {
    "sglang": (
        "aiohttp datasets fastapi meteorjson openai orjson sentencepiece torchvision triton uvloop zmq sglang.kernels "
        "sglang.srt.layers.quantization sglang.srt.mem_cache.memory_pool sglang.srt.utils.hf_transformers_patches "
        "sglang_router.sglang_router_rs"
    ),
    "vllm": (
        "aiohttp blake3 cachetools cbor2 cloudpickle compressed_tensors cpuinfo einops fastapi llguidance openai "
        "openai_harmony partial_json_parser prometheus_client torchvision uvloop xgrammar zmq vllm._custom_ops "
        "vllm.vllm_flash_attn"
    ),
}


def stand_in(_, name):
    if name.startswith(("__", "_abc")):
        raise AttributeError(name)
    return AnyClass(name, (Anything,), {})


class AnyClass(abc.ABCMeta):
    __getattr__ = stand_in

    def __getitem__(cls, _):
        return cls

    def __iter__(cls):
        return iter(())


class Anything(metaclass=AnyClass):
    __getattr__ = stand_in

    def __init__(self, *_, **__):
        pass

    def __init_subclass__(cls, **_):
        pass

    def __call__(self, *arguments, **_):
        return arguments[0] if len(arguments) == 1 and callable(arguments[0]) else self  # as a decorator

    def __iter__(self):
        return iter(())

    @classmethod
    def __get_pydantic_core_schema__(cls, *_):
        return {"type": "any"}


class AnyModule(ModuleType):
    __getattr__, __version__ = stand_in, "99.0.0"


class AbsentModules:
    def __init__(self, names):
        self.prefixes = tuple(f"{name}." for name in names.split())

    def find_spec(self, name, *_):
        return ModuleSpec(name, self, is_package=True) if f"{name}.".startswith(self.prefixes) else None

    def create_module(self, spec):
        return AnyModule(spec.name)

    def exec_module(self, module):
        pass


def parser_of(add_arguments, kind=argparse.ArgumentParser):
    parser = kind(allow_abbrev=False)
    add_arguments(parser)
    return parser


def router_reader(router_args):
    parser = parser_of(router_args.add_cli_args)

    def read(words):
        args = router_args.from_cli_args(parser.parse_args(words))
        args._validate_router_args()
        return {"both": args.worker_urls, "prefill": args.prefill_urls, "decode": args.decode_urls}

    return read


def sglang_readers():
    from sglang.srt.layers import quantization

    quantization.QUANTIZATION_METHODS = {}  # each imports kernels; the parser has its own list of their names
    from sglang.benchmark.traffic_args import TrafficArgs
    from sglang.srt.arg_groups.choices import QUANTIZATION_CHOICES
    from sglang.srt.runtime_context import override_platform
    from sglang.srt.server_args import ServerArgs
    from sglang_router.router_args import RouterArgs

    method = mock.Mock(override_quantization_method=lambda _, given: given)
    quantization.QUANTIZATION_METHODS.update(dict.fromkeys(QUANTIZATION_CHOICES, method))
    facts = dict.fromkeys(("is_cuda", "is_sm100", "is_sm100_or_sm110", "is_blackwell", "has_flashinfer"), True)
    override_platform(**facts, device_sm=100, device_capability=(10, 0)).__enter__()
    servers, benchmarks = parser_of(ServerArgs.add_cli_args), parser_of(TrafficArgs.add_cli_args)

    def server(words):
        args = ServerArgs.from_cli_args(servers.parse_args([*words, "--device", "cuda"]))
        args.resolve_once()
        args.check_server_args()
        got = argparse.Namespace(**args.resolved_dict())
        dispatcher = got.moe_a2a_backend + (f"/{got.deepep_mode}" if got.moe_a2a_backend == "deepep" else "")
        return {
            "degrees": [
                got.tp_size // got.attn_dp_size,
                got.attn_dp_size,
                got.ep_size,
                got.tp_size // got.ep_size,
                got.pp_size,
            ],
            "role": got.disaggregation_mode.replace("null", "both"),
            "nodes": [got.node_rank, got.nnodes],
            "max_batch": got.max_running_requests // got.attn_dp_size,
            "max_step_tokens": got.chunked_prefill_size,
            "drafts": (got.speculative_num_draft_tokens or 1) - 1,
            "redundant_experts": got.ep_num_redundant_experts,
            "rebalances": got.enable_eplb,
            "two_batch_overlap": got.enable_two_batch_overlap,
            "dispatcher": dispatcher,
            "fp8_cache": got.kv_cache_dtype.startswith("fp8"),
            "url": f"http://{got.host}:{got.port}",
            "bootstrap_port": got.disaggregation_bootstrap_port,
        }

    def benchmark(words):
        args = TrafficArgs.from_cli_args(benchmarks.parse_args(words))
        lengths = [each * (1 + args.random_range_ratio) / 2 for each in (args.random_input_len, args.random_output_len)]
        if args.dataset_name == "generated-shared-prefix":
            lengths = [args.gsp_system_prompt_len + args.gsp_question_len, args.gsp_output_len]
        return load_of(args, lengths)

    return {
        "sglang serve": server,
        "python3 -m sglang_router.launch_router": router_reader(RouterArgs),
        "python3 -m sglang.benchmark.server_traffic": benchmark,
    }


def load_of(args, lengths):
    return {"lengths": lengths, "requests": args.num_prompts, "users": args.max_concurrency, "rate": args.request_rate}


def pretend_vllm_has_a_gpu():
    import torch
    import vllm.platforms
    from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum

    class B200(Platform):
        _enum, device_type, device_name, dispatch_key = PlatformEnum.CUDA, "cuda", "cuda", "CUDA"

    answers = {"get_device_capability": DeviceCapability(10, 0), "get_device_total_memory": 180 * 2**30}
    answers |= {"get_device_name": "B200", "device_count": 8, "supports_eplb": True, "import_kernels": None}
    for name, answer in answers.items():
        setattr(B200, name, mock.Mock(return_value=answer))
    vllm.platforms._current_platform = B200()

    from vllm.model_executor.models.registry import ModelRegistry
    from vllm.utils import flashinfer

    flashinfer.has_flashinfer_nvlink_one_sided = lambda: True

    class Decoder(torch.nn.Module):  # the real one imports kernels
        supports_pp = True

        def __init__(self, vllm_config, prefix=""): ...
        def embed_input_ids(self, input_ids): ...
        def forward(self, input_ids, positions, intermediate_tensors=None): ...
        def compute_logits(self, hidden_states): ...
        def make_empty_intermediate_tensors(self): ...

    for architecture in ("DeepseekV3ForCausalLM", "DeepSeekMTPModel"):
        ModelRegistry.register_model(architecture, Decoder)


def vllm_readers():
    pretend_vllm_has_a_gpu()
    from vllm.benchmarks.serve import add_cli_args
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser
    from vllm_router.router_args import RouterArgs

    servers, benchmarks = (parser_of(add, FlexibleArgumentParser) for add in (make_arg_parser, add_cli_args))

    def server(words):
        args = servers.parse_args(words)
        args.model = args.model_tag
        config = AsyncEngineArgs.from_cli_args(args).create_engine_config(headless=args.headless)
        parallel, transfer = config.parallel_config, config.kv_transfer_config
        tp, dp = parallel.tensor_parallel_size, parallel.data_parallel_size
        ep = tp * dp if parallel.enable_expert_parallel else 1
        return {
            "degrees": [tp, dp, ep, tp * dp // ep, parallel.pipeline_parallel_size],
            "role": {"kv_producer": "prefill", "kv_consumer": "decode"}[transfer.kv_role] if transfer else "both",
            "nodes": [parallel.node_rank, parallel.nnodes],
            "max_batch": config.scheduler_config.max_num_seqs,
            "max_step_tokens": config.scheduler_config.max_num_batched_tokens,
            "drafts": config.num_speculative_tokens,
            "redundant_experts": parallel.eplb_config.num_redundant_experts,
            "rebalances": parallel.enable_eplb and parallel.eplb_config.rebalance,
            "two_batch_overlap": parallel.enable_dbo,
            "dispatcher": parallel.all2all_backend,
            "fp8_cache": config.cache_config.cache_dtype.startswith("fp8"),
            "url": None if args.headless else f"http://{args.host}:{args.port}",
            "bootstrap_port": None,
        }

    def benchmark(words):
        args = benchmarks.parse_args(words)
        return load_of(args, [args.random_prefix_len + args.random_input_len, args.random_output_len])

    return {"vllm serve": server, "vllm-router": router_reader(RouterArgs), "vllm bench serve": benchmark}


def read(readers, command):
    words = command["words"]
    program = next(each.split() for each in readers if words[: len(each.split())] == each.split())
    try:
        with mock.patch.dict(os.environ, command["environment"]):
            return readers[" ".join(program)](words[len(program) :])
    except (Exception, SystemExit) as error:
        return {"error": f"{error!r} in {' '.join(words)}"}


if __name__ == "__main__":
    engine, commands, results = sys.argv[1:]
    sys.meta_path.insert(0, AbsentModules(ABSENT[engine]))
    sys.modules["pybase64"] = base64
    readers = sglang_readers() if engine == "sglang" else vllm_readers()
    Path(results).write_text(json.dumps([read(readers, each) for each in json.loads(Path(commands).read_text())]))
