"""The configs of DeepSpeed, Accelerate, TRL, Axolotl and LLaMA-Factory, as a scenario."""

from moesim.interop.trainers.importing import import_configs
from moesim.interop.trainers.kinds import is_trainer_config

__all__ = ["import_configs", "is_trainer_config"]
