"""The scenario's controls, which stand beside every page."""

from moesim.dashboard.controls import control_rows
from moesim.dashboard.sidebar import files, pickers, routing
from moesim.dashboard.sidebar.folds import FOLDED, SOFTWARE, fold
from moesim.dashboard.sidebar.training import change_scenario
from moesim.dashboard.visit import Visit

__all__ = ["FOLDED", "SOFTWARE", "routing", "show"]

USUAL = (
    *("tp pp ep", "schedule dispatcher", "precision framework", "global_batch micro_batch seq_len"),
    *("recompute", "a2a_overlap"),
)


def show(visit: Visit) -> None:
    pickers.show(visit, change_scenario)
    control_rows(visit, "plan", USUAL)
    for title in FOLDED:
        fold(visit, title)
    files.show(visit, change_scenario)
