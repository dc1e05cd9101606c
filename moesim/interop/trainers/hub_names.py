"""The presets that Hugging Face ids stand for. An unknown publisher or suffix may mean another model."""

import re
from typing import NamedTuple

_REPUBLISHERS = ("unsloth", "axolotl-ai-co")
_PRESETS = {  # by publisher, then by the repository's name without its suffixes
    "openai": {"gpt-oss-20b": "gpt-oss-20b", "gpt-oss-120b": "gpt-oss-120b"},
    "qwen": {
        **{f"qwen3-{size}": f"qwen3-{size}" for size in ("4b", "8b", "14b", "32b", "30b-a3b", "235b-a22b")},
        **{f"qwen2.5-{size}": f"qwen2.5-{size}" for size in ("7b", "14b", "32b")},
        **{name: name for name in ("qwen1.5-moe-a2.7b", "qwen2-57b-a14b", "qwen3-next-80b-a3b")},
        "qwen3-coder-30b-a3b": "qwen3-30b-a3b",
        "qwen3-coder-480b-a35b": "qwen3-coder-480b",
    },
    "mistralai": {
        "mixtral-8x7b-v0.1": "mixtral-8x7b",
        "mixtral-8x7b-instruct-v0.1": "mixtral-8x7b",
        "mixtral-8x22b-v0.1": "mixtral-8x22b",  # the instruct model has a larger vocabulary
    },
    "mistral-community": {"mixtral-8x22b-v0.1": "mixtral-8x22b"},
    "deepseek-ai": {
        **{name: name for name in ("deepseek-moe-16b", "deepseek-v2-lite", "deepseek-v2", "deepseek-v3")},
        **dict.fromkeys(("deepseek-v3-0324", "deepseek-v3.1", "deepseek-r1", "deepseek-r1-0528"), "deepseek-v3"),
    },
    "moonshotai": {"kimi-k2": "kimi-k2", "moonlight-16b-a3b": "moonlight-16b-a3b"},
    "zai-org": {"glm-4.5-air": "glm-4.5-air", "glm-4.7": "glm-4.7"},
    "allenai": {"olmoe-1b-7b-0924": "olmoe-1b-7b", "olmoe-1b-7b-0125": "olmoe-1b-7b"},
    "meta-llama": {
        **{f"{name}-{size}": f"llama3-{size}" for name in ("meta-llama-3", "llama-3.1") for size in ("8b", "70b")},
        "llama-3.1-405b": "llama3-405b",
        "llama-3.3-70b": "llama3-70b",
    },
}
_FORMS = {"bf16": "bf16", "dequantized": "bf16", "fp8": "fp8", "bnb-4bit": "int4", "gptq-int4": "int4", "awq": "int4"}
_NAME = re.compile(rf"(.+?)(?:-(?:base|instruct|chat|thinking))?(?:-2507)?(?:-({'|'.join(_FORMS)}))?")


class Checkpoint(NamedTuple):
    preset: str | None
    form: str | None
    """Of its weights, if they are known to be quantised."""


def checkpoint_of(hub_id: str) -> Checkpoint:
    publisher, _, repository = hub_id.lower().partition("/")
    if not (name := _NAME.fullmatch(repository)):
        return Checkpoint(None, None)
    tables = _PRESETS.values() if publisher in _REPUBLISHERS else [_PRESETS.get(publisher, {})]
    preset = next((table[name[1]] for table in tables if name[1] in table), None)
    released = {"gpt-oss-20b": "mxfp4", "gpt-oss-120b": "mxfp4", "deepseek-v3": "fp8", "kimi-k2": "fp8"}
    form = _FORMS[name[2]] if name[2] else released.get(preset or "")
    return Checkpoint(preset, None if form == "bf16" else form)
