"""Checks of the items files and levels that apply only to what is not yet locked."""

from collections.abc import Iterator, Mapping

import pyarrow.compute as pc

from harness.errors import InputError
from harness.spec.items import Table
from prereg import readers
from prereg.analysis.columns import Columns
from prereg.plan.document import Document
from prereg.study.item_tables import check_table_layout
from prereg.study.locks import Family, Lock, ValueFilter, to_tuple

_TOTAL_LABELS = ("total", "totals", "grand total")


def check_new_items(
    document: Document,
    lock: Lock,
    previous: Lock | None,
    columns: Mapping[str, Columns],
    copies: Mapping[str, bytes],
) -> None:
    """Check the tables, factors and families of `lock` that differ from `previous`.

    Args:
        columns: The columns of each run.
        copies: The content of each data file, by its path in the record.

    Raises:
        InputError: An items file has an ambiguous layout or a totals row, or two clusters or
            levels differ only in letter case, so that one group would count as two.
    """
    for name, run in lock.runs.items():
        previous_run = previous.runs.get(name) if previous else None
        with document.locate_errors("runs", name):
            if previous_run is None or previous_run.tables != run.tables:
                for file in run.tables.values():
                    fields = run.fields if file is run.items else {}
                    check_table_layout(file, copies[file.stored], fields)
                _check_last_item(columns[name].table)
                for attribute in () if run.items.sources else run.items.cluster:
                    _check_attribute(columns[name], attribute, None)
            if run.imported and (previous_run is None or previous_run.stages != run.stages):
                for factor, levels in run.stages[0].grid.factors.items():
                    readers.check_letter_case(levels, f'the factor "{factor}"')
    for name, family in lock.families.items():
        if previous is None or previous.families.get(name) != family:
            selected_levels: dict[tuple[str, str], set[str] | None] = {}
            for run_name, attribute, level in _iter_groupings(family):
                selected = selected_levels.setdefault((run_name, attribute), set())
                if level is None:
                    selected_levels[run_name, attribute] = None
                elif selected is not None:
                    selected.add(level.casefold())
            with document.locate_errors("families", name):
                for (run_name, attribute), selected in selected_levels.items():
                    _check_attribute(columns[run_name], attribute, selected)


def _check_last_item(table: Table) -> None:
    for label in (table.ids[-1].as_py(), table.columns.column(0)[-1].as_py()):
        if str(label).strip(" :").casefold() in _TOTAL_LABELS:
            raise InputError(
                f'{table.file}: the last row, "{label}", seems to be a totals row. Delete it, or '
                "move it up if it is an item."
            )


def _iter_groupings(family: Family) -> Iterator[tuple[str, str, str | None]]:
    """Yield (run, column, level) for each grouping of rows. The level is None for all levels."""
    for cell in family.cells:
        for source in cell.sources:
            for run in source.runs:
                yield from ((run, name, None) for name in (*cell.cluster, *cell.statistic_per))
                for name, selector in source.where.items():
                    named = selector.excluded if isinstance(selector, ValueFilter) else selector
                    levels = to_tuple(named)
                    yield from ((run, name, level) for level in levels if isinstance(level, str))


def _check_attribute(columns: Columns, name: str, selected_levels: set[str] | None) -> None:
    """Check the values of `name`, or only those whose casefolded form is in `selected_levels`."""
    values = readers.find_column(columns.table.columns, name)
    is_id = columns.run.items.id == (name,)
    if values is None or is_id or name in (*columns.factors, *columns.design.measures):
        return
    texts = pc.unique(readers.to_texts(values, f'"{name}"')).drop_null().to_pylist()
    if selected_levels is not None:
        texts = [text for text in texts if text.casefold() in selected_levels]
    readers.check_letter_case(texts, f'{columns.table.file}: the column "{name}"')
