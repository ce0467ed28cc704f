"""Write results from other tools into a run's locked grid: every row once, and no other row."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from harness.errors import InputError, suggest_name
from harness.spec.items import RunDesign
from harness.spec.layout import ITEMS, Indices, Level
from prereg import readers
from prereg.importers.item_texts import ItemTextChecker
from prereg.importers.ledger_parts import Values
from prereg.importers.values import parse_measure
from prereg.readers.rows import TABLE_KIND
from prereg.study.command_arguments import SUBTASK
from prereg.study.item_pairs import SIDES
from prereg.study.item_tables import join_ids
from prereg.study.locks import Lock

MAX_LISTED_ROWS = 5
# The ledger's own name for an id, which results may use instead of the items file's.
ITEM = "item"

type Mask = NDArray[np.bool_]


class HeldOutItemError(InputError):
    """A pilot's results include a held-out item."""


class GridImporter:
    """Collects the rows of the run `name` of `lock`.

    A row's index is `item position * condition count + condition`. With `keeps_incomplete`, a
    missing or unparseable value is left as NaN and does not cost the other rows of its file.

    Attributes:
        values: Each measure's value in each row, or NaN.
        value_errors: The messages for unparseable values, with `keeps_incomplete`.
    """

    def __init__(
        self, lock: Lock, name: str, design: RunDesign, keeps_incomplete: bool = False
    ) -> None:
        self.run, self.is_pilot = lock.runs[name], lock.purpose == "pilot"
        self.stage, self.table = self.run.stages[0], design.tables[ITEMS]
        self.item_indices, self.keeps_incomplete = design.roles["all"], keeps_incomplete
        self.item_positions = np.full(len(self.table), -1)
        self.item_positions[self.item_indices] = np.arange(len(self.item_indices))
        self.row_count = len(self.item_indices) * self.stage.grid.size
        self.is_supplied = np.zeros(self.row_count, dtype=np.bool_)
        self.values: Values = {
            measure: np.full(self.row_count, np.nan) for measure in self.stage.measures
        }
        self.value_errors: list[str] = []
        self.optional_measures = _find_measures_with_policy(lock, name)
        self._required_labels = _find_required_labels(lock, name)
        self._questions: dict[tuple[str | None, ...], tuple[str, str]] = {}

    @property
    def locked_id_columns(self) -> Sequence[str]:
        return SIDES if self.run.items.sources else self.run.items.id

    def get_id_columns(self, rows: readers.RowSource) -> Sequence[str]:
        """Return the columns of `rows` whose joined values are the locked ids."""
        locked = self.locked_id_columns
        if set(locked) <= set(rows.columns) and not (rows.id_column and locked == (SUBTASK,)):
            return locked
        if rows.id_column and len(locked) == 2 and SUBTASK in locked:
            return [name if name == SUBTASK else rows.id_column for name in locked]
        if rows.id_column or ITEM in rows.columns:
            return (rows.id_column or ITEM,)
        return locked

    def add_rows(self, rows: readers.RowSource, levels: Mapping[str, Level]) -> int:
        """Add `rows`, which all have `levels`, and return how many belong to the grid.

        Raises:
            InputError: A row is a duplicate, lies outside the grid, has another item's text or
                has an invalid value.
        """
        factors, id_columns = self.stage.grid.factors, self.get_id_columns(rows)
        self._check_same_questions(rows, SUBTASK in id_columns)
        factor_columns = [name for name in factors if name in rows.columns]
        if rows.kind != TABLE_KIND and SUBTASK in factor_columns and SUBTASK in levels:
            factor_columns.remove(SUBTASK)  # The plan's level need not be the tool's name.
        undeclared: dict[str, set[str]] = {
            name: set() for name in rows.implicit_factors if name not in factors
        }
        checker = ItemTextChecker(self.table, self.run.items, rows)
        columns = [*id_columns, *factor_columns, *undeclared, *self.stage.measures]
        added_count = 0
        for batch in rows.iter_batches([*columns, *checker.log_columns]):
            _check_single_levels(batch, undeclared, rows.name)
            item_indices = self._locate_items(batch, id_columns, rows)
            checker.check_batch(batch, item_indices)
            conditions = self._locate_conditions(batch, factor_columns, levels)
            added_count += self._write_batch(batch, self.item_positions[item_indices], conditions)
        return added_count

    def check_pilot_items(self, rows: readers.RowSource) -> None:
        """Raise HeldOutItemError if a readable row of `rows`, a pilot's results, is held out."""
        columns = self.get_id_columns(rows)
        try:
            for batch in rows.iter_batches(columns):
                self._locate_items(batch, columns, rows, allow_unknown=True)
        except HeldOutItemError:
            raise
        except InputError:
            return  # `add_rows` reports it.

    def require_complete(self) -> None:
        """Check that every row was supplied, unless every measure has a missing policy.

        Raises:
            InputError: Rows are missing, or no row was supplied.
        """
        is_optional = self.optional_measures >= self.values.keys()
        if not (self.is_supplied.any() if is_optional else self.is_supplied.all()):
            raise InputError(
                f"The results are incomplete: {self.describe_missing(~self.is_supplied)}. "
                "Import all of a run's files together, or declare a missing policy before locking."
            )
        self._require_labels()

    def _require_labels(self) -> None:
        clusters = self.table.clusters.take(self.item_indices)
        for measure in self._required_labels:
            is_drawn = np.isin(clusters, self.run.labelled[measure]).repeat(self.stage.grid.size)
            if (is_missing := is_drawn & np.isnan(self.values[measure])).any():
                raise InputError(
                    f'The labels "{measure}" are incomplete: {self.describe_missing(is_missing)}. '
                    "Label every row of the clusters that `prereg lock` lists, or for a pilot, "
                    "`prereg pilot`."
                )

    def describe_missing(self, is_missing: Mask) -> str:
        """Return a clause with the count of the rows in `is_missing`, and the first of them."""
        missing_count = int(np.count_nonzero(is_missing))
        indices = [int(np.argmax(is_missing))]
        while len(indices) < min(missing_count, MAX_LISTED_ROWS):
            indices.append(indices[-1] + 1 + int(np.argmax(is_missing[indices[-1] + 1 :])))
        labels = [self._describe_row(index) for index in indices]
        if missing_count > len(labels):
            labels.append("...")
        return f"{missing_count:,} of {self.row_count:,} rows are missing ({'; '.join(labels)})"

    def select_conditions(self, levels: Mapping[str, Level]) -> Mask:
        """Return which conditions of the grid have `levels`."""
        grid = self.stage.grid
        is_selected = np.ones(grid.size, dtype=np.bool_)
        for name, level in levels.items():
            is_selected &= grid.codes[name] == grid.factors[name].index(level)
        return is_selected

    def _check_same_questions(self, rows: readers.RowSource, has_subtasks: bool) -> None:
        """Compare the logs with each other, which needs no text in the locked items."""
        subtask = rows.metadata.task if has_subtasks else None
        for item_id, digest in rows.questions.items():
            key = (rows.kind, subtask, item_id)
            first_digest, first_name = self._questions.setdefault(key, (digest, rows.name))
            if first_digest != digest:
                raise InputError(
                    f'{rows.name} and {first_name} hold different questions as the item "{item_id}"'
                    f". For a suite of tasks, lock the items with `id: [{SUBTASK}, "
                    f"{rows.id_column}]`."
                )

    def _write_batch(self, batch: readers.Batch, positions: Indices, conditions: Indices) -> int:
        """Write the rows of `batch`, except those of set-aside items, whose position is -1."""
        if (positions < 0).any():
            selected = np.flatnonzero(positions >= 0)
            batch = select_rows(batch, selected)
            positions, conditions = positions[selected], conditions[selected]
        if not len(batch):
            return 0
        indices = positions * self.stage.grid.size + conditions
        if self.is_supplied[indices].any() or not np.diff(np.sort(indices)).all():
            is_repeated = np.ones(len(indices), dtype=np.bool_)
            is_repeated[np.unique(indices, return_index=True)[1]] = False
            first = int(np.argmax(is_repeated | self.is_supplied[indices]))
            raise InputError(
                f"{batch.locate(first)}: a duplicate row for {self._describe_row(indices[first])}. "
                "Remove it, or declare the factor that distinguishes the two."
            )
        self.is_supplied[indices] = True
        for measure, values in self.values.items():
            values[indices] = self._read_measure(batch, measure)
        return len(indices)

    def _read_measure(self, batch: readers.Batch, measure: str) -> NDArray[np.float64]:
        allow_missing = self.keeps_incomplete or measure in self.optional_measures
        try:
            return parse_measure(batch, self.run, measure, allow_missing)
        except InputError as error:
            if not self.keeps_incomplete:
                raise
            self.value_errors.append(str(error))
        values = np.full(len(batch), np.nan)
        for index in range(len(batch)):
            with suppress(InputError):
                row = select_rows(batch, np.array([index]), [measure])
                values[index] = parse_measure(row, self.run, measure, allow_missing)[0]
        return values

    def _locate_items(
        self,
        batch: readers.Batch,
        columns: Sequence[str],
        rows: readers.RowSource,
        allow_unknown: bool = False,
    ) -> Indices:
        """Return the index of each row's item in the items file, or -1 with `allow_unknown`."""

        def get_ids() -> pa.StringArray:
            return join_ids([batch.get_texts(column) for column in columns])

        if len(columns) == 1:
            item_indices = batch.get_codes(columns[0], self.table.ids)
        else:
            item_indices = readers.to_codes(get_ids(), self.table.ids)
        is_invalid, problem = (
            (item_indices < 0) & (not allow_unknown),
            f"is not in {self.table.file}",
        )
        advice = "Ids are text, so 007 is not 7"
        if rows.kind != TABLE_KIND:
            advice = f'The first locked id is "{self.table.ids[0]}"'
        error_type = InputError
        if self.is_pilot and not is_invalid.any():
            error_type = HeldOutItemError
            is_invalid = (item_indices >= 0) & (self.item_positions[item_indices] < 0)
            problem, advice = "is held out", "A pilot takes only the items set aside"
        if is_invalid.any():
            index = int(np.argmax(is_invalid))
            item_id = get_ids()[index].as_py() or ""
            raise error_type(f'{batch.locate(index)}: the item "{item_id}" {problem}. {advice}.')
        return item_indices

    def _locate_conditions(
        self, batch: readers.Batch, columns: Sequence[str], fixed_levels: Mapping[str, Level]
    ) -> Indices:
        """Return each row's condition: a mixed-radix number, as the grid is one full crossing."""
        conditions = np.zeros(len(batch), dtype=np.int64)
        for name, levels in self.stage.grid.factors.items():
            fixed_code = levels.index(fixed_levels[name]) if name in fixed_levels else None
            codes = batch.get_codes(name, levels) if name in columns else np.array(fixed_code)
            is_invalid = codes < 0 if fixed_code is None else codes != fixed_code
            if is_invalid.any():
                index = int(np.argmax(is_invalid))
                actual = batch.get_texts(name)[index].as_py() or ""
                advice = suggest_name(actual, levels)
                if fixed_code is not None:
                    advice = f"The file was given as {name}={fixed_levels[name]}."
                raise InputError(f'{batch.locate(index)}: "{name}" cannot be "{actual}". {advice}')
            conditions *= len(levels)
            conditions += codes
        return conditions

    def _describe_row(self, index: int) -> str:
        position, condition = divmod(int(index), self.stage.grid.size)
        levels = self.stage.grid.get_levels(condition)
        words = "".join(f", {name}={level}" for name, level in levels.items())
        return f'item "{self.table.ids[self.item_indices[position]]}"{words}'


def select_rows(
    batch: readers.Batch, indices: Indices, columns: Iterable[str] | None = None
) -> readers.Batch:
    """Return the rows `indices` of `batch`, with their locations, and `columns` or all columns."""
    return replace(
        batch,
        arrays={name: batch.arrays[name].take(indices) for name in columns or batch.arrays},
        size=len(indices),
        locate=lambda index: batch.locate(int(indices[index])),
    )


def _check_single_levels(batch: readers.Batch, levels: Mapping[str, set[str]], name: str) -> None:
    """Add to `levels` what `batch` has of each undeclared factor, and refuse a second level."""
    for factor, seen_levels in levels.items():
        seen_levels.update(map(str, batch.get_texts(factor).unique().to_pylist()))
        if len(seen_levels) > 1:
            raise InputError(
                f'{name} has several levels of "{factor}". Declare it in the plan, as '
                f"factors: {{{factor}: [{', '.join(sorted(seen_levels))}]}}."
            )


def _find_measures_with_policy(lock: Lock, run: str) -> set[str]:
    """Return the measures that some test reads, and that every such test has a policy for."""
    with_policy: set[str] = set()
    without_policy: set[str] = set()
    for cell in (cell for family in lock.families.values() for cell in family.cells):
        for source in (source for source in cell.sources if run in source.runs):
            for name in (*cell.list_columns(source), *source.where, *cell.statistic_per):
                parts = lock.runs[run].list_inputs(name)
                (without_policy if cell.missing == "error" else with_policy).update(parts)
    return (with_policy - without_policy) | lock.runs[run].labelled.keys()


def _find_required_labels(lock: Lock, run: str) -> list[str]:
    """Return the `labelled` measures of `run` that a test needs in every row of their clusters.

    A harness run may screen items out, and a filter may remove rows, so those need fewer.
    """
    required = set()
    for cell in (cell for family in lock.families.values() for cell in family.cells):
        if cell.reference and cell.reference.run == run and cell.missing == "error":
            judge = lock.runs[cell.runs[0]]
            factors = {"run", *judge.stages[0].grid.factors}
            if judge.imported and all(source.where.keys() <= factors for source in cell.sources):
                required.update(lock.runs[run].list_inputs(cell.reference.measure))
    return sorted(required & lock.runs[run].labelled.keys())
