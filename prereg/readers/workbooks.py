"""Excel workbooks. Every cell is read as text, as in a CSV export at full precision."""

import datetime
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import pyarrow as pa
lazy import python_calamine

from harness.errors import InputError
from prereg.readers import limits
from prereg.readers.columns import MAX_EXACT_INTEGER
from prereg.readers.dialect import format_option
from prereg.readers.headers import (
    SAMPLE_ROW_COUNT,
    HeaderMatch,
    find_header,
    has_decimal_commas,
    is_blank,
)
from prereg.readers.input_file import InputFile
from prereg.readers.rows import Batch, RowSource, build_locator, index_columns
from prereg.readers.zip_reader import ZipReader

_CELL_REFERENCE = re.compile(
    rb"""<(?:\w+:)?c\s[^<>]*?\br=["']([A-Z]{1,7})(\d{1,10})["'][^<>]*(?<!/)>"""
)


@dataclass(frozen=True)
class _Sheet:
    """The non-blank rows of a worksheet, by row number, and the best header among them."""

    name: str
    rows: dict[int, list[str]]
    header: HeaderMatch

    @property
    def score(self) -> tuple[int, bool]:
        """The number of expected columns, and whether there are several columns and a row."""
        headers = next(islice(self.rows.values(), self.header.index, None))
        is_table = sum(map(bool, headers)) > 1 and len(self.rows) > self.header.index + 1
        return self.header.match_count, is_table


def read_workbook(file: InputFile) -> RowSource:
    """Read the sheet that `rows_at` names, or else the one with the most expected columns.

    Raises:
        InputError: The workbook is corrupt, too large or empty, or several sheets match equally.
    """
    _check_size(file)
    try:
        sheet = _select_sheet(list(_iter_sheets(file)), file)
    except python_calamine.CalamineError as error:
        raise InputError(
            f"{file.name} is not a readable workbook: {error}. Save it again."
        ) from None
    row_numbers = list(sheet.rows)[sheet.header.index + 1 :]
    headers, *rows = list(sheet.rows.values())[sheet.header.index :]
    indices = index_columns(headers, file.name)
    locate = build_locator(f'{file.name}, sheet "{sheet.name}", row', row_numbers)
    sample = [headers, *rows[:SAMPLE_ROW_COUNT]]
    decimal = "," if has_decimal_commas(sample, file.expected_columns) else file.dialect.decimal

    def read_batches(columns: Sequence[str]) -> list[Batch]:
        arrays = {
            column: pa.array([cells[indices[column]] or None for cells in rows], pa.string())
            for column in columns
        }
        return [Batch(arrays, len(rows), locate, decimal)]

    return RowSource(file.name, tuple(indices), read_batches)


def _check_size(file: InputFile) -> None:
    """Check the size first, since calamine allocates each sheet's full bounding rectangle."""
    archive = ZipReader(file.path, file.name)
    limits.check_in_memory_size(archive.uncompressed_size, file.name)
    for member in archive.members:
        width = height = 0
        for match in _CELL_REFERENCE.finditer(archive.read(member)):
            column_number = sum(
                (code - 64) * 26**power for power, code in enumerate(match[1][::-1])
            )
            width, height = max(width, column_number), max(height, int(match[2]))
        if width * height > limits.SHEET_CELLS:
            raise InputError(
                f"{file.name}: a sheet spans {width * height:,} cells; the limit is "
                f"{limits.SHEET_CELLS:,}. Delete the cells outside the table, or save it as CSV."
            )


def _iter_sheets(file: InputFile) -> Iterator[_Sheet]:
    with python_calamine.CalamineWorkbook.from_path(file.path) as workbook:
        names = workbook.sheet_names
        if file.dialect.rows_at not in (None, *names):
            raise InputError(
                f'{file.name} has no sheet "{file.dialect.rows_at}". '
                f"Its sheets are {', '.join(names)}."
            )
        for name in [file.dialect.rows_at] if file.dialect.rows_at else names:
            sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
            # With errors preserved, #DIV/0! is reported and does not become a missing value.
            values = sheet.to_python(skip_empty_area=False, preserve_errors=True)
            texts = ([_format_cell(value, file.dialect.decimal) for value in row] for row in values)
            rows = {number: cells for number, cells in enumerate(texts, 1) if not is_blank(cells)}
            if sample := list(islice(rows.values(), SAMPLE_ROW_COUNT)):
                yield _Sheet(name, rows, find_header(sample, file.expected_columns))


def _select_sheet(sheets: list[_Sheet], file: InputFile) -> _Sheet:
    if not sheets:
        raise InputError(f"{file.name} is empty. Expected named columns and at least one row.")
    best_score = max(sheet.score for sheet in sheets)
    best, *tied = (sheet for sheet in sheets if sheet.score == best_score)
    if tied:
        names = ", ".join(f'"{sheet.name}"' for sheet in (best, *tied))
        raise InputError(
            f"{file.name}: each of the sheets {names} could hold the rows. "
            f"Name one with {format_option('rows_at', best.name)}."
        )
    return best


def _format_cell(value: Any, decimal: str) -> str:
    if isinstance(value, float):
        is_integer = value.is_integer() and abs(value) < MAX_EXACT_INTEGER
        return str(int(value)) if is_integer else repr(value).replace(".", decimal)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    return value.value if isinstance(value, python_calamine.CellError) else str(value)
