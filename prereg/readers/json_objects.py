"""JSON objects as rows: strict parsing, dotted paths, and Python values as Arrow columns."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from harness.errors import InputError
from prereg.readers import limits
from prereg.readers.columns import to_texts
from prereg.readers.dialect import create_encoding_error
from prereg.readers.rows import Batch, Locator, RowSource, index_columns

type JsonObject = dict[str, Any]


def parse_json(text: str, location: str) -> Any:
    """Parse `text` as one JSON document. `location` is its name in messages.

    Raises:
        InputError: `text` is invalid, or has a duplicate key, of which either value may be meant.
    """

    def build_object(pairs: list[tuple[str, Any]]) -> JsonObject:
        result = dict(pairs)
        if len(result) < len(pairs):
            ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
            raise InputError(f'{location}: the key "{key}" is given twice. Keep one.')
        return result

    try:
        return json.loads(text, object_pairs_hook=build_object)
    except RecursionError:
        raise limits.create_nesting_error(location) from None
    except ValueError as error:
        if "\0" in text[:4]:
            raise create_encoding_error(location) from None
        raise InputError(
            f"{location} is not valid JSON: {str(error).replace('line 1 column', 'column')}. "
            "Check that it is not truncated, and has no comment or code fence. A .jsonl file has "
            "one complete object on each line, and a .json file has one document."
        ) from None


def require_object(value: Any, location: str) -> JsonObject:
    """Return `value`, or raise `InputError` for `location` if it is not a JSON object."""
    if not isinstance(value, dict):
        raise InputError(
            f'{location} is not an object. Write each row as {{"column": value, ...}}.'
        )
    return value


def get_nested_value(value: Any, path: str) -> Any:
    """Return the part of `value` at the dotted `path`, or None.

    A component is an object's key or a list's index. A key may itself contain dots.
    """
    if isinstance(value, list):
        index, _, remainder = path.partition(".")
        if not (index.isdecimal() and int(index) < len(value)):
            return None
        return get_nested_value(value[int(index)], remainder) if remainder else value[int(index)]
    if not isinstance(value, dict):
        return None
    if path in value:
        return value[path]
    for key, remainder in split_path(path):
        if key in value:
            return get_nested_value(value[key], remainder)
    return None


def split_path(path: str) -> list[tuple[str, str]]:
    """Return each split of `path` at a dot, with the longest prefix first."""
    dots = [index for index, character in enumerate(path) if character == "."]
    return [(path[:index], path[index + 1 :]) for index in reversed(dots)]


def prefix_keys(prefix: str, fields: Mapping[str, Any] | None) -> JsonObject:
    """Return `fields` with each key as the dotted path `prefix`.KEY."""
    return {f"{prefix}.{key}": value for key, value in (fields or {}).items()}


def map_column_keys(objects: Iterable[JsonObject], name: str) -> dict[str, str]:
    """Map each normalized column name to its key in `objects`, the rows of the file `name`."""
    keys = list({key: None for row in objects for key in row})
    return {column: keys[index] for column, index in index_columns(keys, name).items()}


def build_object_batch(
    objects: Sequence[JsonObject], keys: Mapping[str, str], locate: Locator
) -> Batch:
    """Return `objects` as a batch. `keys` maps each column to its key in the objects."""
    arrays = {
        column: to_array([row.get(key) for row in objects], f'{locate(0)} on, "{column}"')
        for column, key in keys.items()
        if objects
    }
    return Batch(arrays, len(objects), locate)


def wrap_objects(objects: Sequence[JsonObject], name: str, locate: Locator) -> RowSource:
    """Return the in-memory rows `objects` of the file `name` as a source."""
    keys = map_column_keys(objects, name)

    def read_batches(columns: Sequence[str]) -> list[Batch]:
        return [build_object_batch(objects, {column: keys[column] for column in columns}, locate)]

    def read_values(column: str) -> list[Any]:
        return [row.get(keys[column]) for row in objects]

    return RowSource(name, tuple(keys), read_batches, read_json_values=read_values)


def to_array(values: list[Any], location: str) -> pa.Array:
    """Convert `values` to an array of their common type, or to text if they have none."""
    if _has_common_type(values, location, limits.NESTING_DEPTH):
        with suppress(OverflowError, pa.ArrowInvalid, pa.ArrowTypeError):
            return pa.array(values)
    floats = pa.array([value if isinstance(value, float) else None for value in values], "float64")
    return pc.coalesce(to_texts(floats), pa.array(map(_to_text, values), pa.string()))


def _has_common_type(values: list[Any], location: str, max_depth: int) -> bool:
    """Check types here, because pyarrow converts true to 1.0 and a string among lists to a list."""
    if max_depth < 0:
        raise limits.create_nesting_error(location)
    present = [value for value in values if value is not None]
    types = set(map(type, present))
    if types == {list}:
        elements = [element for value in present for element in value]
        return _has_common_type(elements, location, max_depth - 1)
    if types == {dict}:
        keys = {key for value in present for key in value}
        return 0 < len(keys) <= limits.OBJECT_FIELDS and all(
            _has_common_type([value.get(key) for value in present], location, max_depth - 1)
            for key in keys
        )
    return len(types) <= 1 or types == {int, float}


def _to_text(value: Any) -> str | None:
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return None if value is None else str(value)
