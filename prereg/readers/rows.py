"""The result of opening any file: named columns, streamed in batches with row locations."""

import difflib
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from harness.errors import InputError
from harness.spec.layout import Level
from prereg.readers import limits
from prereg.readers.columns import to_codes, to_numbers, to_texts
from prereg.readers.dialect import translate_read_errors
from prereg.readers.log_metadata import LogMetadata

type Locator = Callable[[int], str]

TABLE_KIND = "table"
_MAX_LISTED_COLUMNS = 40


@dataclass(frozen=True)
class Batch:
    """Consecutive rows. `locate(index)` returns a row's location in the file, for messages."""

    arrays: Mapping[str, pa.Array]
    size: int
    locate: Locator
    decimal: str = "."

    def __len__(self) -> int:
        return self.size

    def get_texts(self, column: str) -> pa.StringArray:
        """Return `column` as trimmed text. See `to_texts`."""
        with translate_read_errors(self._format_location(column)):
            return to_texts(self.arrays[column], self._format_location(column))

    def get_numbers(self, column: str, *, allow_missing: bool = False) -> NDArray[np.float64]:
        """Return `column` as numbers, with NaN for a missing value if `allow_missing`."""
        values = self.arrays[column]
        with translate_read_errors(self._format_location(column)):
            return to_numbers(
                values, self.locate, column, allow_missing=allow_missing, decimal=self.decimal
            )

    def get_codes(self, column: str, levels: Sequence[Level] | pa.Array) -> NDArray[np.int64]:
        """Return the index in `levels` of each value of `column`, or -1. See `to_codes`."""
        location = self._format_location(column)
        with translate_read_errors(location):
            return to_codes(self.arrays[column], levels, location, decimal=self.decimal)

    def _format_location(self, column: str) -> str:
        return f'{self.locate(0)}: "{column}"'


@dataclass(frozen=True)
class RowSource:
    """An opened file. A plain table has only `name`, `columns` and `read`.

    A log also has the columns `task`, `question`, `choices` and `target`, where it records them.

    Attributes:
        name: The file's name in messages.
        read: Returns the batches of the given columns. Callers use `iter_batches`.
        kind: The tool that wrote the log, or `TABLE_KIND`.
        id_column: The column that identifies the item within its task.
        implicit_factors: The tool's own factors, which need no declaration at one level.
        measures: The columns whose mean is the tool's own score, with the main one first.
        began: The earliest time at which the evaluation can have started.
        predating_reasons: Why the results may be older than `began`, as clauses about the log.
        reducers: The names of Inspect's epoch reducers.
        questions: A hash of each item's question, by item id.
        notes: A message for the user of a column whose mean is not the tool's score.
        column_errors: The error message for each metric that cannot be a column.
        header: The run's configuration in the tool's own format. It can hold paths and secrets,
            so it must not be written to a record.
        read_json_values: Returns a column as it was parsed from JSON, before it has one type.
    """

    name: str
    columns: tuple[str, ...]
    read: Callable[[Sequence[str]], Iterable[Batch]]
    kind: str = TABLE_KIND
    id_column: str | None = None
    implicit_factors: tuple[str, ...] = ()
    measures: tuple[str, ...] = ()
    metadata: LogMetadata = field(default_factory=LogMetadata)
    began: datetime | None = None
    predating_reasons: tuple[str, ...] = ()
    reducers: tuple[str, ...] = ()
    questions: Mapping[str, str] = field(default_factory=dict)
    notes: Mapping[str, str] = field(default_factory=dict)
    column_errors: Mapping[str, str] = field(default_factory=dict)
    header: Mapping[str, Any] = field(default_factory=dict, repr=False)
    read_json_values: Callable[[str], list[Any]] | None = None

    def iter_batches(self, columns: Sequence[str]) -> Iterator[Batch]:
        """Stream `columns` from the first row. No batch is empty.

        Raises:
            InputError: A column is absent, or the file is malformed.
        """
        for column in columns:
            if normalize_header(column) not in self.columns:
                raise self.create_missing_column_error(column)
        return self._iter_renamed({column: normalize_header(column) for column in columns})

    def refuse_columns(self, errors: Mapping[str, str]) -> RowSource:
        """Return a copy in which reading a key of `errors` raises its message."""
        return replace(
            self,
            columns=tuple(column for column in self.columns if column not in errors),
            measures=tuple(column for column in self.measures if column not in errors),
            column_errors={**self.column_errors, **errors},
        )

    def create_missing_column_error(self, column: str) -> InputError:
        """Return the error for `column`, which the file does not provide."""
        if column in self.column_errors:
            return InputError(f'{self.name}: "{column}" {self.column_errors[column]}')
        names = ", ".join(f'"{name[:60]}"' for name in self.columns[:_MAX_LISTED_COLUMNS])
        if len(self.columns) > _MAX_LISTED_COLUMNS:
            names += f" and {len(self.columns) - _MAX_LISTED_COLUMNS} more"
        by_casefold = {name.casefold(): name for name in self.columns}
        advice = "Use the same name in the file and in the plan."
        if matches := difflib.get_close_matches(column.casefold(), by_casefold, n=1):
            advice = f'The nearest is "{by_casefold[matches[0]]}". Rename it, or change the plan.'
        return InputError(
            f'{self.name} has no column "{column}". Its columns are {names}. {advice}'
        )

    def _iter_renamed(self, headers: Mapping[str, str]) -> Iterator[Batch]:
        with translate_read_errors(self.name):
            for batch in filter(len, self.read(list(dict.fromkeys(headers.values())))):
                arrays = {column: batch.arrays[header] for column, header in headers.items()}
                yield replace(batch, arrays=arrays)


def index_columns(headers: Sequence[str], name: str) -> dict[str, int]:
    """Map each normalized name in `headers` to its index. Unnamed columns are omitted.

    Raises:
        InputError: The file `name` has no named column, a duplicate name or too many columns.
    """
    if len(headers) > limits.COLUMNS:
        raise InputError(
            f"{name} has {len(headers)} columns; the limit is {limits.COLUMNS} columns. "
            "Keep only those that the plan uses."
        )
    columns = [normalize_header(header) for header in headers]
    for column, count in Counter(filter(None, columns)).items():
        if count > 1:
            raise InputError(f'{name} has {count} columns named "{column}". Keep or rename one.')
    if not any(columns):
        raise InputError(f"{name} is empty. Expected named columns and at least one row.")
    return {column: index for index, column in enumerate(columns) if column}


def build_locator(prefix: str, labels: Sequence[object] | NDArray[np.int64]) -> Locator:
    """Return a function from a row's index to `prefix` followed by its entry in `labels`."""
    return lambda index: f"{prefix} {labels[index]}"


def normalize_header(header: str) -> str:
    """Return `header` without surrounding spaces, in Unicode form NFC."""
    return unicodedata.normalize("NFC", header.strip())
