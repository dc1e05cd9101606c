"""The open deployment as an engine's launch commands."""

from functools import partial

from moesim.base.errors import InputError
from moesim.dashboard.serving_visit import ServingVisit
from moesim.dashboard.views.launch import choose_launcher, show_launch, show_refusal
from moesim.interop.engines.export import EXPORT_ENGINES
from moesim.interop.export import export_launch


def show(visit: ServingVisit) -> None:
    if visit.error:
        return
    engine, allow_oom, row = choose_launcher(visit, visit.scenario.serve.engine, list(EXPORT_ENGINES))
    try:
        launch = visit.derived(
            f"launch {engine} {allow_oom}", partial(export_launch, visit.scenario, engine, allow_oom)
        )
    except InputError as error:
        show_refusal(error)
    else:
        show_launch(launch, row, ())
