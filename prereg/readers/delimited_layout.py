"""Determine the delimiter, header row, quoting and decimal mark of a delimited file."""

import csv
import re
import threading
from _csv import Reader
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import islice

from harness.errors import InputError
from prereg.readers import limits
from prereg.readers.dialect import create_encoding_error
from prereg.readers.headers import (
    SAMPLE_ROW_COUNT,
    find_header,
    has_decimal_commas,
    is_blank,
)
from prereg.readers.input_file import InputFile

DEFAULT_DELIMITERS = {".csv": ",", ".tsv": "\t", ".txt": "\t"}

_DETECTED_DELIMITERS = ",;\t|"
_SEPARATOR_LINE = re.compile(r'"?sep=([,;\t|: ])"?[,;\t]*\s*', re.IGNORECASE)
# A quote that opens a cell, with no closing quote at the end of a cell on the same line.
_UNCLOSED_QUOTE = re.compile(r'"(?<![^\t\n]")(?!(?:[^"\n]|"")*+"(?:\t|$))')
_FIELD_LIMIT_LOCK = threading.Lock()


@dataclass(frozen=True)
class DelimitedLayout:
    """How a delimited file is written.

    Attributes:
        headers: The cells of the header.
        header_number: The header's row number, from 1.
        header_line_count: The number of lines up to the end of the header.
        has_quoting: Whether a quote at the start of a cell is syntax and not text.
        skips_spaces: Whether spaces after a delimiter precede the opening quotes.
    """

    delimiter: str
    decimal: str
    headers: tuple[str, ...] = ()
    header_number: int = 0
    header_line_count: int = 0
    has_quoting: bool = True
    skips_spaces: bool = False

    def create_reader(self, lines: Iterator[str], *, strict: bool) -> Reader:
        """Return a reader of `lines`. Iterate it under `raise_field_size_limit`."""
        return csv.reader(
            lines,
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.has_quoting else csv.QUOTE_NONE,
            skipinitialspace=self.skips_spaces,
            strict=strict,
        )


@contextmanager
def raise_field_size_limit() -> Iterator[None]:
    """Raise the csv module's process-wide cell size limit to `limits.ROW_BYTES`, and restore it."""
    with _FIELD_LIMIT_LOCK:
        previous_limit = csv.field_size_limit(limits.ROW_BYTES)
        try:
            yield
        finally:
            csv.field_size_limit(previous_limit)


def detect_layout(file: InputFile) -> DelimitedLayout:
    """Return the layout under which the most of `file.expected_columns` appear in one row.

    Ties go to the layout with the most regular rows, and then to the suffix's delimiter.

    Raises:
        InputError: The file is not text in its configured encoding.
    """
    separator_line = _SEPARATOR_LINE.fullmatch(next(file.iter_lines(), ""))
    declared = file.dialect.delimiter or (separator_line and separator_line[1])
    delimiters = declared or dict.fromkeys(DEFAULT_DELIMITERS[file.suffix] + _DETECTED_DELIMITERS)
    best_layout, best_score, best_rows = _create_default_layout(file), (-1, False, 0.0), []
    for delimiter in delimiters:
        for skips_spaces in (False, True):
            layout = DelimitedLayout(delimiter, file.dialect.decimal, skips_spaces=skips_spaces)
            sample = _read_sample(file, layout)[bool(separator_line) :]
            rows = [candidate.headers for candidate in sample]
            if not rows:
                continue
            match = find_header(rows, file.expected_columns)
            is_table = bool(match.match_count) or len(rows[match.index]) > 1
            if (score := (match.match_count, is_table, match.regular_share)) > best_score:
                best_layout, best_score, best_rows = sample[match.index], score, rows[match.index :]
    if (
        best_rows
        and best_layout.delimiter != ","
        and has_decimal_commas(best_rows, file.expected_columns)
    ):
        best_layout = replace(best_layout, decimal=",")
    if best_layout.delimiter == "\t" and _has_stray_quote(file, best_layout):
        best_layout = replace(best_layout, has_quoting=False)
    return best_layout


def read_default_layout(file: InputFile) -> DelimitedLayout:
    """Return the layout with no detection: the first non-blank row is the header.

    Raises:
        InputError: The header is one cell that contains another delimiter.
    """
    layout = _create_default_layout(file)
    layout = next(iter(_read_sample(file, layout)), layout)
    if len(layout.headers) == 1 and set(layout.headers[0]) & set(_DETECTED_DELIMITERS):
        raise InputError(f'{file.name}: the header is one column, "{layout.headers[0][:60]}".')
    return layout


def _create_default_layout(file: InputFile) -> DelimitedLayout:
    delimiter = file.dialect.delimiter or DEFAULT_DELIMITERS[file.suffix]
    return DelimitedLayout(delimiter, file.dialect.decimal)


def _read_sample(file: InputFile, layout: DelimitedLayout) -> list[DelimitedLayout]:
    """Return a copy of `layout` for each of the first non-blank rows, with that row as header."""
    reader = layout.create_reader(file.iter_lines(), strict=False)
    candidates = (
        replace(layout, headers=(*cells,), header_number=number, header_line_count=reader.line_num)
        for number, cells in enumerate(reader, start=1)
        if not is_blank(cells)
    )
    sample: list[DelimitedLayout] = []
    # Under a wrong delimiter, an unclosed quote can exceed the cell size limit.
    with raise_field_size_limit(), suppress(csv.Error):
        sample.extend(islice(candidates, SAMPLE_ROW_COUNT))
    if sample and "\0" in "".join(sample[0].headers):
        raise create_encoding_error(file.name)
    return sample


def _has_stray_quote(file: InputFile, layout: DelimitedLayout) -> bool:
    """Return whether the first quote that its line leaves open is text in an unquoted TSV.

    It is text if that line and the next are both complete rows. In a cell that really spans
    lines, the row's tabs are divided between the lines.
    """
    blocks = file.iter_blocks(skipped_line_count=layout.header_line_count)
    for block in blocks:
        if match := _UNCLOSED_QUOTE.search(block):
            text = block[block.rfind("\n", 0, match.start()) + 1 :] + next(blocks, "")
            lines = islice(filter(str.strip, text.split("\n")), 2)
            return all(line.count("\t") + 1 == len(layout.headers) for line in lines)
    return False
