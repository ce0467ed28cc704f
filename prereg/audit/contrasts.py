"""How far a cell's stored estimate is from the one that replayed rows give.

Replayed values are substituted into the ledger and the cell's own statistic is evaluated again, so
a discrepancy is in the cell's units and needs no code for each statistic. Each sampled item's
substitution is scaled by the inverse of its sampling fraction. That is unbiased for a mean, and
first-order for any other statistic. For a plain mean, the same numbers are computed directly.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, product

import numpy as np
import pyarrow.compute as pc

from harness.results.reader import AttemptResults
from harness.spec.layout import Indices, StageLayout
from prereg.analysis.columns import Columns, Mask
from prereg.analysis.samples import MEANS, CellRows
from prereg.analysis.selection import UndefinedError
from prereg.study.locks import Cell, Lock
from replay.sampling import Stratum, count_missable_rows
from stats import catalog
from stats.sample import Floats, Options

# Beyond this many sampled items, adjacent items are substituted together, to keep time linear.
MAX_UNITS = 512


@dataclass(frozen=True, eq=False)
class StageReplay:
    """The replayed `rows` of one stage, ascending, with their measures as rows x measures.

    input_keys: equal for rows whose requests differ at most in their edits
    """

    rows: Indices
    values: Floats
    input_keys: Indices


type ReplayedRows = Mapping[tuple[int, str], StageReplay]
type Substitution = Sequence[tuple[Stratum, Indices]]


@dataclass(frozen=True, eq=False)
class Discrepancy:
    """Stored less replayed, on one cell's contrast.

    errors:    an estimate of it from each of `item_count` sampled items, or from groups of them
    clusters:  margins x errors. Paired errors are clustered by item only.
    is_paired: whether the terms' rows differ only in their edits, and their weights cancel
    exact:     its value, where every row of the cell was replayed
    missable:  for each stratum, how many altered rows the sample could have missed
    is_fitted: the values come from a fit of 16-bit rows, which can amplify any error in them
    """

    errors: Floats
    clusters: Indices
    is_paired: bool = False
    item_count: int = 0
    exact: float | None = None
    missable: tuple[int, ...] = ()
    is_fitted: bool = False


class EditableResults(AttemptResults):
    """A private copy of the measures in `stored`, into which values can be substituted."""

    def __init__(self, stored: AttemptResults) -> None:
        super().__init__(stored.record, stored.attempt, stored.design)
        self.stored = stored
        self._copies: dict[str, Floats] = {}

    def get_item_indices(self, stage: StageLayout) -> Indices:
        return self.stored.get_item_indices(stage)

    def read_values(self, measure: str) -> Floats:
        if measure not in self._copies:
            self._copies[measure] = self.stored.read_values(measure).copy()
        return self._copies[measure]

    def is_editable(self, measure: str) -> bool:
        """Return whether `measure` was read, which `substitute_values` requires."""
        return measure in self._copies

    @contextmanager
    def substitute_values(self, stage: str, rows: Indices, values: Floats) -> Iterator[bool]:
        """Put `values` (rows x measures) in `rows` of `stage`. Yield whether any value changed.

        Only measures that were read earlier are substituted, and an undefined value stays as it is.
        """
        originals, is_changed = {}, False
        for name, column in zip(self.design.stages[stage].measures, values.T, strict=True):
            if name in self._copies:
                originals[name] = stored = self._copies[name].flat[rows]
                replayed = np.where(np.isfinite(stored - column), column, stored)
                is_changed |= not np.array_equal(stored, replayed, equal_nan=True)
                self._copies[name].flat[rows] = replayed
        try:
            yield is_changed
        finally:
            for name, stored in originals.items():
                self._copies[name].flat[rows] = stored


class CellContrast:
    """One gated `cell` of `lock`, on the attempts in `results`, which is keyed by run."""

    def __init__(self, lock: Lock, cell: Cell, results: Mapping[str, EditableResults]) -> None:
        self.lock, self.cell = lock, cell
        self._results = {run: results[run] for run in cell.runs}
        self._by_attempt = {r.attempt.number: r for r in self._results.values()}
        self._runs = self._build_columns()
        self._sources = dict(self._build_strata())
        self.strata = list(self._sources)

    def measure_discrepancy(self, replayed: ReplayedRows) -> Discrepancy:
        """Compare the cell on its sampled items: those with a replayed row in each stratum."""
        sampled_rows, row_items, items = self._find_sampled_rows(replayed)
        if not len(items) or self._stored_estimate is None:
            return Discrepancy(np.empty(0), np.empty((len(self.cell.cluster), 0), dtype=np.int64))
        first_run = self._runs[self.cell.runs[0]]
        clusters = np.array([first_run.get_codes(name)[items] for name in self.cell.cluster])
        order, unit_count = np.lexsort(clusters), min(len(items), MAX_UNITS)
        item_units = np.empty(len(items), dtype=np.int64)
        item_units[order] = np.arange(len(items)) * unit_count // len(items)
        totals = np.zeros(unit_count)
        for stratum, rows, owners in zip(self.strata, sampled_rows, row_items, strict=True):
            units, sampled_items = item_units[items.searchsorted(owners)], np.unique(owners)
            item_counts = np.bincount(
                item_units[items.searchsorted(sampled_items)], None, unit_count
            )
            row_counts = np.maximum(np.bincount(units, minlength=unit_count), 1)
            scales = stratum.size / max(len(sampled_items), 1) * item_counts / row_counts
            totals += scales * self._measure_unit_shifts(stratum, rows, units, unit_count, replayed)
        substitution = list(zip(self.strata, sampled_rows, strict=True))
        is_census = all(len(rows) == stratum.size for stratum, rows in substitution)
        weights = [term.weight for term in self.cell.terms]
        is_paired = math.isclose(sum(weights), 0, abs_tol=1e-9) and self._has_equal_inputs(
            substitution, row_items, replayed
        )
        replayed_rows = [
            np.intersect1d(s.list_rows(), replayed[s.attempt, s.stage].rows) for s in self.strata
        ]
        first_items = np.unique(item_units, return_index=True)[1]
        return Discrepancy(
            errors=totals * unit_count,
            clusters=(items[None] if is_paired else clusters)[:, first_items],
            is_paired=is_paired,
            item_count=len(items),
            exact=self.measure_shift(substitution, replayed) if is_census else None,
            missable=tuple(
                count_missable_rows(s.size, len(rows))
                for s, rows in zip(self.strata, replayed_rows, strict=True)
            ),
        )

    def measure_shift(self, rows: Substitution, replayed: ReplayedRows) -> float:
        """Return the stored estimate less the one with `replayed` values in these `rows`."""
        stored = self._stored_estimate
        with ExitStack() as substitutions:
            changes = []
            for stratum, indices in rows:
                stage = replayed[stratum.attempt, stratum.stage]
                values = stage.values[stage.rows.searchsorted(indices)]
                editor = self._by_attempt[stratum.attempt].substitute_values
                changes.append(substitutions.enter_context(editor(stratum.stage, indices, values)))
            estimate = self._estimate() if any(changes) else None
        return 0.0 if estimate is None or stored is None else stored - estimate

    def select_rows(self) -> CellRows:
        """Return the cell's stored rows."""
        return CellRows(self.cell, self._runs)

    def read_stage_values(self, stratum: Stratum) -> tuple[Floats, list[int]]:
        """Return the stored rows x measures of `stratum`, and the measures that cells have read."""
        results = self._by_attempt[stratum.attempt]
        names, rows = results.design.stages[stratum.stage].measures, stratum.list_rows()
        values = np.column_stack([results.stored.read_values(name).flat[rows] for name in names])
        return values, [index for index, name in enumerate(names) if results.is_editable(name)]

    @cached_property
    def is_linear(self) -> bool:
        """Whether the estimate is a weighted sum of plain means of stored, defined values."""
        cell = self.cell
        if cell.statistic not in MEANS or cell.statistic_per or cell.reference:
            return False
        for source in cell.sources:
            columns = self._runs[source.runs[0]]
            is_stored = source.measure in columns.design.measures and not columns.run.imported
            reads_one_column = columns.list_columns_read(cell, source) == [source.measure]
            if len(source.runs) > 1 or source.measure in source.where:
                return False
            if not (is_stored and reads_one_column):
                return False
        return all(
            np.array_equal(stratum.items, self.strata[0].items)
            and np.isfinite(self._read_stored(stratum, index)[stratum.list_rows()]).all()
            for stratum, indices in self._sources.items()
            for index in indices
        )

    @cached_property
    def _stored_estimate(self) -> float | None:
        return self._estimate()

    def _read_stored(self, stratum: Stratum, source_index: int) -> Floats:
        measure = self.cell.sources[source_index].measure
        return self._by_attempt[stratum.attempt].stored.read_values(measure).ravel()

    def _measure_unit_shifts(
        self, stratum: Stratum, rows: Indices, units: Indices, count: int, replayed: ReplayedRows
    ) -> Floats:
        """Return `measure_shift` of each of `count` units. `units` has the unit of each row."""
        shifts = np.zeros(count)
        if not self.is_linear:
            for unit in np.unique(units):
                shifts[unit] = self.measure_shift([(stratum, rows[units == unit])], replayed)
            return shifts
        stage = replayed[stratum.attempt, stratum.stage]
        measures = self._by_attempt[stratum.attempt].design.stages[stratum.stage].measures
        for index in self._sources[stratum]:
            term = self.cell.terms[index]
            values = stage.values[
                stage.rows.searchsorted(rows), measures.index(term.source.measure)
            ]
            errors = self._read_stored(stratum, index)[rows] - values
            row_count = sum(s.size for s, indices in self._sources.items() if index in indices)
            errors = np.where(np.isfinite(errors), errors, 0.0)
            shifts += np.bincount(units, errors, count) * term.weight / row_count
        return shifts

    def _find_sampled_rows(
        self, replayed: ReplayedRows
    ) -> tuple[list[Indices], list[Indices], Indices]:
        """Return each stratum's usable rows, the item of each, and all of those items."""
        rows = [replayed[stratum.attempt, stratum.stage].rows for stratum in self.strata]
        owners = [stratum.find_items(r) for stratum, r in zip(self.strata, rows, strict=True)]
        items = np.setdiff1d(np.concatenate([np.empty(0, np.int64), *owners]), [-1])
        for stratum, sampled in zip(self.strata, owners, strict=True):
            items = items[np.isin(items, sampled) | ~np.isin(items, stratum.items)]
        masks = [np.isin(sampled, items) for sampled in owners]
        return (
            [indices[mask] for indices, mask in zip(rows, masks, strict=True)],
            [sampled[mask] for sampled, mask in zip(owners, masks, strict=True)],
            items,
        )

    def _has_equal_inputs(
        self, rows: Substitution, row_items: Sequence[Indices], replayed: ReplayedRows
    ) -> bool:
        """Return whether each item has several of `rows`, and they all have one input key."""
        stages = [replayed[stratum.attempt, stratum.stage] for stratum, _ in rows]
        keys = [
            s.input_keys[s.rows.searchsorted(r)] for s, (_, r) in zip(stages, rows, strict=True)
        ]
        items = np.concatenate(row_items)
        counts = np.unique(items, return_counts=True)[1]
        distinct_count = np.unique([items, np.concatenate(keys)], axis=1).shape[1]
        return bool(counts.min() > 1) and distinct_count == len(counts)

    def _build_columns(self) -> dict[str, Columns]:
        return {r: Columns(self.lock.runs[r], v.design, v) for r, v in self._results.items()}

    def _estimate(self) -> float | None:
        try:
            data = CellRows(self.cell, self._build_columns()).build_sample()
            options = Options(interval="none", test="none")
            return catalog.evaluate(data.statistic, [data.sample], options)[0].estimate
        except UndefinedError, ValueError:
            return None

    def _build_strata(self) -> Iterator[tuple[Stratum, list[int]]]:
        """Yield disjoint strata over the cell's harness rows, each with its sources' indices."""
        runs = self._runs
        first_ids = runs[self.cell.runs[0]].table.ids
        selections: dict[tuple[str, str], dict[int, tuple[Mask, Mask]]] = defaultdict(dict)
        for index, source in enumerate(self.cell.sources):
            for run in (run for run in source.runs if not self.lock.runs[run].imported):
                columns = runs[run]
                selected_items = columns.build_item_mask(source.where)
                if self.cell.fit_where is not None:
                    selected_items |= columns.build_item_mask(self.cell.fit_where)
                for layout in columns.find_stages(columns.list_columns_read(self.cell, source)):
                    stage = columns.design.stages[layout.name]
                    where = {k: v for k, v in source.where.items() if k in stage.grid.factors}
                    condition_mask = np.isin(
                        range(stage.grid.size), columns.select_conditions(stage, where)
                    )
                    item_mask = selected_items[self._results[run].get_item_indices(stage)]
                    selections[run, stage.name][index] = item_mask, condition_mask
        for (run, stage_name), masks in selections.items():
            results, stage = self._results[run], runs[run].design.stages[stage_name]
            ids = runs[run].table.ids.take(results.get_item_indices(stage))
            item_numbers = np.asarray(pc.index_in(ids, first_ids), dtype=np.int64)
            for (in_items, items), (in_conditions, conditions) in product(
                *(_partition(np.array(side)) for side in zip(*masks.values(), strict=True))
            ):
                if indices := list(compress(masks, in_items & in_conditions)):
                    first_rows = items * stage.grid.size
                    number = results.attempt.number
                    stratum = Stratum(
                        number, stage_name, item_numbers[items], first_rows, conditions
                    )
                    yield stratum, indices


def _partition(masks: Mask) -> list[tuple[Mask, Indices]]:
    """Group the columns of `masks` by the rows that select them. Return each pattern's columns."""
    patterns, groups = np.unique(masks, axis=1, return_inverse=True)
    return [(pattern, np.flatnonzero(groups == index)) for index, pattern in enumerate(patterns.T)]
