"""An optimizer's name as plan fields."""

import re

from moesim.interop.trainers.config import Config
from moesim.interop.trainers.settings import Settings

_ADAMS = re.compile(r"(paged_|fused|cpu|deepspeedcpu|optimi_|ao_|adopt_|stable_|flash_)?adam[wc]?(_\w+)?")
_SMALLER = re.compile(r"adafactor|sgd|lion|galore|apollo|lomo|rmsprop|adagrad|came|dion|sinkgd|4bit")


def optimizer_of(config: Config, settings: Settings, key: str) -> dict[str, str]:
    """`moments` is `own` where they take the weights' precision."""
    name = config.word(key) or "adamw"
    if _SMALLER.search(name):
        settings.warn(
            config.origin(key), "It is priced as Adam, whose state is larger, so the real job needs less memory"
        )
    elif not (_ADAMS.fullmatch(name) or name.startswith("muon")):
        settings.warn(config.origin(key), "It is priced as Adam; the real state and update may be larger or smaller")
    elif name.startswith("paged"):
        settings.warn(config.origin(key), "Paging is left out: a job that seems not to fit may run, but slowly")
    moments = "int8" if re.search("[48]bit|fp8", name) else "fp32" if "32bit" in name else "own"
    return {"optimizer": "muon" if name.startswith("muon") else "adam", "moments": moments}


def read_optimizer(config: Config, settings: Settings, key: str) -> None:
    for name, value in optimizer_of(config, settings, key).items():
        settings.default(name, value)
