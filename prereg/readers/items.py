"""Read an items file into one table.

A record stores the file's bytes and parses them on every read. A delimited file that is readable
with no detection is therefore always read that way, so that a record's items never change.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from harness.errors import InputError
from prereg.readers import limits
from prereg.readers.column_names import find_column, resolve_column
from prereg.readers.delimited import read_delimited
from prereg.readers.delimited_layout import DEFAULT_DELIMITERS, detect_layout, read_default_layout
from prereg.readers.dialect import Dialect, translate_read_errors
from prereg.readers.input_file import InputFile
from prereg.readers.json_objects import get_nested_value
from prereg.readers.jsonlines import load_json_lines
from prereg.readers.parquet_pandas import read_parquet
from prereg.readers.registry import get_table_reader
from prereg.readers.rows import RowSource

# Small batches stop a Parquet file that decompresses past the limit before it fills the memory.
_PARQUET_BATCH_ROWS = 256


def read_items(
    path: Path,
    dialect: Dialect | None = None,
    name: str | None = None,
    expected_columns: Sequence[str] = (),
) -> pa.Table:
    """Read the items file at `path`. Text is preserved exactly, spaces included.

    Args:
        name: The file's name in messages.
        expected_columns: The plan's column names. Each that the file has in another letter case
            is renamed, and each dotted path is appended as a column.

    Raises:
        InputError: The file is unreadable, malformed, empty or too large.
    """
    file = InputFile(path, name or path.name, dialect or Dialect(), tuple(expected_columns))
    with translate_read_errors(file.name):
        limits.check_in_memory_size(path.stat().st_size, file.name)
        table = _read_without_detection(file) or _collect_table(_open_items(file))
        for column in expected_columns:
            table = _bind_column(table, column, expected_columns)
    return table


def read_exact_values(
    path: Path, dialect: Dialect, name: str, expected_columns: Sequence[str], table: pa.Table
) -> dict[str, list[Any]]:
    """Return the columns of a JSON file that `table`, the result of `read_items`, may have changed.

    A column of `table` has one type. An integer among floats becomes a float there, and a list
    among other types becomes JSON text.
    """
    file = InputFile(path, name, dialect, tuple(expected_columns))
    if not (file.is_json_lines or file.suffix == ".json"):
        return {}
    source, columns = _open_items(file), {}
    for field in table.schema:
        is_float = field.type in (pa.float64(), pa.list_(pa.float64()))
        resolved = resolve_column(field.name, source.columns)
        if resolved and source.read_json_values and (is_float or field.type == pa.string()):
            values = source.read_json_values(resolved.column)
            if resolved.path:
                values = [get_nested_value(value, resolved.path) for value in values]
            columns[field.name] = [
                exact if exact is not None and (is_float or isinstance(exact, list)) else converted
                for exact, converted in zip(values, table[field.name].to_pylist(), strict=True)
            ]
    return columns


def check_items_layout(
    path: Path, dialect: Dialect, name: str, expected_columns: Sequence[str]
) -> None:
    """Check that `read_items`, with the same arguments, neither merges rows nor reads a title.

    Raises:
        InputError: A quote in a TSV joins rows, or the first row does not seem to be the header.
    """
    file = InputFile(path, name, dialect, tuple(expected_columns))
    if file.suffix not in DEFAULT_DELIMITERS:
        return
    default, detected = None, detect_layout(file)
    with suppress(InputError):
        default = read_default_layout(file)
    if default is None or (detected.has_quoting and detected.headers == default.headers):
        return
    if _read_without_detection(file) is None:
        return
    if not detected.has_quoting:
        raise InputError(
            f"{name}: a cell starts with a quote that is closed on a later line, which joins "
            "several rows into one. Remove the quote, or save the file as CSV or JSON Lines."
        )
    if detected.header_number != default.header_number:
        raise InputError(
            f"{name}: row {detected.header_number} seems to be the header, and not row "
            f"{default.header_number}. Delete the rows above the header, or name every column."
        )


def _read_without_detection(file: InputFile) -> pa.Table | None:
    if file.suffix in DEFAULT_DELIMITERS:
        with suppress(InputError):
            source = read_delimited(file, read_default_layout(file))
            if set(file.expected_columns) <= set(source.columns):
                return _collect_table(source)
    return None


def _open_items(file: InputFile) -> RowSource:
    read_table = get_table_reader(file)
    if file.is_json_lines:
        return load_json_lines(file)
    return (
        read_parquet(file, _PARQUET_BATCH_ROWS) if file.suffix == ".parquet" else read_table(file)
    )


def _collect_table(source: RowSource) -> pa.Table:
    tables, byte_count = [], 0
    for batch in source.iter_batches(source.columns):
        tables.append(pa.table(batch.arrays))
        byte_count += tables[-1].nbytes
        limits.check_in_memory_size(byte_count, source.name)
    if not tables:
        raise InputError(f"{source.name} has no rows. Add a row for each item.")
    return pa.concat_tables(tables).combine_chunks()


def _bind_column(table: pa.Table, column: str, expected_columns: Sequence[str]) -> pa.Table:
    resolved = resolve_column(column, table.column_names)
    if resolved is None or column in table.column_names:
        return table
    if not resolved.path and resolved.column not in expected_columns:
        return table.rename_columns({resolved.column: column})
    values = find_column(table, column)
    return table if values is None else table.append_column(column, values)
