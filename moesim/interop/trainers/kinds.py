"""Which program a config is for. Its keys tell, and not its name."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from moesim.base.documents import parse_json, parse_yaml
from moesim.base.errors import InputError
from moesim.base.files import read_text
from moesim.base.schema import field_name
from moesim.interop.trainers.config import Config

_TELLING_KEYS = {  # the first kind that matches: TRL's keys are LLaMA-Factory's too
    "Accelerate": {"distributed_type", "compute_environment"},
    "DeepSpeed": {"zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu"},
    "Axolotl": {"base_model", "sequence_len", "sample_packing"},
    "LLaMA-Factory": {"finetuning_type", "cutoff_len", "stage", "lora_target"},
    "TRL": {"model_name_or_path", "per_device_train_batch_size", "dataset_name", "use_peft"},
}
_KEYS_OF_OTHERS = {"train_type", "tuner_type", "sft_type"}
_DATA_SUFFIXES = (".yaml", ".yml", ".json")


def _parse(path: Path, text: str) -> Any:
    is_json = text.lstrip().startswith(("{", "//"))  # so that a comment in it is told as bad JSON
    return (parse_json if is_json else parse_yaml)(text, str(path))


def _kind_of(document: Any) -> str | None:
    if not isinstance(document, Mapping):
        return None
    keys = set(map(field_name, document))
    return next((kind for kind, telling in _TELLING_KEYS.items() if keys & telling), None)


def is_trainer_config(path: Path, text: str) -> bool:
    """Or else a launch script. The suffix counts only where the keys cannot, so that a broken config is told as one."""
    if text.startswith("#!"):
        return False
    try:
        document = _parse(path, text)
    except InputError:
        return path.suffix.lower() in _DATA_SUFFIXES
    return bool(_kind_of(document)) or (path.suffix.lower() in _DATA_SUFFIXES and not isinstance(document, str))


def read_keys(path: Path) -> Mapping[Any, Any]:
    if not isinstance(document := _parse(path, read_text(path)), Mapping):
        raise InputError(f"{path} {'is empty' if document is None else 'holds no keys'}. It needs `key: value` lines.")
    return document


def read_config(path: Path) -> tuple[str, Config]:
    document = read_keys(path)
    if foreign := sorted(_KEYS_OF_OTHERS.intersection(map(field_name, document))):
        raise InputError(
            f"{path} has the key {foreign[0]}, so it is for another trainer, such as ms-swift, whose defaults moesim "
            "does not know. Write a scenario for it by hand."
        )
    if kind := _kind_of(document):
        return kind, Config(path, document)
    if "plan" in document:
        raise InputError(f"{path} is a scenario already. Give it to `moesim simulate`.")
    raise InputError(
        f"{path} has none of the keys of {', '.join(_TELLING_KEYS)}. Give one of their configs, or a Megatron script."
    )
