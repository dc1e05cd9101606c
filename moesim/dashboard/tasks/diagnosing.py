"""The diagnosis of a visitor's log and profiles."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from moesim.base.errors import InputError
from moesim.base.files import locate
from moesim.base.schema import Positive
from moesim.dashboard.limits import check_size
from moesim.dashboard.tasks.task import Context, OnFiles
from moesim.dashboard.wording import LACKS, naming
from moesim.diagnosis.diagnose import diagnose_inputs
from moesim.diagnosis.inputs import Source, gather
from moesim.diagnosis.result import Diagnosis
from moesim.scenario.overrides import parse_assignments
from moesim.scenario.scenario import Scenario

FROM_SIDEBAR, STEP = "From the sidebar, take", "Step time (s)"
_CONTROLS = {
    r"(give|and) --step SECONDS": rf'\1 its "{STEP}"',
    r"Give it as --topology, with a log, a profile or a scenario": "Upload it in the sidebar, and take the cluster",
    r"Give --topology(, such as --topology \w+)?": f'Choose it in the sidebar, and under "{FROM_SIDEBAR}" the cluster',
    r"Give one with a `plan`, or use simulate.*": "Its benchmarks go to the Validation page.",
    r"Name it as `model:` in one, or use `moesim model`": "Upload it in the sidebar",
    r"Give one scenario or one launch script": f'Keep one under "In use", or under "{FROM_SIDEBAR}" less',
    r"Add its folder": "Add its files",
    r"Give one, or join": 'Keep one under "In use", or join',
    r"`moesim validate`": "the Validation page",
    r"`moesim place`": "the Routing page",
    r"`moesim simulate --assumptions`": "the Plan page",
}
naming_controls = partial(naming, _CONTROLS)


class Diagnose(OnFiles):
    title = "diagnosis"
    is_quick, is_saved = True, False
    step_time_s: Positive | None = None
    changes: str = ""
    """To the scenario, as `topology=h100 gpus=64`."""
    takes: Literal["nothing", "the cluster", "the whole job"] = "nothing"
    """From the open scenario."""

    def depends_on(self, document: Mapping[str, Any]) -> Mapping[str, Any]:
        parts = {"nothing": {}, "the cluster": {"topology": document.get("topology")}, "the whole job": document}
        return parts[self.takes]

    def run(self, scenario: Scenario, context: Context) -> Diagnosis:
        sources: list[Source] = [locate(name, context.folder) for name in self.files]
        if self.takes == "the whole job":
            sources.append(scenario)
        topology = scenario.document["topology"] if self.takes == "the cluster" else None
        try:
            inputs = gather(sources, parse_assignments(self.changes.split(), f'"{LACKS}":'), topology)
            if inputs.scenario:
                check_size(inputs.scenario)
            found = diagnose_inputs(inputs, self.step_time_s)
        except InputError as error:
            raise InputError(naming_controls(str(error))) from None
        return replace(
            found,
            findings=[replace(each, next_step=naming_controls(each.next_step)) for each in found.findings],
            missing=list(map(naming_controls, found.missing)),
            notes=list(map(naming_controls, found.notes)),
        )
