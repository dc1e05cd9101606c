"""The `routed_experts` that SGLang and vLLM return with a response."""

import base64
import binascii
from collections.abc import Iterable, Iterator
from io import BytesIO
from typing import Any

import numpy as np

from moesim.base.errors import InputError
from moesim.routing.formats.numpy_files import NPY_MAGIC, open_array
from moesim.routing.formats.recording import Hints, Recording, Stream, whole_numbers
from moesim.routing.trace import Ids

_WRAPPERS = ("meta_info", "choices", "sglext", "sgl_ext", "outputs", "response", "body")


def _holders(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, list):
        for each in value:
            yield from _holders(each)
    elif isinstance(value, dict):
        if "routed_experts" in value:
            yield value
        for key in _WRAPPERS:
            yield from _holders(value.get(key))


def is_response(record: Any) -> bool:
    return isinstance(record, dict) and (
        isinstance(record.get("routed_experts"), str) or any(key in record for key in _WRAPPERS)
    )


def from_responses(responses: Iterable[Any], hints: Hints) -> Recording:
    sequences, empty = [], 0
    for response in responses:
        found = [_decode(holder, hints) for holder in _holders(response) if holder["routed_experts"]]
        sequences += found
        empty += not found
    if not sequences:
        raise InputError(
            "no response holds routed_experts. Start the server with --enable-return-routed-experts, and with SGLang "
            "also send return_routed_experts."
        )
    return Recording(
        ids=Stream.of(*sequences),
        seq_lens=np.array([len(ids) for ids in sequences]),
        notes=(f"{empty:,} responses without routed experts were left out.",) if empty else (),
    )


def _decode(holder: dict[str, Any], hints: Hints) -> Ids:
    value = holder["routed_experts"]
    if isinstance(value, str):
        try:
            data = base64.b64decode(value, validate=True)
        except binascii.Error:
            raise InputError("routed_experts is not whole base64. Save the response unchanged.") from None
        if data.startswith(NPY_MAGIC):
            value = open_array(lambda: BytesIO(data), len(data))
        else:
            value = _headerless(data, holder, hints)
    ids = whole_numbers(value.load() if isinstance(value, Stream) else value, "routed_experts")
    if ids.ndim != 3:
        raise InputError(f"routed_experts has shape {ids.shape}, not [tokens, layers, k]. Save it unchanged.")
    return ids.astype(np.int16) if ids.itemsize > 2 and np.abs(ids).max(initial=0) < 2**15 else ids


def _headerless(data: bytes, holder: dict[str, Any], hints: Hints) -> Ids:
    if not (model := hints.model):
        raise InputError("SGLang's routed_experts does not say how many layers and experts a token has. Give --model.")
    tokens, rest = divmod(len(data), 4 * model.layers * max(model.top_k, 1))
    # The last sampled token is never routed, and a prefix may have been skipped.
    if rest or tokens > holder.get("prompt_tokens", tokens) + holder.get("completion_tokens", tokens):
        raise InputError(
            f"routed_experts holds {len(data) // 4:,} ids, which is not {model.layers} layers x top-{model.top_k} for "
            f"each token, as {model.name} would give. Name the model that served it."
        )
    return np.frombuffer(data, "<i4").reshape(tokens, model.layers, model.top_k)
