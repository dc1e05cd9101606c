"""Values as Python, YAML and JSON print them."""

import re
from collections.abc import Mapping
from typing import Any

Settings = dict[str, Any]

_WORDS = {"none": None, "null": None, "true": True, "false": False}
_DTYPES = {"torch.float32": "fp32", "torch.bfloat16": "bf16", "torch.float16": "fp16", "torch.uint8": "fp8"}
_INTEGER = re.compile(r"-?\d{1,18}|\d{1,3}(?:,\d{3}){2,5}")
_FLOAT = re.compile(r"-?\d{1,18}(?:\.\d*)?(?:[eE][-+]?\d{1,2})?")
_ENUM = re.compile(r"<?(?:AttnBackend|CudaGraph\w+|Fp[48]Recipe|LayerType)\.(\w+)(?:: [^>]*>)?")
_ITEM = re.compile(r"\[[^][]*\]|[^][,\s][^][,]*")
_KEYWORD = re.compile(r"\b(\w{1,80})=([^,()=]*)(?=[,)])")


def parse_value(text: str) -> Any:
    """Enums and dtypes come back as the words that Megatron's flags take."""
    text = text.strip()
    if text.startswith(("[", "(")) and text.endswith(("]", ")")):
        return [parse_value(item) for item in _ITEM.findall(text[1:-1].replace("(", "").replace(")", ""))]
    if enum := _ENUM.fullmatch(text):
        return enum[1]
    if _INTEGER.fullmatch(text):
        return int(text.replace(",", ""))
    if _FLOAT.fullmatch(text):
        return float(text)
    return _WORDS.get(text.lower(), _DTYPES.get(text, text.strip("'\"")))


def keywords(text: str) -> Settings:
    """The fields of a printed dataclass, those of nested ones among them."""
    return {name: parse_value(value) for name, value in _KEYWORD.findall(text)}


def section(settings: Mapping[str, Any], name: str) -> Settings:
    return {key.removeprefix(f"{name}."): value for key, value in settings.items() if key.startswith(f"{name}.")}


def renamed(settings: Mapping[str, Any], names: Mapping[str, str]) -> Settings:
    """Those of `names` that are set, under their new names."""
    return {new: settings[old] for old, new in names.items() if settings.get(old) is not None}


def count(settings: Mapping[str, Any], name: str, default: int = 0) -> int:
    """A positive whole number, or else `default`: another rank's output can land in the middle of a value."""
    value = settings.get(name)
    return value if type(value) is int and value > 0 else default
