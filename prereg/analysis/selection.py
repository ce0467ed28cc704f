"""Select the rows of a cell, and apply its filters and its policy for missing values."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow.compute as pc

from harness.errors import InputError
from harness.spec.layout import Indices, StageLayout
from prereg.analysis.columns import Columns, Mask, build_value_mask
from prereg.analysis.references import read_reference_values
from prereg.study.locks import Cell, RowSource, Selection
from stats.sample import Floats

type Imputer = Callable[[int, SelectedRows, str], Floats | float]
"""Returns replacements for a column's missing values, given the source's index and its rows."""


class UndefinedError(InputError):
    """The rows give a cell no value. This is an error before the lock, and a reason after it."""


@dataclass(frozen=True, eq=False)
class SelectedRows:
    """The rows that one source selects in one run.

    items:      indices into the run's own item table
    indices:    the same items as indices into `CellSelection.items`
    conditions: indices into the stage's grid
    values:     items x conditions for each column that the cell reads
    keep:       the rows that pass the filters and have their values
    """

    run: str
    columns: Columns
    stage: StageLayout
    items: Indices
    indices: Indices
    conditions: Indices
    values: Mapping[str, Floats]
    keep: Mask

    def filter_rows(self, at: Selection) -> SelectedRows:
        """Return the rows that match `at`. Rows that lack a factor match every level of it."""
        columns = self.columns
        names = {*self.stage.grid.factors, *self.values, "item"}
        where = {name: at[name] for name in at if name in names or columns.is_attribute(name)}
        matching = columns.select_conditions(self.stage, where, self.conditions)
        keep = self.keep[:, matching] & (at.get("run", self.run) == self.run)
        for name, selector in where.items():
            if columns.get_kind(name) == "attribute":
                keep &= columns.match_items(name, selector, self.items)[:, None]
            elif columns.get_kind(name) == "measure" and columns.results:
                keep &= build_value_mask(name, self.values[name][:, matching], selector)
        values = {name: column[:, matching] for name, column in self.values.items()}
        return replace(self, conditions=self.conditions[matching], values=values, keep=keep)


class CellSelection:
    """The rows of each source of `cell`, in each of its `runs`.

    With `impute`, no row is removed because of its outcome: filters on outcomes are ignored, and
    values that would be dropped are imputed.

    Attributes:
        first:         the cell's first run, whose item table the other runs are aligned to
        items:         the sorted indices, in that table, of the items that any source selects
        missing_rows:  the number of rows that the `missing` policy dropped or filled
        filtered_rows: the number of rows that a `where` on an outcome removed

    Raises:
        UndefinedError: a value is missing, and the cell has no policy for it.
    """

    def __init__(
        self, cell: Cell, runs: Mapping[str, Columns], impute: Imputer | None = None
    ) -> None:
        self.cell, self.first, self._impute = cell, runs[cell.runs[0]], impute
        self.missing_rows = self.filtered_rows = self._dropped_rows = 0
        self._runs = runs
        sources = [
            [self._select_rows(index, source, run, runs[run]) for run in source.runs]
            for index, source in enumerate(cell.sources)
        ]
        self.items = _merge_indices([rows.indices for parts in sources for rows in parts])
        self.sources = [
            [replace(rows, indices=self.items.searchsorted(rows.indices)) for rows in parts]
            for parts in sources
        ]

    @property
    def removed_rows(self) -> int:
        """Return the number of rows that may have been left out because of their outcome."""
        return self.filtered_rows + self._dropped_rows

    def _select_rows(
        self, index: int, source: RowSource, run: str, columns: Columns
    ) -> SelectedRows:
        cell = self.cell
        names = columns.list_columns_read(cell, source)
        stages = columns.find_stages(names)
        items = columns.select_items(stages, source.where)
        if cell.fit_where is not None:
            items = np.union1d(items, columns.select_items(stages, cell.fit_where))
        if columns.run.labelled:
            items = items[columns.build_labelled_mask(names)[items]]
        conditions = columns.select_conditions(stages[0], source.where)
        values = {name: columns.read_values(name, stages[0], items, conditions) for name in names}
        if reference := cell.reference:
            values[reference.measure] = read_reference_values(
                self._runs[reference.run], reference.measure, columns, stages[0], items, conditions
            )
        keep = np.ones((len(items), len(conditions)), dtype=np.bool_)
        aligned = self._align_items(columns, items)
        rows = SelectedRows(run, columns, stages[0], items, aligned, conditions, values, keep)

        # Filters are applied first, because a row that they remove needs no values.
        outcome_filters = list_outcome_filters(cell, source, columns)
        for name in names:
            is_filter = name in source.where or name in cell.statistic_per
            if not is_filter or (self._impute and name in outcome_filters):
                continue
            rows = self._apply_missing_policy(index, rows, name)
            if name in source.where:
                unfiltered, rows = rows, rows.filter_rows({name: source.where[name]})
                if name in outcome_filters:
                    self.filtered_rows += int(unfiltered.keep.sum() - rows.keep.sum())
        for name in cell.list_row_values(source):
            rows = self._apply_missing_policy(index, rows, name)
        return rows

    def _apply_missing_policy(self, index: int, rows: SelectedRows, name: str) -> SelectedRows:
        is_missing, policy = ~np.isfinite(rows.values[name]) & rows.keep, self.cell.missing
        if not (missing_count := int(np.count_nonzero(is_missing))):
            return rows
        self.missing_rows += missing_count
        # A fill value does not cover the rows that an import omitted, since the user chose those.
        results = rows.columns.results
        is_removed = policy == "drop" or bool(results and results.attempt.has_omitted_rows)
        if is_removed:
            self._dropped_rows += missing_count
        if self._impute and (is_removed or policy == "error"):
            replacement: Floats | float = self._impute(index, rows, name)
        elif not isinstance(policy, str):
            replacement = policy
        elif policy == "drop":
            return replace(rows, keep=rows.keep & ~is_missing)
        else:
            item, condition = np.argwhere(is_missing)[0]
            levels = rows.stage.grid.get_levels(rows.conditions[condition])
            location = rows.columns.describe_item(rows.items[item])
            location += "".join(f", {factor}={level}" for factor, level in levels.items())
            raise UndefinedError(
                f'"{name}" has no value in {missing_count:,} rows (first: {location}), and the '
                "test has no missing policy"
            )
        filled = np.where(is_missing, replacement, rows.values[name])
        return replace(rows, values={**rows.values, name: filled})

    def _align_items(self, columns: Columns, items: Indices) -> Indices:
        if columns is self.first:
            return items
        indices = pc.index_in(columns.table.ids.take(items), self.first.table.ids)
        return np.asarray(indices, dtype=np.int64)


def list_outcome_filters(cell: Cell, source: RowSource, columns: Columns) -> list[str]:
    """Return the measures in `source.where` that remove rows of `cell` by their outcome.

    Two kinds of measure do not: one that defines the groups that the cell compares, and a baseline,
    which an earlier stage measured once for each item.
    """
    return [
        name
        for name in source.where
        if columns.get_kind(name) == "measure"
        and not _defines_groups(name, source, cell)
        and not _is_baseline(name, columns.list_columns_read(cell, source), columns)
    ]


def _defines_groups(name: str, source: RowSource, cell: Cell) -> bool:
    """Return whether another term of `cell` differs from `source` only in its level of `name`."""
    return any(
        replace(source, where=source.where | {name: term.source.where[name]}) == term.source
        for term in cell.terms
        if name in term.source.where and term.source != source
    )


def _is_baseline(name: str, names: list[str], columns: Columns) -> bool:
    stage_order = list(columns.design.stages)

    def find_last_stage(measures: list[str]) -> int:
        return max(stage_order.index(stage.name) for stage in columns.find_stages(measures))

    is_per_item = all(stage.grid.size == 1 for stage in columns.find_stages([name]))
    return is_per_item and find_last_stage([name]) < find_last_stage(names)


def _merge_indices(arrays: list[Indices]) -> Indices:
    # A stable sort merges runs that are already sorted in linear time.
    merged: Indices = np.sort(np.concatenate(arrays), kind="stable")
    is_first: Mask = np.append(True, merged[1:] != merged[:-1])[: len(merged)]
    return merged[is_first]
