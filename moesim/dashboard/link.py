"""A scenario as a URL's parameters, which read as `--set` does: ?model=deepseek-v3&plan.ep=32."""

import hashlib
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlencode

import yaml

from moesim.base.documents import parse_yaml
from moesim.base.schema import field_name
from moesim.dashboard.limits import check_limit
from moesim.scenario.overrides import apply_changes
from moesim.scenario.scenario import ScenarioFile
from moesim.scenario.serving import ServingFile

MAX_LINK_CHARACTERS = 30_000
KEPT = "kept"
MAX_LONG_LINKS = 50
_SECTIONS = {*ScenarioFile.model_fields, *ServingFile.model_fields}
_GIVE_JOB = {"plan.global_batch", "serve.engine"}
_GIVE_MODEL = {"model", "model.base", "model.vocab"}
_GIVE_TOPOLOGY = {"topology", "topology.base", "topology.generation"}


def _typed(value: Any) -> str:
    return yaml.dump([value], Dumper=yaml.CSafeDumper, default_flow_style=True, width=2**20, allow_unicode=True)[1:-2]


def to_link(document: Mapping[str, Any]) -> dict[str, str]:
    parameters: dict[str, str] = {}
    for key, value in document.items():
        section = (
            {f"{key}.{name}": each for name, each in value.items()} if isinstance(value, Mapping) else {key: value}
        )
        parameters |= {name: _typed(each) for name, each in section.items()}
    return parameters


def to_url(document: dict[str, Any], long_links: dict[str, dict[str, Any]]) -> dict[str, str]:
    """Its link. One that is too long to open, as after a calibration on many runs, is kept in `long_links` instead."""
    written = urlencode(parameters := to_link(document))
    if len(written) <= MAX_LINK_CHARACTERS:
        return parameters
    long_links[name := hashlib.sha256(written.encode()).hexdigest()[:16]] = document
    for oldest in list(long_links)[:-MAX_LONG_LINKS]:
        del long_links[oldest]
    return {KEPT: name}


def from_link(parameters: Mapping[str, str], start: Mapping[str, Any]) -> dict[str, Any]:
    """A link with a model, a topology, GPUs and a batch or an engine is a whole scenario; any other changes `start`.

    Parameters of no scenario field, such as those that chat programs add, are passed over.
    """
    check_limit("characters in the link", sum(map(len, (*parameters, *parameters.values()))), MAX_LINK_CHARACTERS)
    section = {name: field_name(name.partition(".")[0]) for name in parameters}
    changes = {name: parse_yaml(text, name) for name, text in parameters.items() if section[name] in _SECTIONS}
    whole = all(names & changes.keys() for names in ({"gpus"}, _GIVE_MODEL, _GIVE_TOPOLOGY, _GIVE_JOB))
    return apply_changes({} if whole else start, changes)
