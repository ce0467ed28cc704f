"""Compile a plan's families: expand their tests into cells, and summarise each cell."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from harness.errors import InputError, suggest_name
from harness.spec.layout import Level
from ledgers.canonical_json import encode_canonical_json
from prereg.analysis.columns import Columns
from prereg.analysis.families import CellResult, adjust_p_values
from prereg.plan.cells import Expansion
from prereg.plan.document import Document
from prereg.plan.feasibility import summarize_cell
from prereg.study.locks import MAX_CELLS, Cell, Family, RowSource, Term, to_tuple

# The keys of a test that replace or weight the levels of a factor.
_REPLACING_KEYS = ("minus", "over", "against", "contrast", "statistic_per")


@dataclass(frozen=True)
class CompiledFamily:
    """A `family`, the index in it of each cell in the plan's `order`, and each cell's summary."""

    family: Family
    order: tuple[int, ...]
    summaries: list[CellResult]


def compile_families(
    document: Document, specs: Mapping[str, Any], columns: Mapping[str, Columns]
) -> dict[str, CompiledFamily]:
    """Compile `specs`, the `families` key of `document`, on the runs in `columns`.

    Raises:
        InputError: a test is invalid, or the plan has more than MAX_CELLS cells.
    """
    expansions: dict[str, list[Expansion]] = defaultdict(list)
    cell_count = 0
    for name, spec in specs.items():
        with document.locate_errors("families", name, "run"):
            for run in to_tuple(spec["run"]):
                if run not in columns:
                    raise InputError(f'there is no run "{run}". {suggest_name(run, columns)}')
        runs = {run: columns[run] for run in to_tuple(spec["run"])}
        for index, test in enumerate(spec["tests"]):
            expansions[name].append(expansion := Expansion(test, spec.get("cluster"), runs))
            with document.locate_errors("families", name, "tests", index):
                if (cell_count := cell_count + expansion.count_cells()) > MAX_CELLS:
                    raise InputError(
                        f"with this test the plan has {cell_count:,} cells, and the limit is "
                        f"{MAX_CELLS:,}. Expand fewer levels."
                    )
    return {name: _compile_family(document, name, specs[name], expansions[name]) for name in specs}


def _compile_family(
    document: Document, name: str, spec: Any, expansions: list[Expansion]
) -> CompiledFamily:
    within = to_tuple(spec["correct_within"])
    family = Family(spec["alpha"], spec["correction"], within, int(spec["resamples"]), ())
    cells: dict[bytes, tuple[Cell, CellResult]] = {}
    for index, expansion in enumerate(expansions):
        with document.locate_errors("families", name, "tests", index):
            for cell, summary in _iter_summarized_cells(name, family, expansion):
                if (key := encode_canonical_json([cell.test, cell.at])) in cells:
                    raise InputError(f'the family has two tests named "{cell.test}". Rename one.')
                if missing := [factor for factor in within if cell.get_level(factor) is None]:
                    raise InputError(
                        f'its cells have no level of "{missing[0]}" to correct within.'
                    )
                cells[key] = cell, summary
    if not cells:
        raise document.create_error(("families", name), "its tests expand to no cell.")
    # The cells are sorted, so that the order of keys in `for_each` changes no digest.
    indices = {key: index for index, key in enumerate(sorted(cells))}
    family = replace(family, cells=tuple(cells[key][0] for key in indices))
    summaries = adjust_p_values(family, [cells[key][1] for key in indices])
    return CompiledFamily(family, tuple(indices[key] for key in cells), summaries)


def _iter_summarized_cells(
    name: str, family: Family, expansion: Expansion
) -> Iterator[tuple[Cell, CellResult]]:
    """Yield the cells of a test. Those that differ only in interchangeable levels are copies."""
    levels, runs = expansion.for_each_levels, expansion.runs
    attributes = _list_interchangeable_attributes(expansion)
    copied = [key for key in levels if key in attributes or _is_interchangeable(key, expansion)]
    prototypes: dict[tuple[int, ...], list[Cell]] = {}
    summaries: dict[tuple[int, ...], CellResult] = {}
    for combination in product(*map(enumerate, levels.values())):
        selected = dict(zip(levels, combination, strict=True))
        at = {key: level for key, (_, level) in selected.items()}
        indices = tuple(index for key, (index, _) in selected.items() if key not in copied)
        if indices not in prototypes:
            prototypes[indices] = list(expansion.iter_cells(at))
        for minus_index, prototype in enumerate(prototypes[indices]):
            cell = _copy_cell(prototype, {key: at[key] for key in copied})
            design = (*indices, minus_index, *(_count_items(cell, runs) if attributes else ()))
            if design not in summaries:
                summaries[design] = summarize_cell(name, family, cell, runs)
            yield cell, replace(summaries[design], at=cell.at)


def _list_interchangeable_attributes(expansion: Expansion) -> list[str]:
    """Return the attributes in `for_each`, if they change only the counts of a cell's items."""
    test, (columns, *other_runs) = expansion.test, expansion.runs.values()
    replaced = {name for key in _REPLACING_KEYS for name in _list_names(test.get(key, ()))}
    has_subsets = columns.run.labelled or "corrected_by" in test or "fit_where" in test
    if other_runs or has_subsets or not replaced <= columns.factors:
        return []
    return [key for key in expansion.for_each_levels if key == "item" or columns.is_attribute(key)]


def _list_names(value: Any) -> tuple[str, ...]:
    return tuple(value) if isinstance(value, dict) else to_tuple(value)


def _count_items(cell: Cell, runs: Mapping[str, Columns]) -> tuple[int, ...]:
    """Return the number of items in `cell`, then the number of clusters in each margin."""
    source = cell.terms[0].source
    columns = runs[source.runs[0]]
    stages = columns.find_stages(columns.list_columns_read(cell, source))
    items = columns.select_items(stages, source.where)
    return len(items), *(len(np.unique(columns.get_codes(key)[items])) for key in cell.cluster)


def _is_interchangeable(factor: str, expansion: Expansion) -> bool:
    """Return whether every level of `factor` gives the test's cells the same design."""
    if any(factor in _list_names(expansion.test.get(key, ())) for key in _REPLACING_KEYS):
        return False
    runs = expansion.runs.values()
    grids = [
        stage.grid
        for columns in runs
        for stage in columns.design.stages.values()
        if factor in stage.grid.factors
    ]
    return all(factor in columns.factors for columns in runs) and all(
        len(grid.blocks) == 1 and grid.factors[factor] == grids[0].factors[factor] for grid in grids
    )


def _copy_cell(cell: Cell, levels: dict[str, Level]) -> Cell:
    def copy_source(source: RowSource) -> RowSource:
        where = {name: levels.get(name, selector) for name, selector in source.where.items()}
        return RowSource(source.runs, where, source.measure, source.against)

    terms = tuple(
        Term(term.weight, copy_source(term.source), term.over and copy_source(term.over))
        for term in cell.terms
    )
    return replace(cell, at=cell.at | levels, terms=terms)
