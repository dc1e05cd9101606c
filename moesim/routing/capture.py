"""Records the experts that a PyTorch model's routers really choose. No text or token id is kept."""

import inspect
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moesim.base.errors import InputError, suggest_name
from moesim.base.files import read_text
from moesim.routing.formats import check_trace_output, write_trace
from moesim.routing.formats.cleaning import Progress, clean
from moesim.routing.formats.json_files import json_lines
from moesim.routing.formats.recording import Recording, Stream
from moesim.routing.trace import Trace

try:
    import torch
except ImportError:
    raise InputError("capturing needs PyTorch. Install it with: pip install torch transformers") from None

MAX_TEXT_BYTES = 2**26
_DEPTH_KEYS = ("num_layers", "num_hidden_layers")  # LongCat has both, and the second counts its attentions
DTYPES = ("auto", "float32", "bfloat16", "float16")


def _ids_in(values: Any) -> torch.Tensor | None:
    """The [tokens, k] ids, or Megatron's [tokens, experts] map of them, among a call's arguments or results."""
    for value in values if isinstance(values, tuple | list) else (values,):
        if not isinstance(value, torch.Tensor) or value.is_floating_point() or value.ndim < 2:
            continue
        value = value.flatten(0, -2)
        if value.dtype != torch.bool:
            return value
        chosen, ids = value.to(torch.int8).topk(int(value.sum(1).max()))
        return ids.masked_fill(chosen == 0, -1)
    return None


def _text_config(model: torch.nn.Module) -> Any:
    config: Any = getattr(model, "config", None)
    return config.get_text_config() if hasattr(config, "get_text_config") else config


def _find_routers(model: torch.nn.Module) -> dict[str, tuple[Any, Any]]:
    """By name, each router and the experts beside it."""
    found = {}
    for name, block in model.named_modules():
        children = dict(block.named_children())
        key = next((key for key in ("router", "gate") if key in children), None)
        if re.search(r"\bvis(ion|ual)", name):  # only images pass there
            continue
        if key and ("experts" in children or re.search("Router|Gating", type(children[key]).__name__)):
            found[f"{name}.{key}".lstrip(".")] = (children[key], children.get("experts"))
    return {name: pair for name, pair in found.items() if not any(name.startswith(f"{outer}.") for outer in found)}


class RoutingRecorder:
    """What `record_routing` yields."""

    def __init__(self, model: torch.nn.Module, routers: Sequence[torch.nn.Module] | None, experts: int | None) -> None:
        self._model = model
        self._routers = _find_routers(model)
        if routers is not None:
            self._routers = {name: (each, None) for name, each in model.named_modules() if each in list(routers)}
        if not self._routers:
            raise InputError(
                f"{type(model).__name__} has no MoE router that moesim knows. Use an MoE model, or pass "
                "routers=[...]: its modules that return the chosen expert ids."
            )
        self._config = _text_config(model)
        router, routed = next(iter(self._routers.values()))
        holders = [routed, router, self._config]
        sizes = (getattr(each, key, None) for each in holders for key in ("num_experts", "n_routed_experts"))
        self._experts = experts or next((size for size in sizes if isinstance(size, int)), None)
        self._calls: dict[str, list[NDArray[np.int16]]] = {name: [] for name in self._routers}
        self._seq_lens: list[int] = []
        self._batch: tuple[torch.nn.Module, torch.Tensor] | None = None
        self._undecided: str | None = None

    def _attach(self, hooks: ExitStack) -> None:
        for name, (router, experts) in self._routers.items():
            hooks.enter_context(router.register_forward_hook(partial(self._routed, name)))
            if experts is not None:
                hooks.enter_context(
                    experts.register_forward_pre_hook(partial(self._dispatched, name), with_kwargs=True)
                )
        for module in self._model.modules():
            if {"input_ids", "attention_mask"} <= inspect.signature(module.forward).parameters.keys():
                hooks.enter_context(module.register_forward_pre_hook(self._entered, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(self._left, always_call=True))

    def _entered(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = dict(zip(inspect.signature(module.forward).parameters, args, strict=False)) | kwargs
        tokens = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
        if self._batch or tokens is None or tokens.ndim < 2 or _in_backward():
            return
        mask = given.get("attention_mask")
        if not isinstance(mask, torch.Tensor) or mask.ndim != 2:
            mask = torch.ones(tokens.shape[:2])
        real = mask[:, -tokens.shape[1] :].cpu() != 0  # with a cache, the mask also covers earlier tokens
        self._batch = (module, real.flatten())
        self._seq_lens += real.sum(1).tolist()

    def _left(self, module: torch.nn.Module, *_: Any) -> None:
        if self._batch and self._batch[0] is module:
            self._batch = None

    def _routed(self, name: str, router: Any, _: Any, output: Any) -> None:
        ids = _ids_in(output)
        if ids is None and type(router).__name__ == "Llama4Router":  # its scores are zero for all but the chosen
            ids = output[0].topk(router.top_k).indices
        self._undecided = name if ids is None else None
        self._keep(name, ids)

    def _dispatched(self, name: str, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Some routers return only logits, and the block chooses."""
        if self._undecided == name:
            self._keep(name, _ids_in([*args, *kwargs.values()]))

    def _keep(self, name: str, ids: torch.Tensor | None) -> None:
        if ids is None or _in_backward():
            return
        ids = ids.to("cpu", torch.int16, copy=True)
        if self._batch and len(ids) == len(self._batch[1]):
            ids = ids[self._batch[1]]
        elif self._batch and not self._batch[1].all() and len(ids) != self._batch[1].sum():
            raise InputError(
                f"{name} routed {len(ids):,} of a padded batch's {len(self._batch[1]):,} tokens, so the padding "
                "cannot be told apart. Record batches without padding."
            )
        self._calls[name].append(ids.numpy())

    def trace(self, name: str = "recorded") -> Trace:
        """Of everything recorded so far."""
        if silent := [router for router, calls in self._calls.items() if not calls]:
            raise InputError(
                f"{silent[0]} gave no expert ids. Run the model inside the block, without CUDA graphs, or pass "
                "routers=[...]: the modules that return the chosen ids."
            )
        by_router = {router: np.concatenate(calls) for router, calls in self._calls.items()}
        # A hash router looks its experts up in a table, which holds zeros until a checkpoint fills it.
        blank = [router for router, ids in by_router.items() if ids.shape[1] > 1 and not ids.any()]
        if len(blank) < len(by_router):
            by_router = {router: ids for router, ids in by_router.items() if router not in blank}
        layers = list(by_router.values())
        if len(shapes := {ids.shape for ids in layers}) > 1:
            raise InputError(f"the routers gave ids of shapes {sorted(shapes)}. Pass routers=[...] that are alike.")
        numbered = [int(match[1]) for router in by_router if (match := re.search(r"(?:^|\.)(\d+)\.", router + "."))]
        ids, top_k = np.stack(layers, axis=1), None
        if self._experts and (zero := getattr(self._config, "zero_expert_num", 0)):
            ids[ids >= self._experts] = -1  # these compute nothing, and no token travels to them
            top_k = max(round(ids.shape[2] * self._experts / (self._experts + zero)), 1)
        recording = Recording(
            ids=Stream.of(ids),
            top_k=top_k,
            layer_ids=tuple(numbered) if len(set(numbered)) == len(layers) else None,
            experts=self._experts,
            seq_lens=np.array(self._seq_lens) if sum(self._seq_lens) == len(layers[0]) else None,
            decoder_layers=next(filter(None, (getattr(self._config, key, None) for key in _DEPTH_KEYS)), None),
        )
        if blank:
            recording = recording.noting(f"Left out, as their tables name only expert 0: {', '.join(blank)}.")
        return clean(name, recording, model=None, drop_repeats=False)


def _in_backward() -> bool:
    """Activation checkpointing runs the routers again there."""
    return torch._C._current_graph_task_id() != -1


@contextmanager
def record_routing(
    model: torch.nn.Module,
    path: str | Path | None = None,
    routers: Sequence[torch.nn.Module] | None = None,
    experts: int | None = None,
) -> Iterator[RoutingRecorder]:
    """Record every forward pass inside the block, and write the trace to `path` at its end.

    Under torch.distributed each rank writes its own file, `NAME_rank3.npz` for `NAME.npz`. `routers` and `experts` are
    for models whose routers, or number of experts, are not found by name.
    """
    target = None if path is None else Path(path).expanduser()
    if target and torch.distributed.is_available() and torch.distributed.is_initialized():
        target = target.with_name(f"{target.stem}_rank{torch.distributed.get_rank()}{target.suffix or '.npz'}")
    if target:
        check_trace_output(target)
    recorder = RoutingRecorder(model, routers, experts)
    with ExitStack() as hooks:
        recorder._attach(hooks)
        yield recorder
    if target:
        write_trace(recorder.trace(), target)


def _documents(text: str | Path | Sequence[str]) -> list[str]:
    if not isinstance(text, str | Path):
        documents: list[Any] = list(text)
    else:
        path = Path(text).expanduser()
        documents = [read_text(path, MAX_TEXT_BYTES)]
        if path.suffix.lower() == ".jsonl":
            documents = [record.get("text") if isinstance(record, dict) else None for record in json_lines(path)]
            if not all(isinstance(document, str) for document in documents):
                raise InputError(f'{path}: every line must be an object with a "text". Correct it, or give plain text.')
    if not (documents := [document for document in documents if document.strip()]):
        raise InputError("text: it is empty. Give text like that which the model trains on.")
    return documents


def _load(name: str, device: str | None, dtype: str) -> tuple[Any, Any]:
    try:
        import transformers
    except ImportError:
        raise InputError("capturing needs transformers. Install it with: pip install torch transformers") from None
    if dtype not in DTYPES:
        raise InputError(f"dtype: {dtype!r} is not known. {suggest_name(dtype, DTYPES)}")
    try:
        place = torch.empty(0, device=device or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError, ImportError):
        raise InputError(f"device: {device!r} is not available here. Use cpu, or a GPU such as cuda:0.") from None
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        sees_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        has_text_class = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        loader: Any = transformers.AutoModelForCausalLM
        if sees_images and not has_text_class:
            loader = transformers.AutoModelForImageTextToText
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        model = loader.from_pretrained(name, dtype=dtype, trust_remote_code=False, use_safetensors=True)
        return torch.nn.Module.to(model, place), tokenizer
    except (OSError, ValueError, ImportError, torch.OutOfMemoryError) as error:
        raise InputError(
            f"model: {name} could not be loaded ({str(error).strip().splitlines()[0][:200]}). Give a Hugging Face id "
            "or a folder, with safetensors weights and a tokenizer, that fits on one device and needs no remote code."
        ) from None


def capture_trace(
    model: str | Path,
    text: str | Path | Sequence[str],
    *,
    seq_len: int = 4096,
    max_tokens: int | None = None,
    device: str | None = None,
    dtype: str = "auto",
    progress: Progress | None = None,
) -> Trace:
    """Run a Hugging Face model, by id or folder, over a text file or a list of documents.

    A .jsonl file holds one document a line, under "text". Documents are cut into sequences of at most `seq_len`.
    """
    for option, value in (("seq_len", seq_len), ("max_tokens", max_tokens)):
        if value is not None and value < 1:
            raise InputError(f"{option} = {value}. Give 1 or more.")
    documents = _documents(text)
    network, tokenizer = _load(os.path.expanduser(model), device, dtype.lower())
    seq_len = min(seq_len, getattr(_text_config(network), "max_position_embeddings", seq_len))
    sequences, total = [], 0
    for document in documents:
        tokens = tokenizer(document, verbose=False, truncation=bool(max_tokens), max_length=max_tokens)["input_ids"]
        tokens = tokens[: max_tokens and max_tokens - total]
        sequences += [tokens[start : start + seq_len] for start in range(0, len(tokens), seq_len)]
        total += len(tokens)
        if total == max_tokens:
            break
    if not total:
        raise InputError(f"model: the tokenizer of {model} gave no tokens. Check that its files are in the folder.")
    done = 0.0

    def advance(*_: Any) -> None:  # at each layer, since one sequence can take minutes on a CPU
        nonlocal done
        done += len(sequence) / len(routers)
        if progress:
            progress(round(done), total)

    routers = _find_routers(network)
    for router, _ in routers.values():
        router.register_forward_hook(advance)
    with torch.inference_mode(), record_routing(network) as recorder:
        for sequence in sequences:
            network.base_model(input_ids=torch.tensor([sequence], device=network.device), use_cache=False)
    return recorder.trace(Path(model).name)
