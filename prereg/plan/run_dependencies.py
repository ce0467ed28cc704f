"""Order the runs that build on other runs, and exclude the items that their fits used."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from harness.errors import InputError, suggest_name
from harness.spec.layout import ITEMS
from harness.spec.models import MAIN
from harness.task_api.task import Task
from ledgers.canonical_json import compute_digest
from prereg.plan.document import Document
from prereg.plan.runs import CompiledRun
from prereg.plan.weights import has_same_name, matches_hashes
from prereg.study.item_identity import match_items
from prereg.study.item_tables import build_design
from prereg.study.locks import Lock, Run, sort_topologically


def resolve_dependencies(
    document: Document,
    compiled_runs: Mapping[str, CompiledRun],
    pilot: bool,
    previous: Lock | None = None,
) -> dict[str, CompiledRun]:
    """Return `compiled_runs` in dependency order, without testing items that a source run fitted.

    A run that is unchanged from the lock `previous`, as are its sources, keeps its locked split.

    Raises:
        InputError: located in `document`, if a dependency is missing, cyclic or incompatible.
    """
    for name, compiled in compiled_runs.items():
        with document.locate_errors("runs", name):
            for other in compiled.run.after:
                if other not in compiled_runs:
                    hint = suggest_name(other, compiled_runs)
                    raise InputError(f'there is no run "{other}". {hint}')
                if compiled.task:
                    compiled.task.check_earlier(other, compiled_runs[other].task)
                    _check_compatible(compiled, compiled.task, other, compiled_runs[other])
    try:
        order = sort_topologically({name: c.run.after for name, c in compiled_runs.items()})
    except ValueError as error:
        raise document.create_error(("runs",), str(error)) from None
    runs: dict[str, CompiledRun] = {}
    for name in order:
        runs[name] = compiled = compiled_runs[name]
        if source_names := compiled.task.get_fit_source_runs() if compiled.task else ():
            sources = {other: runs[other] for other in source_names}
            with document.locate_errors("runs", name):
                fit_items = _get_locked_fit_items(name, compiled.run, sources, previous)
                if fit_items is None:
                    fit_items = _find_fit_items(compiled, sources.values())
            run = replace(compiled.run, fit_items=fit_items)
            design = build_design(run, compiled.design.tables, pilot)
            runs[name] = replace(compiled, run=run, design=design)
    return runs


def _check_compatible(compiled: CompiledRun, task: Task, name: str, source: CompiledRun) -> None:
    """A fit that is reused split by split needs the same items, and adapters the same model."""
    if "fit" in task.settings and name not in task.get_fit_source_runs():
        if compiled.run.set_aside != source.run.set_aside:
            raise InputError(f'it must set aside the same pilot items as the run "{name}".')
    elif task.trains_adapters:
        weights, source_weights = (c.run.models[MAIN].weights for c in (compiled, source))
        are_hashed = weights.files and source_weights.files
        has_same_files = weights.files == source_weights.files or matches_hashes(
            source_weights, weights.files
        )
        if not has_same_name(weights, source_weights) or (are_hashed and not has_same_files):
            raise InputError(f'the run "{name}" trains its adapters on another model.')


def _get_locked_fit_items(
    name: str, run: Run, sources: Mapping[str, CompiledRun], previous: Lock | None
) -> tuple[str, ...] | None:
    if previous is None or name not in previous.runs:
        return None
    fit_items = previous.runs[name].fit_items
    runs = {other: source.run for other, source in sources.items()}
    runs[name] = replace(run, fit_items=fit_items)
    locked_runs = {other: previous.runs.get(other) for other in runs}
    return fit_items if compute_digest(runs) == compute_digest(locked_runs) else None


def _find_fit_items(compiled: CompiledRun, sources: Iterable[CompiledRun]) -> tuple[str, ...]:
    """Return the ids of every cluster of `compiled` that has an item which `sources` fitted on."""
    table, indices = compiled.design.tables[ITEMS], compiled.design.roles["all"]
    fitted_sets = [source.select_items("fit") for source in sources]
    matched = indices[match_items(compiled.select_items("all"), fitted_sets)]
    is_fitted = np.asarray(pc.is_in(table.clusters.take(indices), table.clusters.take(matched)))
    if len(indices) and is_fitted.all():
        raise InputError("every item was used by the fit that it would test. Use other items.")
    return tuple(table.ids.take(indices[is_fitted]).to_pylist())
