"""Read an attempt's ledger by row index, which is `item * condition_count + condition`."""

from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from harness.results.decoding import TokenRows
from harness.results.encoding import build_instance_table
from harness.spec.items import RunDesign
from harness.spec.layout import Indices, StageLayout
from harness.spec.requests import Reading, Tokens
from harness.spec.sweeps import SweepReadings
from ledgers.attempts import Attempt
from ledgers.errors import RecordError
from ledgers.journal import RowRange
from ledgers.paths import get_adapter_paths, get_fit_path, get_part_path
from ledgers.record import Record
from ledgers.tables import Arrays, read_arrays, read_table

MAX_CACHE_BYTES = 2**29


class NeedsModelError(Exception):
    """The ledger does not hold the requested value, and only the model can compute it."""


class KeptArrays(dict[str, NDArray[Any]]):
    """The stored arrays of one reading. Any other name raises NeedsModelError."""

    def __missing__(self, name: str) -> NDArray[Any]:
        raise NeedsModelError(name)


@dataclass(frozen=True, eq=False)
class _DecodedPart:
    requests: NDArray[np.int64]
    prompts: pa.ChunkedArray
    tokens: TokenRows
    arrays: dict[tuple[int, int], KeptArrays]


class AttemptResults:
    """The rows, readings, fits and adapters that `attempt` has written to `record`."""

    def __init__(self, record: Record, attempt: Attempt, design: RunDesign) -> None:
        self.record, self.attempt, self.design = record, attempt, design
        self._values: dict[str, NDArray[np.float64]] = {}
        self._items: dict[str, Indices] = {}
        self._readings = lru_cache(maxsize=8)(self._read_part)
        self._parts = lru_cache(maxsize=64)(lambda stage, _: attempt.list_parts(stage))

    def get_item_indices(self, stage: StageLayout) -> Indices:
        """Return the indices, in their file, of the items that `stage` takes."""
        if stage.name not in self._items:
            items = self.design.get_candidate_items(stage)
            if stage.when:
                passing = self.read_values(stage.when)[:, 0] == 1
                items = np.intersect1d(
                    items, self.get_item_indices(self.design.measures[stage.when])[passing]
                )
            self._items[stage.name] = items
        return self._items[stage.name]

    def count_rows(self, stage: StageLayout) -> int:
        """Return the number of rows that `stage` has when it is complete."""
        return len(self.get_item_indices(stage)) * stage.grid.size

    def list_parts(self, stage: StageLayout) -> list[RowRange]:
        """Return the row range of each written part of `stage`, in order."""
        return self._parts(stage.name, len(self.attempt.spans))

    def find_missing_ranges(self, stage: StageLayout) -> list[RowRange]:
        """Return the rows of `stage` that are not written yet.

        Raises:
            RecordError: if parts overlap or exceed the grid, or a sealed attempt lacks rows.
        """
        missing_ranges, next_row, total = [], 0, self.count_rows(stage)
        for row_range in self.list_parts(stage):
            if not next_row <= row_range.start < row_range.stop <= total:
                raise RecordError(
                    f"{self.get_part_path(row_range)} repeats rows, or exceeds the locked grid."
                )
            missing_ranges.append(RowRange(stage.name, next_row, row_range.start))
            next_row = row_range.stop
        missing_ranges = [
            missing
            for missing in (*missing_ranges, RowRange(stage.name, next_row, total))
            if missing.start < missing.stop
        ]
        if missing_ranges and self.attempt.state == "sealed":
            raise RecordError(
                f"{self.attempt.directory} is sealed without rows {missing_ranges[0].start:,} to "
                f'{missing_ranges[0].stop - 1:,} of the locked stage "{stage.name}".'
            )
        return missing_ranges

    def read_values(self, measure: str) -> NDArray[np.float64]:
        """Return `measure` as items x conditions, with NaN where undefined or not yet written."""
        if measure in self._values:
            return self._values[measure]
        stage = self.design.measures[measure]
        missing_ranges = self.find_missing_ranges(stage)
        if sum(cached.nbytes for cached in self._values.values()) > MAX_CACHE_BYTES:
            self._values.clear()
        # Reading one part validates the journal's row count before that much is allocated.
        for row_range in self.list_parts(stage)[:1]:
            self.read_instances(row_range, [])
        values = np.empty(self.count_rows(stage))
        for missing in missing_ranges:
            values[missing.start : missing.stop] = np.nan
        for row_range in self.list_parts(stage):
            column = self.read_instances(row_range, [measure])[measure]
            if column.type != pa.float64():
                raise RecordError(
                    f'{self.get_part_path(row_range)} holds "{measure}" as {column.type}.'
                )
            values[row_range.start : row_range.stop] = column.to_numpy()
        grid = values.reshape(-1, stage.grid.size)
        if not missing_ranges:
            self._values[measure] = grid
        return grid

    def get_part_path(self, row_range: RowRange) -> str:
        """Return the path of the instance table of the part `row_range`."""
        return get_part_path(self.attempt.directory, row_range, "instances")

    def read_instances(self, row_range: RowRange, columns: list[str] | None = None) -> pa.Table:
        """Return `columns`, or all columns, of the instance table of the part `row_range`."""
        return read_table(
            self.record, self.get_part_path(row_range), columns, row_range.stop - row_range.start
        )

    def build_instances(
        self, stage: StageLayout, row_range: RowRange, measures: NDArray[np.float64]
    ) -> pa.Table:
        """Return the instance table of the rows `row_range`. `measures` is rows x measures."""
        columns = dict(zip(stage.measures, measures.T, strict=True))
        ids = self.design.tables[stage.over].ids
        return build_instance_table(stage, ids, self.get_item_indices(stage), row_range, columns)

    def find_part(self, stage: StageLayout, row: int) -> RowRange:
        """Return the row range of the part of `stage` that holds `row`."""
        parts = self.list_parts(stage)
        return parts[bisect_right(parts, row, key=lambda row_range: row_range.start) - 1]

    def readings(self, stage: StageLayout, row: int) -> list[Reading]:
        """Return the stored readings of `row` of `stage`."""
        row_range = self.find_part(stage, row)
        part = self._readings(row_range)
        sequences: dict[int, list[Tokens]] = defaultdict(list)
        for request, tokens in part.tokens.iter_sequences(row):
            sequences[request].append(tokens)
        return [
            Reading(tuple(sequences[request]), part.arrays.get((row, request), KeptArrays()))
            for request in range(part.requests[row - row_range.start])
        ]

    def read_sweep(self, stage: StageLayout, start: int, stop: int) -> SweepReadings:
        """Return the stored readings of the rows `start` to `stop`, of one item and one part.

        Raises:
            ValueError: if the rows do not score the same continuations.
        """
        row_range = self.find_part(stage, start)
        part = self._readings(row_range)
        return part.tokens.read_sweep(
            start, part.requests[start - row_range.start : stop - row_range.start]
        )

    def get_prompt_digest(self, stage: StageLayout, row: int) -> str:
        """Return the stored hash of the prompts of `row` of `stage`."""
        row_range = self.find_part(stage, row)
        return str(self._readings(row_range).prompts[row - row_range.start].as_py())

    def fitted(self, stage: str) -> Arrays:
        """Return the arrays that the fit of `stage` stored."""
        return read_arrays(self.record, get_fit_path(self.attempt.directory, stage))

    def has_adapter(self, adapter: str) -> bool:
        """Return whether the attempt has stored the trained adapter named `adapter`."""
        return self.attempt.files.keys() >= set(get_adapter_paths(self.attempt.directory, adapter))

    def read_adapter(self, name: str) -> dict[str, bytes]:
        """Return the files of the trained adapter `name`, by file name."""
        files = get_adapter_paths(self.attempt.directory, name)
        return {file.rpartition("/")[2]: self.record.read(file) for file in files}

    def _read_part(self, row_range: RowRange) -> _DecodedPart:
        instances = self.read_instances(row_range, ["requests", "prompt_sha256"])
        tokens_file = get_part_path(self.attempt.directory, row_range, "tokens")
        arrays_file = get_part_path(self.attempt.directory, row_range, "arrays")
        arrays: dict[tuple[int, int], KeptArrays] = defaultdict(KeptArrays)
        try:
            tokens = TokenRows(read_table(self.record, tokens_file))
            if arrays_file in self.record.files:
                for key, array in read_arrays(self.record, arrays_file).items():
                    row, request, name = key.split("/")
                    arrays[int(row), int(request)][name] = array
        except (KeyError, ValueError, TypeError, AttributeError, pa.ArrowException) as error:
            raise RecordError(f"{tokens_file} or its arrays are malformed: {error}") from None
        requests = instances["requests"].to_numpy()
        return _DecodedPart(requests, instances["prompt_sha256"], tokens, arrays)
