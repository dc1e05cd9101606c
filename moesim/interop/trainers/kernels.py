"""Hugging Face's names for kernels, as plan fields."""

import re

from moesim.interop.trainers.config import Config
from moesim.interop.trainers.settings import Settings

_ATTENTION = {"eager": "eager", "sdpa": "sdpa", "flex_attention": "flex"}
_FLASH = re.compile(r"flash[-_]att(?:ention|n)[-_]?([234])?")
_EXPERTS = {"eager": "loop", "auto": "grouped", "grouped_mm": "grouped", "deepgemm": "grouped"}


def read_attention(config: Config, settings: Settings, key: str = "attn_implementation") -> None:
    if not (name := config.word(key)):
        return
    kernel = f"flash{flash[1] or 2}" if (flash := _FLASH.search(name)) else _ATTENTION.get(name)
    if not kernel:
        settings.warn(config.origin(key), "It is priced as FlashAttention 2; the real kernel may be faster or slower")
    settings.state("attention_kernel", kernel or "flash2", config.origin(key))


def read_experts(config: Config, settings: Settings, key: str = "experts_implementation") -> None:
    name = config.word(key)
    if "sonicmoe" in name or "scattermoe" in name:
        settings.default("expert_kernel", "fused")
    elif name == "batched_mm":
        consequence = (
            "Grouped GEMMs are priced. It copies weights for each token, so the real job needs far more memory"
        )
        settings.warn(config.origin(key), consequence)
    else:
        settings.default("expert_kernel", config.choice(_EXPERTS, key))


def fuse_as_liger(settings: Settings, *, norm: bool, rope: bool, activation: bool) -> None:
    fused = {"norm": norm, "rope": rope, "activation": activation}
    settings.force("fused", {name for name, is_fused in fused.items() if is_fused})
