"""Finds a model by preset name, path or Hugging Face id, and derives one model from another."""

import os
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import Field

from moesim.base.documents import read_document
from moesim.base.errors import InputError, divisors, suggest_name, suggest_number
from moesim.base.files import is_confined, locate
from moesim.base.schema import Count, Record, parse, tidy_keys
from moesim.model.architecture import ATTENTION_ONLY, Model
from moesim.model.families.read import model_from_config
from moesim.model.pattern import NAME

ModelSource = Model | str | Path | Mapping[str, Any]
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class Upcycle(Record):
    experts: Count = Field(description="Copies of each dense MLP.")
    top_k: Count = Field(2, description="Copies that each token is routed to.")


class Derivation(Record):
    upcycle: Upcycle | None = Field(None, description="Turns a dense model into an MoE: `{experts: 8, top_k: 2}`.")
    split_experts: Count = Field(1, description="Splits each expert m ways, and routes to m times as many.")


@cache
def _presets() -> dict[str, dict[str, Any]]:
    return read_document(Path(__file__).with_name("presets.yaml"))


def model_presets() -> list[str]:
    return sorted(_presets())


@cache
def _preset(name: str) -> Model:
    return load_model({**_presets()[name], "name": name})


def load_model(source: ModelSource, folder: Path = Path()) -> Model:
    """A preset, a config.json or its folder, a Hugging Face id, or `{base: ..., field: value}`."""
    if isinstance(source, Model):
        return source
    if isinstance(source, Mapping):
        return _derive(tidy_keys(source), folder)
    if not isinstance(source, str | Path) or not (text := str(source).strip()):
        raise InputError(f"model: {source!r} is not a model. Give a preset, a config.json or a Hugging Face id.")
    if text.lower() in _presets():
        return _preset(text.lower())
    path = locate(text, folder)
    if os.path.exists(path):
        path = path / "config.json" if path.is_dir() else path
        return model_from_config(
            read_document(path), path.resolve().parent.name if path.stem == "config" else path.stem
        )
    if path.suffix.lower() == ".json" or text.startswith((".", "/", "~")):
        raise InputError(f"model: there is no file {path}. Paths are relative to the file that names them.")
    if _HUB_ID.fullmatch(text):
        if is_confined():
            raise InputError(f"model: {text} is not fetched from Hugging Face here. Upload its config.json.")
        return model_from_config(read_document(_download_config(text)), text)
    raise InputError(f"model: {text!r} is neither a preset nor a file. {suggest_name(text, model_presets())}")


def _download_config(hub_id: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(hub_id, "config.json"))
    except Exception as error:  # the client raises many unrelated kinds
        raise InputError(
            f"model: {hub_id} is not a local path, and its config.json could not be fetched from Hugging Face "
            f"({type(error).__name__}). Check the id, log in if the model is gated, or give the file's path."
        ) from None


def _derive(changes: dict[str, Any], folder: Path) -> Model:
    steps = parse(Derivation, {key: changes.pop(key, None) for key in Derivation.model_fields}, "model")
    for key in changes.keys() - {"base", *Model.model_fields}:
        known = ["base", *Derivation.model_fields, *Model.model_fields]
        raise InputError(f"model: unknown key {key!r}. {suggest_name(key, known)}")
    fields = dict(load_model(changes.pop("base"), folder).__dict__) if "base" in changes else {}
    if fields and (changes or steps.given()):
        fields["name"] += " (modified)"
    if "pattern" in changes and fields:  # the base's parts stay only where they are still in use
        named = re.findall(NAME, f"{changes['pattern']} {(fields | changes)['mtp_pattern']}".lower())
        fields["parts"] = tuple(each for each in fields["parts"] if each[0] in named)
        if "attention" not in named:
            fields = {name: value for name, value in fields.items() if name not in ATTENTION_ONLY}
    if isinstance(changes.get("parts"), Mapping):
        changes["parts"] = _changed_parts(dict(fields.get("parts", ())), tidy_keys(changes["parts"]))
    if steps.upcycle:
        if fields.get("experts"):
            raise InputError("model.upcycle: the base already has experts. Use a dense base, or split_experts.")
        fields |= {**steps.upcycle.__dict__, "expert_width": (fields | changes).get("dense_width")}
        for name in fields.keys() & {"pattern", "mtp_pattern"}:
            fields[name] = tuple(re.sub(r"\bmlp(?=\*|$)", "moe", layer) for layer in fields[name])
    return _split_experts(parse(Model, fields | changes, "model"), steps.split_experts)


def _changed_parts(parts: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """A change that gives no `kind` alters some sizes of the base's part."""
    for name, change in changes.items():
        if name in parts and isinstance(change, Mapping) and "kind" not in tidy_keys(change):
            change = {"kind": parts[name].kind, **parts[name].given(), **tidy_keys(change)}
        parts[name] = change
    return parts


def _split_experts(model: Model, ways: int) -> Model:
    if ways == 1:
        return model
    if not model.experts:
        raise InputError("model.split_experts: the model has no experts. Upcycle it too.")
    if model.expert_width % ways:
        raise InputError(
            f"model.split_experts = {ways} does not divide expert_width = {model.expert_width}. "
            + suggest_number(ways, divisors(model.expert_width))
        )
    return model.replace(
        experts=model.experts * ways,
        top_k=model.top_k * ways,
        expert_width=model.expert_width // ways,
        shared_experts=model.shared_experts * (1 if model.shared_width else ways),
    )
