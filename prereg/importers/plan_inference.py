"""Draft a plan and its items file from pilot results: one file, or a directory of logs."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader

from harness.errors import InputError
from prereg import readers
from prereg.importers import column_roles as roles
from prereg.importers import suite_inference as suites
from prereg.importers.command_inference import infer_command, is_placeholder_model
from prereg.importers.expectations import MODEL
from prereg.importers.fingerprints import compute_fingerprints
from prereg.importers.grid_inference import InferredGrid, infer_grid
from prereg.importers.pilot_files import PilotFile, read_pilot_file, serialize_items
from prereg.importers.results_files import FILTER, apply_subtask_options
from prereg.plan.document import PLAN
from prereg.readers.rows import TABLE_KIND
from prereg.study.locks import SubtaskOptions

ITEMS_FILE = "items.jsonl"
PLACEHOLDER_MODELS = ("a", "b")
_REDUCTIONS = {"max": "max", "median": "median", "mode": "majority"}


@dataclass(frozen=True)
class PlanDraft:
    """The plan and the items file by name, and the local files that a drafted command reads."""

    contents: dict[str, bytes]
    command_files: list[Path] = field(default_factory=list)


@dataclass(frozen=True)
class _Comparison:
    """The last of the `levels` of `factor` is tested against the others."""

    factor: str
    levels: list[Any]
    factors: dict[str, list[Any]]
    has_placeholders: bool = False


def infer_plan(
    sources: Sequence[readers.RowSource], is_directory: bool, models: Sequence[str] = ()
) -> PlanDraft:
    """Draft a plan for results like `sources`, with their items as its items.

    Args:
        sources: The opened pilot files.
        is_directory: Whether they are a directory's, whose logs are then bound with `expect`.
        models: The models that a drafted command evaluates. Without them, the run is imported.

    Raises:
        InputError: The files have no measure, or are not one grid of items and levels.
    """
    if other := next((rows for rows in sources if rows.kind != sources[0].kind), None):
        raise InputError(
            f"{sources[0].name} is from {sources[0].kind} and {other.name} from {other.kind}. "
            "Draft from the logs of one tool."
        )
    files = [read_pilot_file(rows) for rows in sources]
    file_levels, subtasks = suites.infer_file_levels(files), suites.infer_subtasks(files)
    files = [_apply_subtask(file, subtasks.get(file.rows.metadata.task or "")) for file in files]
    tables = (
        file.table.assign(**{name: str(level) for name, level in levels.items()})
        for file, levels in zip(files, file_levels, strict=True)
    )
    table, file_factors = pd.concat(tables, ignore_index=True), list(file_levels[0])
    if models and (varied := [name for name in file_factors if name != MODEL]):
        raise InputError(
            f"The logs differ in {varied[0]}, and a drafted command varies only the model. Draft "
            "from the logs of one setting."
        )
    is_bound, is_log = is_directory or bool(models), sources[0].kind != TABLE_KIND
    grid = infer_grid(files, table, file_factors, is_bound)
    comparison = _infer_comparison(sources[0], grid, models, MODEL in file_factors)
    derived = _infer_derivations(sources[0], grid.measures, grid.factors)
    measures = list(dict.fromkeys(derived.get(n, {}).get("measure", n) for n in grid.measures))
    unaveraged = (comparison.factor, FILTER, derived.get(grid.measures[0], {}).get("over"))

    has_final_models = not (comparison.has_placeholders or models)
    expect = suites.infer_expectations(files, file_levels, has_final_models) if is_bound else []
    command = infer_command(sources) if models else None
    plan = _render_plan(
        grid=grid,
        comparison=comparison,
        averaged=[name for name in grid.factors if name not in unaveraged],
        expanded=[FILTER] if FILTER in grid.factors and comparison.factor != FILTER else [],
        measures=measures,
        derived=derived,
        ranges={
            name: scale for name in measures if (scale := roles.infer_range(name, table[name]))
        },
        subtasks=subtasks,
        expect=expect + [{"where": {MODEL: model}, MODEL: model} for model in models],
        command=command,
        seen=_list_seen_results(files, grid.id_columns, measures),
        is_directory=is_directory,
        is_log=is_log,
    )
    contents = {PLAN: plan, ITEMS_FILE: serialize_items(grid.items, is_log)}
    return PlanDraft(contents, command.files if command else [])


def _apply_subtask(file: PilotFile, entry: Mapping[str, Any] | None) -> PilotFile:
    """Return `file` as an import reads it under its `entry` of `subtasks`."""
    if entry is None:
        return file
    options = SubtaskOptions(entry.get("columns", {}), entry.get(FILTER))
    rows = apply_subtask_options(file.rows, options)
    return read_pilot_file(replace(rows, measures=tuple(options.columns) or rows.measures))


def _infer_comparison(
    rows: readers.RowSource, grid: InferredGrid, models: Sequence[str], varies_model: bool
) -> _Comparison:
    """Compare the models, or else the first factor that is not the tool's own."""
    factors = grid.factors | ({MODEL: list(models)} if models else {})
    names = [MODEL] if models or varies_model else [*factors]
    names.sort(key=lambda name: name != roles.find_model_column(factors))
    if name := next((name for name in names if name not in rows.implicit_factors), None):
        return _Comparison(name, factors[name], factors)
    # With no factor, a table's two numeric columns are compared, unless only one is a score.
    is_pair = len(grid.measures) == 2 and rows.kind == TABLE_KIND and not rows.measures
    if is_pair and len({roles.is_named(name, roles.SCORE_WORDS) for name in grid.measures}) == 1:
        sides = sorted(grid.measures, key=lambda n: not roles.is_named(n, roles.BASELINE_WORDS))
        return _Comparison("measure", sides, factors)
    levels = list(PLACEHOLDER_MODELS)
    return _Comparison(MODEL, levels, {MODEL: levels, **factors}, has_placeholders=True)


def _infer_derivations(
    rows: readers.RowSource, measures: Sequence[str], factors: Mapping[str, Any]
) -> dict[str, dict[str, Any]]:
    """Return `derive` for each of `measures` that is the result of an epoch reducer of Inspect.

    The measure of any other reducer is read from the log.
    """
    derived = {}
    for reducer in rows.reducers if "epoch" in factors else ():
        operation: dict[str, Any] = {"reduce": _REDUCTIONS.get(reducer)}
        if match := re.fullmatch(r"(pass_at|at_least)_(\d+)", reducer):
            operation = {match[1]: int(match[2])}
        for name in measures:
            if name.endswith(f"_{reducer}") and all(operation.values()):
                source = name.removesuffix(f"_{reducer}")
                derived[name] = operation | {"measure": source, "over": "epoch"}
    return derived


def _list_seen_results(
    files: Sequence[PilotFile], id_columns: Sequence[str], measures: Sequence[str]
) -> list[str]:
    sources = (file.rows for file in files if not is_placeholder_model(file.rows))
    groups = (compute_fingerprints(rows, id_columns, measures) for rows in sources)
    return list(dict.fromkeys(fingerprint for group in groups for fingerprint in group))


def _render_plan(**values: Any) -> bytes:
    environment = Environment(loader=PackageLoader("prereg.importers", "."), trim_blocks=True)
    environment.filters["yaml"] = lambda value: json.dumps(
        value, ensure_ascii=not json.dumps(value, ensure_ascii=False).isprintable()
    )
    return environment.get_template("draft.yaml.j2").render(**values).encode() + b"\n"
