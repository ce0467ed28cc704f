"""Resolve the plan's column names in a file: in another letter case, or as dotted paths."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from prereg.readers import limits
from prereg.readers.json_objects import get_nested_value, split_path, to_array
from prereg.readers.rows import Batch, RowSource, normalize_header


class ColumnPath(NamedTuple):
    """A stored column, and the dotted path within its values. `path` is empty for the column."""

    column: str
    path: str = ""


def resolve_column(name: str, columns: Sequence[str]) -> ColumnPath | None:
    """Find `name` in `columns`: exactly, as the only case-insensitive match, or as a path."""
    for prefix, path in [(normalize_header(name), ""), *split_path(normalize_header(name))]:
        if prefix in columns:
            return ColumnPath(prefix, path)
        matches = [column for column in columns if column.casefold() == prefix.casefold()]
        if len(matches) == 1:
            return ColumnPath(matches[0], path)
    return None


def find_column(table: pa.Table, name: str) -> pa.Array | pa.ChunkedArray | None:
    """Return the values that `name` selects in `table`, or None. See `resolve_column`."""
    resolved = resolve_column(name, table.column_names)
    if resolved is None:
        return None
    values = _select_path(table[resolved.column], resolved.path)
    return None if resolved.path and values.null_count == len(values) else values


def bind_columns(source: RowSource, names: Sequence[str]) -> RowSource:
    """Return `source` with a column for each of `names` that `resolve_column` finds.

    A dotted path must have a value in the first batch.
    """
    bindings: dict[str, ColumnPath] = {}
    for name in map(normalize_header, names):
        resolved = resolve_column(name, source.columns)
        if resolved and name not in source.columns and name not in source.column_errors:
            bindings[name] = resolved
    nested = {name: resolved for name, resolved in bindings.items() if resolved.path}
    if nested:
        table = _read_first_table(source, [resolved.column for resolved in nested.values()])
        for name in nested:
            if find_column(table, name) is None:
                del bindings[name]
    return _add_columns(source, bindings)


def add_nested_columns(source: RowSource) -> RowSource:
    """Return `source` with a column for each nested scalar field of its first batch."""
    bindings = {
        f"{field.name}.{path}": ColumnPath(field.name, path)
        for field in _read_first_table(source, source.columns).schema
        for path in _iter_scalar_paths(field.type)
        if f"{field.name}.{path}" not in source.columns
    }
    return source if len(bindings) > limits.OBJECT_FIELDS else _add_columns(source, bindings)


def _read_first_table(source: RowSource, columns: Sequence[str]) -> pa.Table:
    batch = next(source.iter_batches(columns), None)
    return pa.table(batch.arrays if batch else {})


def _iter_scalar_paths(data_type: pa.DataType) -> Iterator[str]:
    for field in data_type if pa.types.is_struct(data_type) else ():
        if not pa.types.is_nested(field.type):
            yield field.name
        yield from (f"{field.name}.{path}" for path in _iter_scalar_paths(field.type))


def _add_columns(source: RowSource, bindings: dict[str, ColumnPath]) -> RowSource:
    def read_batches(columns: Sequence[str]) -> Iterator[Batch]:
        paths = {column: bindings.get(column, ColumnPath(column)) for column in columns}
        for batch in source.iter_batches([resolved.column for resolved in paths.values()]):
            arrays = {
                name: _select_path(batch.arrays[resolved.column], resolved.path)
                for name, resolved in paths.items()
            }
            yield replace(batch, arrays=arrays)

    if not bindings:
        return source
    return replace(source, columns=(*source.columns, *bindings), read=read_batches)


def _select_path(values: pa.Array | pa.ChunkedArray, path: str) -> pa.Array | pa.ChunkedArray:
    if not path:
        return values
    if pa.types.is_struct(values.type):
        for key, remainder in [(path, ""), *split_path(path)]:
            if values.type.get_field_index(key) >= 0:
                return _select_path(pc.struct_field(values, [key]), remainder)
    selected = [get_nested_value(_decode_json(value), path) for value in values.to_pylist()]
    return to_array(selected, f'"{path}"')


def _decode_json(value: Any) -> Any:
    """Decode JSON text, which is how a CSV cell or a column of mixed types stores an object."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value
