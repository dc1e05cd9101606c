"""Checks that a trace is of a given model, and names its rows after that model's layers."""

from dataclasses import replace

import numpy as np

from moesim.base.errors import InputError
from moesim.model.architecture import Model
from moesim.routing.trace import Trace

ADAPT_ADVICE = "Use a trace of this model, or set routing.adapt=true to apply its skew to this one."
LEAST_CHANCE = 1e-6


def fit_to_model(trace: Trace, model: Model) -> Trace:
    """The trace with the model's number of experts and `layer_ids` among its MoE layers."""
    if not model.experts:
        raise InputError(f"{model.name} has no experts, so the trace {trace.name} cannot be of it. Name an MoE model.")
    layer_ids = _layers_of(trace, model)
    clashes = []
    if not (experts_agree := _experts_agree(trace, model)):
        held = f"{trace.experts} experts" if trace.experts_stated else f"expert ids up to {trace.experts - 1}"
        clashes.append(f"{held} against {model.experts} experts")
    if trace.top_k not in (None, model.top_k):
        clashes.append(f"top-{trace.top_k} against top-{model.top_k}")
    if layer_ids is None:
        moe = model.moe_layer_ids
        named = f" ({trace.layer_ids[0]} to {trace.layer_ids[-1]})" if trace.layer_ids else ""
        clashes.append(f"{trace.layers} MoE layers{named} against {len(moe)} ({moe[0]} to {moe[-1]})")
    if clashes:
        advice = ADAPT_ADVICE
        if len(clashes) == 1 and not experts_agree:
            advice += _experts_advice(trace, model)
        raise InputError(f"{trace.name} is not a trace of {model.name}: it has {', and '.join(clashes)}. {advice}")
    whole = layer_ids == model.moe_layer_ids
    if not whole and (empty := sorted(set(trace.dense_layers) & set(model.moe_layer_ids))):
        raise InputError(
            f"{trace.name} holds no routing in {len(empty)} of the {len(model.moe_layer_ids)} MoE layers of "
            f"{model.name}, from layer {empty[0]}. Record every pipeline stage, or set routing.adapt=true to spread "
            "the other layers over the model."
        )
    notes = trace.notes
    if trace.layer_ids not in (None, layer_ids):
        notes += (f"The layers of {trace.name} were taken as the MoE layers of {model.name}, in order.",)
    if trace.experts < model.experts:
        notes += (f"No token of {trace.name} chooses experts {trace.experts} to {model.experts - 1}.",)
    return replace(
        trace,
        counts=np.pad(trace.counts, ((0, 0), (0, 0), (0, model.experts - trace.experts))),
        layer_ids=layer_ids,
        top_k=model.top_k,
        experts_stated=True,
        decoder_layers=model.layers if whole else trace.decoder_layers,
        dense_layers=(),
        notes=notes,
    )


def _experts_agree(trace: Trace, model: Model) -> bool:
    if trace.experts_stated or trace.experts >= model.experts:
        return trace.experts == model.experts
    # Ids are arbitrary, so even a collapsed router uses high ones in some layer. This is the chance that all the
    # experts in use have low ids.
    return (trace.experts / model.experts) ** int(trace.counts.any(0).sum()) > LEAST_CHANCE


def _experts_advice(trace: Trace, model: Model) -> str:
    if trace.experts > model.experts:
        return " If its ids are physical slots, translate them with `trace convert --slot-map`."
    if not trace.experts_stated:
        return f" If the other experts really got no token, say so with `trace convert --experts {model.experts}`."
    return ""


def _layers_of(trace: Trace, model: Model) -> tuple[int, ...] | None:
    moe, stated = model.moe_layer_ids, trace.layer_ids
    if trace.layers == len(moe) and stated in (None, moe, tuple(range(len(moe))), tuple(range(1, len(moe) + 1))):
        return moe
    same_depth = trace.decoder_layers in (None, model.layers, model.layers + model.mtp_layers)
    return stated if stated and same_depth and set(stated) <= set(moe) else None
