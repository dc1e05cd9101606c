"""Families with a mechanism that has no cost model, and that their keys do not give away."""

from moesim.model.families.family import Family, Fields, Keys, UnsupportedMechanism

_MECHANISMS = {
    "diffusion_gemma": "a diffusion decoder that attends in both directions, and to an encoder",
    "doge": "attention under a learned mask, and experts that are looked up by product keys",
    "inkling": "attention with convolutions and a learned bias for each distance",
    "inkling2": "attention with convolutions and a learned bias for each distance",
    "inkling2_loop": "layers that run several times",
    "jetmoe": "a mixture of attention heads",
    "kolibri1_1": "keys shared between layers",
    "openai_privacy_filter": "an encoder",
    "zaya": "convolutions inside attention, and a router that carries a state from layer to layer",
}


def _unsupported(mechanism: str) -> Family:
    def read(keys: Keys, common: Fields) -> Fields:
        raise UnsupportedMechanism(mechanism)

    return Family(read=read)


FAMILIES = {model_type: _unsupported(mechanism) for model_type, mechanism in _MECHANISMS.items()}
