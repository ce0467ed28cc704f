"""Delimited text. Every cell is a string, and rows are numbered as in a spreadsheet.

Arrow parses regular blocks in parallel. From the first irregular block on, the csv module parses
the file, with equal results; it also reports every syntax error.
"""

import csv
import io
import os
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv
from numpy.typing import NDArray

from harness.errors import InputError
from ledgers.arrow_buffers import copy_to_arrow
from prereg.readers import limits
from prereg.readers.delimited_layout import DelimitedLayout, detect_layout, raise_field_size_limit
from prereg.readers.dialect import Dialect, format_option, translate_read_errors
from prereg.readers.headers import is_blank
from prereg.readers.input_file import InputFile
from prereg.readers.rows import Batch, RowSource, build_locator, index_columns

type _ParsedBlock = tuple[dict[str, pa.Array], NDArray[np.bool_]]

_MAX_PARSER_THREADS = 4
_BATCH_CELLS = 1 << 19
_QUOTE = ord('"')
_QUOTE_SCAN_BYTES = 1 << 18  # The index arrays of one scan fit in the CPU cache.


def read_delimited(file: InputFile, layout: DelimitedLayout | None = None) -> RowSource:
    """Open `file` for streaming, with `layout` or else with the detected layout."""
    layout = layout or detect_layout(file)
    indices = index_columns(layout.headers, file.name)

    def read_batches(columns: Sequence[str]) -> Iterator[Batch]:
        return _iter_batches(file, layout, {column: indices[column] for column in columns})

    return RowSource(file.name, tuple(indices), read_batches)


def count_open_lines(path: Path, dialect: Dialect) -> int:
    """Return how many lines the last row of `path` has, if the file ends within a quoted cell.

    The result is 0 for any other file, including one that is unreadable under `dialect`.
    """
    file, closed_line_count = InputFile(path, path.name, dialect), 0
    try:
        with translate_read_errors(file.name):
            reader = detect_layout(file).create_reader(file.iter_lines(), strict=True)
            with raise_field_size_limit():
                for _ in reader:
                    closed_line_count = reader.line_num
    except csv.Error as error:
        if str(error) == "unexpected end of data":
            return reader.line_num - closed_line_count
    except InputError:
        pass  # Reading the file's rows reports it.
    return 0


def _iter_batches(
    file: InputFile, layout: DelimitedLayout, indices: Mapping[str, int]
) -> Iterator[Batch]:
    blocks = file.iter_blocks(newline="", skipped_line_count=layout.header_line_count)
    row_number = layout.header_number + 1
    thread_count = min(os.process_cpu_count() or 1, _MAX_PARSER_THREADS)
    pending: deque[tuple[str, Future[_ParsedBlock | None]]] = deque()
    with ThreadPoolExecutor(thread_count) as pool:
        while True:
            for block in islice(blocks, thread_count + 1 - len(pending)):
                pending.append((block, pool.submit(_parse_with_arrow, block, layout, indices)))
            if not pending or (parsed := pending[0][1].result()) is None:
                break
            pending.popleft()
            arrays, is_used = parsed
            row_numbers = row_number + np.flatnonzero(is_used)
            locate = build_locator(f"{file.name}, row", row_numbers)
            yield Batch(arrays, len(row_numbers), locate, layout.decimal)
            row_number += len(is_used)
    remaining_blocks = chain((block for block, _ in pending), blocks)
    lines = chain.from_iterable(io.StringIO(block, newline="") for block in remaining_blocks)
    yield from _parse_with_python(lines, row_number, layout, indices, file.name)


def _parse_with_arrow(
    block: str, layout: DelimitedLayout, indices: Mapping[str, int]
) -> _ParsedBlock | None:
    """Return the columns of the non-blank rows and their mask, or None if `block` is irregular."""
    data = block.encode()
    # Arrow would drop a byte-order mark at the start of every block.
    if layout.skips_spaces or block.startswith("\ufeff"):
        return None
    if layout.has_quoting and not _has_regular_quotes(data, layout.delimiter):
        return None
    names = [str(index) for index in range(len(layout.headers))]
    try:
        table = arrow_csv.read_csv(
            copy_to_arrow(data),
            arrow_csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
            arrow_csv.ParseOptions(
                delimiter=layout.delimiter,
                quote_char='"' if layout.has_quoting else False,
                newlines_in_values=layout.has_quoting,
                ignore_empty_lines=False,
            ),
            arrow_csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
            ),
        )
    except pa.ArrowInvalid:
        return None
    is_used = ~_find_blank_rows(table)
    table = table if is_used.all() else table.filter(is_used)
    return {column: table[index].combine_chunks() for column, index in indices.items()}, is_used


def _has_regular_quotes(data: bytes, delimiter: str) -> bool:
    """Return whether every quote in `data` opens a cell, closes one or is doubled inside one.

    Arrow accepts an unclosed quote, and reads all later rows into that cell.
    """
    if b'"' not in data:
        return True
    characters, boundaries = np.frombuffer(data, np.uint8), f'{delimiter}\r\n"'.encode()
    quote_count = 0
    for start in range(0, len(data), _QUOTE_SCAN_BYTES):
        indices = np.flatnonzero(characters[start : start + _QUOTE_SCAN_BYTES] == _QUOTE)
        opening, closing = indices[quote_count % 2 :: 2], indices[1 - quote_count % 2 :: 2]
        for neighbor_indices in (opening + (start - 1), closing + (start + 1)):
            # At either end of `data`, clipping selects the quote itself.
            neighbors = characters.take(neighbor_indices, mode="clip")
            if neighbors.tobytes().translate(None, delete=boundaries):
                return False
        quote_count += len(indices)
    return quote_count % 2 == 0


def _find_blank_rows(table: pa.Table) -> NDArray[np.bool_]:
    is_blank_row = np.ones(len(table), dtype=np.bool_)
    for cells in table.columns:
        is_blank_row &= pc.utf8_is_space(cells).fill_null(True).to_numpy()
        if not is_blank_row.any():
            break
    return is_blank_row


def _parse_with_python(
    lines: Iterator[str],
    row_number: int,
    layout: DelimitedLayout,
    indices: Mapping[str, int],
    name: str,
) -> Iterator[Batch]:
    """Yield the rows in `lines`, of which the first has `row_number`."""
    reader, width = layout.create_reader(lines, strict=True), len(layout.headers)
    while True:
        rows: dict[int, list[str]] = {}
        start_number, character_count = row_number, 0
        try:
            with raise_field_size_limit():
                for cells in islice(reader, _BATCH_CELLS // width):
                    if not is_blank(cells):
                        if len(cells) != width:
                            raise _create_width_error(f"{name}, row {row_number}", cells, layout)
                        rows[row_number] = cells
                    row_number += 1
                    if (
                        character_count := character_count + sum(map(len, cells))
                    ) > limits.ROW_BYTES:
                        break
        except csv.Error as error:
            raise InputError(
                f"{name}, row {row_number}: a quoted cell is not closed correctly ({error}). "
                'Close the quote, and write "" for a quote inside the cell.'
            ) from None
        if row_number == start_number:
            return
        arrays = {
            column: pa.array([cells[index] or None for cells in rows.values()], pa.string())
            for column, index in indices.items()
        }
        yield Batch(arrays, len(rows), build_locator(f"{name}, row", list(rows)), layout.decimal)


def _create_width_error(location: str, cells: list[str], layout: DelimitedLayout) -> InputError:
    advice = f"quote any cell that contains {layout.delimiter!r}"
    if not layout.has_quoting:
        advice = "save the file as CSV if a cell contains a tab or a line break"
    return InputError(
        f'{location}: {len(cells)} cells, starting with "{cells[0][:40]}", but the header has '
        f"{len(layout.headers)}. Remove any line that is not a row, and {advice}. "
        f"For another delimiter, pass {format_option('delimiter', ';')}."
    )
