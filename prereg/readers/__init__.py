"""Readers of results files, items files and evaluation logs. A file is read exactly or refused."""

from prereg.readers.column_names import find_column
from prereg.readers.columns import check_letter_case, to_codes, to_numbers, to_texts
from prereg.readers.delimited import count_open_lines
from prereg.readers.dialect import Dialect
from prereg.readers.items import check_items_layout, read_exact_values, read_items
from prereg.readers.log_metadata import LogMetadata, strip_local_path
from prereg.readers.registry import find_log_files, find_table_files, open_rows
from prereg.readers.rows import Batch, RowSource
from prereg.readers.wide_tables import unpivot_rows

__all__ = [
    "Batch",
    "Dialect",
    "LogMetadata",
    "RowSource",
    "check_items_layout",
    "check_letter_case",
    "count_open_lines",
    "find_column",
    "find_log_files",
    "find_table_files",
    "open_rows",
    "read_exact_values",
    "read_items",
    "strip_local_path",
    "to_codes",
    "to_numbers",
    "to_texts",
    "unpivot_rows",
]
