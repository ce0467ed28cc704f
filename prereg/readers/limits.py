"""Size limits of input files. Each is far above real use."""

from harness.errors import InputError

ROW_BYTES = 16 << 20
"""One row of a delimited or JSON Lines file."""

IN_MEMORY_BYTES = 1 << 30
"""Input that is held in memory at once: an items file, a .json file, a workbook, a ZIP member."""

ARCHIVE_BYTES = 64 << 30
"""The uncompressed size of all members of an archive."""

ARCHIVE_RATIO = 1000
"""The compression ratio of an archive."""

OBJECT_FIELDS = 1000
"""The distinct keys in a column of objects. With more, the objects are stored as JSON text."""

SHEET_CELLS = 50_000_000
"""The cells in the bounding rectangle of a worksheet, empty cells included."""

COLUMNS = 10_000
NESTING_DEPTH = 50


def check_in_memory_size(byte_count: int, name: str) -> None:
    """Raise `InputError` if the `byte_count` of the file `name` exceeds `IN_MEMORY_BYTES`."""
    if byte_count > IN_MEMORY_BYTES:
        raise InputError(
            f"{name} is larger than {IN_MEMORY_BYTES >> 20} MiB, the limit for input that is read "
            "into memory. Keep only the columns that the plan uses. Results may also be split, "
            "or saved as CSV, JSON Lines or Parquet."
        )


def create_row_size_error(location: str) -> InputError:
    """Return the error for a row at `location` that exceeds `ROW_BYTES`."""
    return InputError(
        f"{location}: a row is longer than the limit of {ROW_BYTES >> 20} MiB. "
        "Check its quotes and line breaks, or remove the long column."
    )


def create_nesting_error(location: str) -> InputError:
    """Return the error for a JSON value at `location` that exceeds `NESTING_DEPTH`."""
    return InputError(
        f"{location}: values nest deeper than the limit of {NESTING_DEPTH}. Flatten them."
    )
