"""`sweep`: simulates every combination of values of some scenario fields."""

import hashlib
import json
import os
import re
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any

from moesim.base import units
from moesim.base.documents import parse_yaml
from moesim.base.errors import InputError
from moesim.base.files import is_confined, shipped
from moesim.results.simulate import simulate
from moesim.routing.placement import Placement
from moesim.scenario.either import AnyScenario, as_any_scenario
from moesim.scenario.overrides import dotted_name
from moesim.scenario.scenario import Scenario, ScenarioFile, require_field
from moesim.scenario.written import Source
from moesim.search.either import refuse_option
from moesim.search.plans import best_plan, opened_degrees
from moesim.search.sweep_file import FIGURES, SWITCHES, TEXTS, Row, SweepFile, flat
from moesim.search.sweep_kind import SweepKind
from moesim.search.wording import describe_changes, describe_plan
from moesim.search.workers import run_locally, run_on_dask

if TYPE_CHECKING:
    import pandas as pd

FORMAT_VERSION = 1
MAX_POINTS = 100_000
SAVE_EVERY_S = 5.0
SHARE_SPENT_SAVING = 0.05
_WITHOUT_FORMULAS = ("_data", "accuracy", "cli", "dashboard", "interop", "measure", "placement")

Progress = Callable[[int, int], None]
"""Called with the work done and the work in all."""
Axes = dict[str, list[Any]]


@dataclass(frozen=True)
class Sweep:
    fields: list[str]
    rows: list[Row]
    """One for each point, the last field changing fastest. A point that cannot run has an `error` and no figures."""
    resumed: int
    """Rows that were read from the output file."""
    figures: tuple[str, ...] = FIGURES
    """The columns between the fields and the texts."""

    def table(self) -> "pd.DataFrame":
        import pandas as pd

        kinds = {name: "boolean" if name in SWITCHES else "float64" for name in self.figures}
        return pd.DataFrame(map(flat, self.rows), columns=["point", *self.fields, *self.figures, *TEXTS]).astype(kinds)

    def to_dict(self) -> dict[str, Any]:
        return {"fields": self.fields, "rows": self.rows, "resumed": self.resumed}


class SweepInterrupted(KeyboardInterrupt):
    def __init__(self, finished: Sweep) -> None:
        super().__init__(f"{len(finished.rows):,} rows are in this exception's `finished`")
        self.finished = finished


# YAML would take the brackets of Slurm's node[1-4,7] for a list.
_QUOTED_OR_HOSTS = re.compile(r"""'[^']*'|"[^"]*"|([\w.-]{1,100}(?:\[[0-9,-]+\][\w.-]*)+)""")


def parse_axes(assignments: Iterable[str]) -> Axes:
    """`plan.ep=8,16,32`, each as a field and its values."""
    axes: Axes = {}
    for assignment in assignments:
        name, _, values = (part.strip() for part in assignment.partition("="))
        if not name or not values:
            raise InputError(f"--vary {assignment!r} needs a field and values, as in --vary plan.ep=8,16,32.")
        if name in axes:
            raise InputError(f"{name} is varied twice. List its values once, with commas between them.")
        values = _QUOTED_OR_HOSTS.sub(lambda found: f'"{found[1]}"' if found[1] else found[0], values)
        parsed = parse_yaml(f"[{values}]", f"--vary {name}")
        wrapped = len(parsed) == 1 and isinstance(parsed[0], list)
        axes[name] = parsed[0] if wrapped else parsed
    return axes


def sweep(
    scenario: AnyScenario | Source,
    vary: Mapping[str, Iterable[Any]],
    *,
    search: bool = False,
    also_search: Iterable[str] = (),
    ttft_ms: float | None = None,
    tpot_ms: float | None = None,
    p99: bool = False,
    output: str | Path | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    dask: Any = None,
    progress: Progress | None = None,
) -> Sweep:
    """`vary` maps dotted fields to values: `{"plan.ep": [8, 16]}`. With `search`, each point gets its best plan.

    `also_search` names degrees that a search would hold at 1, as `ep` under `transformers`. `ttft_ms`, `tpot_ms`
    and `p99` are the limits of a serving scenario's search.
    `output` (.csv or .parquet) is saved as rows finish and on Ctrl-C, and the same call resumes from it. `dask` is a
    scheduler's address or a Client.
    """
    base, limits = as_any_scenario(scenario), {"ttft_ms": ttft_ms, "tpot_ms": tpot_ms, "p99": p99}
    kind = _kind_of(base, search, also_search, limits)
    axes = _checked_axes(vary, kind)
    if dask is not None and workers is not None:
        raise InputError("workers counts local processes, and Dask has its own. Give only one of them.")
    points = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
    inputs = _input_files(base, axes)
    identify = partial(_identity, base, axes, kind.settings, inputs)
    file = SweepFile(Path(output), identify(), len(points), inputs, overwrite, kind.figures) if output else None
    outcomes = file.outcomes() if file else {}
    resumed, shown = len(outcomes), {name: _shown(values) for name, values in axes.items()}
    labels = [dict(zip(axes, values, strict=True)) for values in product(*shown.values())]

    def rows() -> list[Row]:
        return [{"point": at, **labels[at], **outcomes[at]} for at in sorted(outcomes)]

    run, jobs = partial(_run_point, base, kind), [each for each in enumerate(points) if each[0] not in outcomes]
    results = run_locally(run, jobs, workers) if dask is None else run_on_dask(run, jobs, dask, identify)
    save_at_s = time.monotonic() + SAVE_EVERY_S
    try:
        with closing(results):
            for at, outcome in results:
                outcomes[at] = outcome
                if file and not file.is_stream and (start_s := time.monotonic()) > save_at_s:
                    file.save(rows())
                    save_at_s = start_s + max(SAVE_EVERY_S, (time.monotonic() - start_s) / SHARE_SPENT_SAVING)
                if progress:
                    progress(len(outcomes), len(points))
    except KeyboardInterrupt:
        raise SweepInterrupted(Sweep(list(axes), rows(), resumed, kind.figures)) from None
    finally:
        if file:
            file.save(rows())
    return Sweep(list(axes), rows(), resumed, kind.figures)


def _kind_of(base: AnyScenario, search: bool, also_search: Iterable[str], limits: dict[str, Any]) -> SweepKind:
    if not isinstance(base, Scenario):
        from moesim.search.serving.sweeps import serving_sweep

        return serving_sweep(base, search, list(also_search), **limits)
    for name in (name for name, value in limits.items() if value is not None and value is not False):
        raise refuse_option(name, serves=False)
    also = opened_degrees(base, also_search)
    settings = [base.plan.given(), base.train_tokens, base.budget.given(), search, also]
    return SweepKind(ScenarioFile, FIGURES, "plan.ep=8,16,32", settings, partial(_trained_row, search, also))


def _checked_axes(vary: Mapping[str, Iterable[Any]], kind: SweepKind) -> Axes:
    axes: Axes = {}
    for written, values in vary.items():
        require_field(name := dotted_name(written), kind.file)
        if name in axes:
            raise InputError(f"{name} is varied twice. List its values once.")
        if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
            raise InputError(f"{name} needs a list of values to sweep, such as [8, 16].")
        axes[name] = [_plain(value) for _, value in zip(range(MAX_POINTS + 1), values, strict=False)]
    if not axes or not all(axes.values()):
        raise InputError(f"there is nothing to sweep. Name a field and its values, as in --vary {kind.example}.")
    if prod(map(len, axes.values())) > MAX_POINTS:
        raise InputError(f"the sweep is over the limit of {MAX_POINTS:,} points. Use fewer values, or split it.")
    return axes


def _plain(value: Any) -> Any:
    """NumPy's numbers as Python's, and paths as text."""
    return value.tolist() if hasattr(value, "tolist") else str(value) if isinstance(value, Path) else value


def _shown(values: list[Any]) -> list[Any]:
    """A column holds one type, so values that are not all numbers or all switches become text."""
    numbers = all(type(value) in (int, float) and abs(value) < 2**63 for value in values)
    if numbers or all(type(value) is bool for value in values):
        return values
    return [json.dumps(value, default=str) if isinstance(value, Mapping) else units.setting(value) for value in values]


def _input_files(base: AnyScenario, axes: Axes) -> list[Path]:
    """Those of the scenario and those that swept values name."""
    files = base.input_files()
    for name, values in axes.items():
        for value in values:
            if isinstance(value, str | Mapping):
                # Alone, a value may clash with the rest of the scenario though some points take it.
                if isinstance(value, str) and not is_confined() and os.path.isfile(value):
                    files.append(Path(value).absolute())
                with suppress(InputError):
                    files += base.override({name: value}).input_files()
    return list(dict.fromkeys(files))


@cache
def _program_files() -> list[Path]:
    """moesim's formulas, constants and presets."""
    package = Path(__file__).parents[1]
    sources = [path for path in sorted(package.rglob("*")) if path.suffix in (".py", ".yaml")]
    files = [path for path in sources if path.relative_to(package).parts[0] not in _WITHOUT_FORMULAS]
    return files + sorted(shipped("topologies").glob("*.yaml"))


@cache
def _program_digest() -> bytes:
    """So that rows from two versions are never mixed."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in _program_files())).digest()


def _identity(base: AnyScenario, axes: Axes, settings: list[Any], inputs: list[Path]) -> str:
    digest = hashlib.sha256(_program_digest())
    resolved = [base.model.model_dump(), base.topology.model_dump(), base.routing.model_dump()]
    placements = [
        each.slots.tolist() if isinstance(each, Placement) else each
        for each in (base.placement, getattr(base, "prefill_placement", None))
    ]
    outlasting = sorted(item for item in base.overrides.items() if item[0].partition(".")[0] in axes)
    job = [resolved, outlasting, base.gpus, placements, axes, settings]
    digest.update(json.dumps(job, default=str).encode())
    for path in inputs:
        if path != base.path and path not in _program_files():  # a preset is read, and so listed, only at first use
            with suppress(OSError), path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return f"v{FORMAT_VERSION}-{digest.hexdigest()[:16]}"


def _run_point(base: AnyScenario, kind: SweepKind, job: tuple[int, dict[str, Any]]) -> tuple[int, Row]:
    at, changes = job
    try:
        return at, kind.row_of(base.override(changes))
    except InputError as error:
        texts: Row = {"simulated_plan": "", "error": " ".join(str(error).split()), "caveats": []}
        return at, dict.fromkeys(kind.figures) | texts


def _trained_row(search: bool, also: list[str], scenario: Scenario) -> Row:
    best = best_plan(scenario, also) if search else None
    result = best.result if best else simulate(scenario)
    figures = vars(result) | dict(zip(FIGURES[1:3], result.step_time_interval_s, strict=True))
    row: Row = {name: bool(figures[name]) if name == "fits" else float(figures[name]) for name in FIGURES}
    needs = [f"fits only with {describe_changes(best.changes)}"] if best and best.changes else []
    return row | {"simulated_plan": describe_plan(result.plan), "error": "", "caveats": needs + result.caveats}
