"""Spells a model's pattern out into the parts of each layer."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import cycle
from typing import TYPE_CHECKING, Any, NamedTuple

from moesim.model.layers.attention import GroupedAttention
from moesim.model.layers.latent_attention import LatentAttention
from moesim.model.layers.mlp import Mlp
from moesim.model.layers.moe import Moe
from moesim.model.layers.part import Heads, Part
from moesim.model.layers.sparse_attention import SparseLatentAttention
from moesim.model.pattern import expand

if TYPE_CHECKING:
    from moesim.model.architecture import Model

OWN_PARTS = ("attention", "mlp", "moe")
"""Those that the model's own fields describe."""
Layer = tuple[Part, ...]


class Structure(NamedTuple):
    layers: tuple[Layer, ...]
    mtp_layer: Layer
    parts: tuple[tuple[str, Part], ...]
    """Those in use, by name. The model's own attention may be there with a window and without."""
    moe_layer_ids: tuple[int, ...]
    head_counts: tuple[Heads, ...]
    modules: frozenset[str]
    index_borrowers: frozenset[int]
    """Layers from which on the next sparse attention reuses an earlier indexer's choice. MTP follows the last layer."""


@lru_cache(maxsize=256)
def structure_of(model: "Model") -> Structure:
    routes = set(range(model.dense_layers, model.layers, model.moe_every)).difference(model.dense_layer_ids)
    made: dict[tuple[str, int], Part] = {}

    def layer(names: tuple[str, ...], window: int, has_experts: bool) -> Layer:
        """Where a layer has no experts, `moe` stands for the dense MLP."""
        named = ["mlp" if name == "moe" and not has_experts else name for name in names]
        keys = [(name, window if name == "attention" else 0) for name in named]
        made.update({key: _part(model, *key) for key in keys if key not in made})
        return tuple(made[key] for key in keys)

    each = enumerate(zip(cycle(expand(model.pattern)), model.layer_windows))
    layers = tuple(layer(names, window, bool(model.experts) and at in routes) for at, (names, window) in each)
    own_mtp = model.mtp_pattern and model.mtp_layers
    mtp = layer(expand(model.mtp_pattern)[0], 0, bool(model.experts)) if own_mtp else layers[-1]
    return Structure(
        layers=layers,
        mtp_layer=mtp,
        parts=tuple((name, part) for (name, _), part in made.items()),
        moe_layer_ids=tuple(at for at, parts in enumerate(layers) if parts[-1].kind == "moe"),
        head_counts=tuple(dict.fromkeys(heads for part in made.values() for heads in part.head_counts())),
        modules=frozenset(module for part in made.values() for module in part.modules),
        index_borrowers=frozenset(_index_borrowers(layers + (mtp,) * model.mtp_layers)),
    )


def _index_borrowers(layers: tuple[Layer, ...]) -> Iterator[int]:
    borrows = False
    for at in reversed(range(len(layers))):
        if sparse := [part for part in layers[at] if isinstance(part, SparseLatentAttention)]:
            borrows = not sparse[0].index_heads
        if borrows:
            yield at


def _part(model: "Model", name: str, window: int) -> Part:
    if name not in OWN_PARTS:
        return dict(model.parts)[name].model_copy(update={"hidden": model.hidden})
    if name == "mlp":
        return Mlp.model_construct(hidden=model.hidden, width=model.dense_width, gated=model.gated)
    kind: type[Part] = Moe if name == "moe" else LatentAttention if model.kv_lora_rank else GroupedAttention
    own = {"shared_width": model.shared_total_width, "window": window} | ({} if window else {"window_kind": "sliding"})
    sizes: dict[str, Any] = {key: value for key, value in (model.__dict__ | own).items() if key in kind.model_fields}
    return kind.model_construct(**sizes)
