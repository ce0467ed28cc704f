"""JSON Lines. Arrow parses each regular block and Python parses the others, with equal results."""

import io
from collections.abc import Iterator, Sequence
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc
lazy import pyarrow.json as arrow_json

from ledgers.arrow_buffers import copy_to_arrow
from prereg.readers.columns import MAX_EXACT_INTEGER
from prereg.readers.input_file import InputFile, parse_json_lines
from prereg.readers.json_objects import build_object_batch, map_column_keys, wrap_objects
from prereg.readers.rows import Batch, RowSource, build_locator

_SCHEMA_ROW_COUNT = 10_000
_ARROW_TYPES = {str: pa.string(), bool: pa.bool_()}


def stream_json_lines(file: InputFile) -> RowSource:
    """Open `file` for streaming. The keys of its first rows are the columns."""
    first_rows = (row for _, row in islice(file.iter_objects(), _SCHEMA_ROW_COUNT))
    keys = map_column_keys(first_rows, file.name)

    def read_batches(columns: Sequence[str]) -> Iterator[Batch]:
        selected_keys = {column: keys[column] for column in columns}
        line_number = 1
        for block in file.iter_blocks():
            arguments = (block, line_number, selected_keys, file.name)
            yield _parse_with_arrow(*arguments) or _parse_with_python(*arguments)
            line_number += block.count("\n")

    return RowSource(file.name, tuple(keys), read_batches)


def load_json_lines(file: InputFile) -> RowSource:
    """Read `file` into memory, so that every key is a column and each column has one type."""
    rows = dict(file.iter_objects())
    locate = build_locator(f"{file.name}, line", list(rows))
    return wrap_objects(list(rows.values()), file.name, locate)


def _parse_with_python(block: str, line_number: int, keys: dict[str, str], name: str) -> Batch:
    rows = dict(parse_json_lines(io.StringIO(block), name, line_number))
    return build_object_batch(list(rows.values()), keys, build_locator(f"{name}, line", list(rows)))


def _parse_with_arrow(
    block: str, line_number: int, keys: dict[str, str], name: str
) -> Batch | None:
    """Return None unless each line of `block` has an object with the types of the first."""
    _, first_row = next(parse_json_lines(io.StringIO(block), name, line_number), (0, {}))
    # Arrow's type inference would rewrite text that resembles a date.
    types = {key: _ARROW_TYPES.get(type(first_row.get(key)), "float64") for key in keys.values()}
    data = block.encode()
    try:
        table = arrow_json.read_json(
            copy_to_arrow(data),
            arrow_json.ReadOptions(use_threads=False, block_size=len(data)),
            arrow_json.ParseOptions(pa.schema(types), unexpected_field_behavior="ignore"),
        )
    except pa.ArrowInvalid:
        return None
    line_numbers = range(line_number, line_number + block.rstrip().count("\n") + 1)
    if len(table) != len(line_numbers) or any(map(_has_inexact_integer, table.columns)):
        return None
    arrays = {column: table[key].combine_chunks() for column, key in keys.items()}
    return Batch(arrays, len(table), build_locator(f"{name}, line", line_numbers))


def _has_inexact_integer(column: pa.ChunkedArray) -> bool:
    is_float = column.type == pa.float64()
    return is_float and (pc.max(pc.abs(column)).as_py() or 0) >= MAX_EXACT_INTEGER
