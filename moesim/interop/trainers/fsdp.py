"""FSDP's settings and the device mesh, as Accelerate, the Trainer and Axolotl each spell them."""

from collections.abc import Sequence

from moesim.base.errors import InputError, suggest_name
from moesim.base.schema import Count
from moesim.interop.trainers.config import Config, Origin
from moesim.interop.trainers.settings import Settings

# The ZeRO stage, and whether each node holds its own copy. FSDP1 also numbers them from 1, and FSDP2 has a boolean.
_NAMED = {
    "full_shard": (3, False),
    "shard_grad_op": (2, False),
    "no_shard": (0, False),
    "hybrid_shard": (3, True),
    "hybrid_shard_zero2": (2, True),
}
_STRATEGIES = _NAMED | {str(at + 1): each for at, each in enumerate(_NAMED.values())}
_STRATEGIES |= {"true": _NAMED["full_shard"], "false": _NAMED["shard_grad_op"]}
_OPTIONS = (*_NAMED, "offload", "auto_wrap", "true")


def read_fsdp(config: Config, settings: Settings, switch: Origin, options: Sequence[str] = ()) -> None:
    """`switch` turns FSDP on, and `options` are the words of the Trainer's older `fsdp` argument."""
    settings.state("sharding", "fsdp", switch)
    for option in set(options) - set(_OPTIONS):
        raise InputError(f"{switch}, which is not known. {suggest_name(option, _OPTIONS)}")
    keys = ("sharding_strategy", "reshard_after_forward")
    named = [(_NAMED[option], switch) for option in options if option in _NAMED]
    if strategy := config.choice(_STRATEGIES, *keys):
        named = [(strategy, config.origin(*keys))]
    for (stage, by_node), origin in named:
        settings.state("zero", stage, origin)
        settings.default("shards_by_node", by_node)
    settings.read("offloads_parameters", config, bool, "offload_params", "cpu_offload")
    settings.state("offloads_parameters", "offload" in options or None, switch)
    settings.default("fsdp_version", config.get(Count, "version"))
    if config.is_on("activation_checkpointing"):
        settings.force("checkpoints", True)
    if config.word("auto_wrap_policy") == "no_wrap":
        consequence = "FSDP is priced as gathering layer by layer, so the real job needs far more memory"
        settings.warn(config.origin("auto_wrap_policy"), consequence)


def read_mesh(config: Config, settings: Settings) -> None:
    """Accelerate's `parallelism_config`."""
    for name, key in (("shards", "dp_shard_size"), ("replicas", "dp_replicate_size"), ("tp", "tp_size")):
        settings.read(name, config, Count, key)
    for key, exchange in (("cp_size", "ring"), ("sp_size", "a2a")):
        if (size := config.get(Count, key) or 1) > 1:
            settings.state("cp", size, config.origin(key))
            settings.default("cp_comm", exchange)
