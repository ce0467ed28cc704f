"""Find the header among the first rows of a delimited file or a worksheet."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from prereg.readers.column_names import resolve_column
from prereg.readers.rows import normalize_header

SAMPLE_ROW_COUNT = 100
"""The number of non-blank rows in which the header is searched."""

_COMMA_DECIMAL = re.compile(r"[+-]?\d+,\d+([eE][+-]?\d+)?")
_POINT_DECIMAL = re.compile(r"[+-]?[\d,]*\.\d+([eE][+-]?\d+)?")
_COMMA_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


@dataclass(frozen=True)
class HeaderMatch:
    """The best header of a sample of rows.

    Attributes:
        index: The header's index in the sample.
        match_count: The number of expected columns that it has.
        regular_share: The share of the later rows that have its width.
    """

    index: int
    match_count: int
    regular_share: float


def is_blank(cells: Iterable[str]) -> bool:
    """Return whether `cells` hold only whitespace."""
    return not "".join(cells).strip()


def find_header(rows: Sequence[Sequence[str]], expected_columns: Sequence[str]) -> HeaderMatch:
    """Return the first of the non-blank `rows` that has the most `expected_columns`.

    If no row has any, the header is the first row that names every column in use.
    """
    expected = {normalize_header(column).casefold() for column in expected_columns}
    counts = [
        len(expected.intersection(normalize_header(cell).casefold() for cell in cells))
        for cells in rows
    ]
    index = counts.index(max(counts)) if any(counts) else _find_first_full_row(rows)
    are_regular = [len(cells) == len(rows[index]) for cells in rows[index + 1 :]] or [True]
    return HeaderMatch(index, counts[index], sum(are_regular) / len(are_regular))


def has_decimal_commas(rows: Sequence[Sequence[str]], expected_columns: Sequence[str]) -> bool:
    """Return whether the numbers in `rows`, which start with the header, prove a decimal comma.

    0,5 proves it and 1,234 does not. One number with a decimal point disproves it. The
    `expected_columns` decide if they hold such numbers, and otherwise all columns do.
    """
    headers = [normalize_header(header) for header in rows[0]]
    resolved = filter(None, (resolve_column(name, headers) for name in expected_columns))
    indices = {headers.index(column) for column, _ in resolved}
    numbers = [
        (index, cell.strip())
        for row in rows[1:]
        for index, cell in enumerate(row)
        if _COMMA_DECIMAL.fullmatch(cell.strip()) or _POINT_DECIMAL.fullmatch(cell.strip())
    ]
    cells = [cell for index, cell in numbers if index in indices] or [cell for _, cell in numbers]
    return not any(map(_POINT_DECIMAL.fullmatch, cells)) and any(
        _COMMA_DECIMAL.fullmatch(cell) and not _COMMA_THOUSANDS.fullmatch(cell) for cell in cells
    )


def _find_first_full_row(rows: Sequence[Sequence[str]]) -> int:
    """Return the first row with a value in each column that at least half of the rows fill.

    The first such column is exempt, since pandas and R leave an index column unnamed.
    """
    filled = [{index for index, cell in enumerate(cells) if cell.strip()} for cells in rows]
    counts = Counter(index for indices in filled for index in indices)
    required = sorted(index for index, count in counts.items() if 2 * count >= len(rows))[1:]
    return next((index for index, indices in enumerate(filled) if indices.issuperset(required)), 0)
