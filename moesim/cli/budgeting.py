"""budget."""

from typing import TYPE_CHECKING

import typer

import moesim
from moesim.cli.common import JsonOption, ScenarioArgument, SetOption, console, print_json, show_footnotes, table
from moesim.cli.reports import AssumptionsOption, show_assumptions
from moesim.search.wording import footnotes

if TYPE_CHECKING:
    from moesim.results.budget import RunBudget


def budget(
    scenario: ScenarioArgument,
    overrides: SetOption = None,
    assumptions: AssumptionsOption = False,
    as_json: JsonOption = False,
) -> None:
    """Budget the whole run: calendar days and money, with failures, spares, a batch ramp and phases."""
    run = moesim.budget(moesim.load(scenario, overrides or ()))
    return print_json(run.to_dict()) if as_json else _show(run, assumptions)


def _show(run: "RunBudget", all_assumptions: bool) -> None:
    from moesim.results.budget_wording import BUDGET_HEADERS, budget_rows, describe_ranges

    marks, caveats = footnotes(part.caveats for part in run.parts)
    *parts, total = budget_rows(run, marks)
    rows = table(*BUDGET_HEADERS)
    for cells in parts:
        rows.add_row(*cells)
    rows.add_row(*total, style="bold")
    console.print(rows)
    console.print(describe_ranges(run.ranges, run.failures), style="bold")
    show_footnotes(caveats)
    show_assumptions(run.assumptions, all_assumptions)


def register(app: typer.Typer) -> None:
    app.command()(budget)
