"""The array form of a stage's functions, from which its per-row functions are derived."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from harness.spec.layout import Grid
from harness.spec.requests import Reading, Request
from harness.spec.rows import ItemRows, Row
from harness.spec.sweeps import SweepReadings, SweepRequests, stack_readings

if TYPE_CHECKING:  # A dataclass would load a lazy import that its fields name.
    from harness.task_api.context import Context

type MeasureColumns = Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class SweepFunctions:
    """Functions on many rows of one item, whose requests differ only in their edit.

    `measure` returns a value for each row and measure, with NaN where it is undefined.
    """

    grid: Grid
    build_requests: Callable[[ItemRows, Context], SweepRequests]
    measure: Callable[[ItemRows, SweepReadings, Context], MeasureColumns]

    def build_row_requests(self, row: Row, context: Context) -> list[Request]:
        """Return the requests of the single `row`."""
        sweeps = self.build_requests(self._wrap_row(row), context).sweeps
        return [request for sweep in sweeps for request in sweep.expand_requests()]

    def measure_row(
        self, row: Row, readings: Sequence[Reading], context: Context
    ) -> dict[str, float | None]:
        """Return the measures of the single `row`, from its `readings`."""
        tables = [stack_readings([reading]) for reading in readings]
        stacked = SweepReadings(np.array([bool(readings)]), tables)
        columns = self.measure(self._wrap_row(row), stacked, context)
        return {name: None if np.isnan(c[0]) else float(c[0]) for name, c in columns.items()}

    def _wrap_row(self, row: Row) -> ItemRows:
        return ItemRows(row.item, np.array([self.grid.get_condition_index(row.at)]))
