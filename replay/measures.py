"""The level `consistent`: each measure follows from the token rows. It needs no model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from harness.errors import InputError
from harness.results.reader import NeedsModelError
from harness.spec.requests import Reading
from harness.spec.rows import Row
from harness.task_api.context import Context
from harness.task_api.stage_calls import compute_measures, compute_sweep_measures
from harness.task_api.task import Stage, Task
from ledgers.errors import RecordError
from ledgers.journal import RowRange

# The same arithmetic on the same stored numbers differs only by a library's rounding.
ROUNDING = 1e-6


def check_consistent(task: Task, context: Context) -> list[str]:
    """Recompute the stored measures of `task`, and return the names of those that need a model.

    Raises:
        RecordError: if a stored measure does not follow from its stored readings.
    """
    results = context.results
    unchecked: list[str] = []
    for stage in task.stages():
        try:
            for span in results.list_parts(stage) if stage.measures else ():
                compute = _compute_sweep_part if stage.sweep else _compute_part
                compare_measures(stage, span.start, compute(stage, span, context), context)
        except NeedsModelError:
            unchecked += stage.measures
    return unchecked


def compute_row_measures(
    stage: Stage, index: int, row: Row, readings: Sequence[Reading], context: Context
) -> list[float | None]:
    """Return the measures of `row`, which is row `index` of `stage`, from untrusted `readings`.

    Raises:
        RecordError: if the stage's code cannot compute them from `readings`.
    """
    with _reject_malformed_rows(stage, index, context):
        return compute_measures(stage, row, readings, context)


def _compute_part(stage: Stage, row_range: RowRange, context: Context) -> NDArray[np.float64]:
    rows = context.iter_rows(stage, row_range.start, row_range.stop)
    values = [
        compute_row_measures(stage, index, row, context.results.readings(stage, index), context)
        for index, row in enumerate(rows, row_range.start)
    ]
    return np.array(values, dtype=np.float64)


def _compute_sweep_part(stage: Stage, row_range: RowRange, context: Context) -> NDArray[np.float64]:
    start, values = row_range.start, []
    for rows in context.iter_item_rows(stage, row_range.start, row_range.stop):
        stop = start + len(rows.conditions)
        with _reject_malformed_rows(stage, start, context):
            readings = context.results.read_sweep(stage, start, stop)
            values.append(compute_sweep_measures(stage, rows, readings, context))
        start = stop
    return np.concatenate(values)


@contextmanager
def _reject_malformed_rows(stage: Stage, index: int, context: Context) -> Iterator[None]:
    try:
        yield
    except (LookupError, ValueError, TypeError, ArithmeticError, InputError) as error:
        path = context.results.get_part_path(context.results.find_part(stage, index))
        raise RecordError(
            f"{path}: the token rows of row {index} give no measure: {error!r}"
        ) from None


def compare_measures(
    stage: Stage,
    start: int,
    computed: NDArray[np.float64],
    context: Context,
    tolerance: float = ROUNDING,
) -> None:
    """Compare `computed` (rows x measures) with the stored rows of `stage` from `start` on.

    Raises:
        RecordError: if a value differs by more than `tolerance`, relative plus absolute.
    """
    results = context.results
    for name, column in zip(stage.measures, computed.T, strict=True):
        stored = results.read_values(name).ravel()[start : start + len(column)]
        column = np.where(np.isfinite(column), column, np.nan)
        invalid = np.flatnonzero(~np.isclose(stored, column, tolerance, tolerance, equal_nan=True))
        if len(invalid):
            row = start + int(invalid[0])
            raise RecordError(
                f'{results.get_part_path(results.find_part(stage, row))}, row {row}: "{name}" is '
                f"{stored[invalid[0]]:.9g}, and its readings give {column[invalid[0]]:.9g}."
            )
