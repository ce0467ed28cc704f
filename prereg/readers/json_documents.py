"""The rows of a JSON document: an array or an object, at the top level or at `rows_at`."""

from collections.abc import Iterator
from typing import Any

from harness.errors import InputError
from prereg.readers.dialect import format_option
from prereg.readers.input_file import InputFile
from prereg.readers.json_objects import JsonObject, get_nested_value, require_object, wrap_objects
from prereg.readers.rows import RowSource, build_locator

_MAX_SEARCH_DEPTH = 4
_MAX_LISTED_PATHS = 8


def read_json_document(file: InputFile) -> RowSource:
    """Read the rows of `file.document`.

    Without `rows_at`, an object is read only if one part of it can hold the rows.

    Raises:
        InputError: The rows are absent, or several parts of the document could be the rows.
    """
    path = file.dialect.rows_at
    if path is None and isinstance(file.document, dict):
        path = _find_rows_path(file)
    container = get_nested_value(file.document, path) if path else file.document
    location = f"{file.name}, {path}" if path else file.name
    if isinstance(container, list):
        locate = build_locator(f"{location}, object", range(1, len(container) + 1))
        rows = [require_object(row, locate(index)) for index, row in enumerate(container)]
    elif isinstance(container, dict) and _is_column_oriented(container, file):
        rows = _transpose_columns(container, location)
        locate = build_locator(f"{location}, row", range(1, len(rows) + 1))
    elif isinstance(container, dict):
        keyed_rows = list(_iter_keyed_rows(container))
        rows = [row for _, row in keyed_rows]
        locate = build_locator(f"{location}, key", [f'"{key}"' for key, _ in keyed_rows])
    else:
        problem = f'has no array or object at "{path}"' if path else "is not an array or an object"
        raise InputError(f"{file.name} {problem}. {_suggest_paths(file)}")
    return wrap_objects(rows, file.name, locate)


def _find_rows_path(file: InputFile) -> str:
    """Return the path of the only candidate for the rows. The top level's path is empty."""
    if _is_column_oriented(file.document, file):
        return ""
    candidates = dict(_iter_candidates(file.document))
    paths = list(candidates)
    if len(paths) > 1:
        expected = {column.partition(".")[0].casefold() for column in file.expected_columns}
        paths = [path for path in paths if expected & set(map(str.casefold, candidates[path]))]
    if len(paths) != 1:
        raise InputError(f"{file.name} is not an array of objects. {_suggest_paths(file)}")
    return paths[0]


def _iter_candidates(
    value: Any, key_path: tuple[str, ...] = ()
) -> Iterator[tuple[str, JsonObject]]:
    """Yield the path and the first row of each part of `value` that has the shape of a table."""
    if _is_object_array(value):
        yield ".".join(key_path), value[0]
    elif isinstance(value, dict) and len(key_path) <= _MAX_SEARCH_DEPTH:
        members = list(value.values())
        are_rows = len(members) > 1 and all(
            isinstance(member, dict) and member.keys() == members[0].keys() for member in members
        )
        if are_rows and members[0] and not any(map(_is_object_array, members[0].values())):
            yield ".".join(key_path), members[0]
        else:
            for key, member in value.items():
                yield from _iter_candidates(member, (*key_path, key))


def _is_object_array(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _suggest_paths(file: InputFile) -> str:
    paths = [path for path, _ in _iter_candidates(file.document) if path]
    advice = (
        f"Name the array or object that holds the rows with "
        f"{format_option('rows_at', paths[0] if paths else 'PATH')}."
    )
    if len(paths) > 1:
        advice += f" Candidates include {', '.join(paths[:_MAX_LISTED_PATHS])}."
    return advice


def _is_column_oriented(container: JsonObject, file: InputFile) -> bool:
    """Return whether each key is a column, as pandas writes with orient "columns" or "list"."""
    members = list(container.values())
    if members and all(isinstance(member, list) for member in members):
        return not any(map(_is_object_array, members))
    expected = {column.casefold() for column in file.expected_columns}
    has_expected_key = any(key.casefold() in expected for key in container)
    return has_expected_key and all(isinstance(member, dict) for member in members)


def _transpose_columns(columns: JsonObject, location: str) -> list[JsonObject]:
    if len({len(values) for values in columns.values()}) > 1:
        raise InputError(f"{location}: the columns differ in length. Give each one value per row.")
    rows: dict[object, JsonObject] = {}
    for column, values in columns.items():
        for label, value in values.items() if isinstance(values, dict) else enumerate(values):
            rows.setdefault(label, {})[column] = value
    return list(rows.values())


def _iter_keyed_rows(container: JsonObject) -> Iterator[tuple[str, JsonObject]]:
    """Yield each member as a row with the column `key`. A list yields one row per `sample`."""
    for key, member in container.items():
        is_list = isinstance(member, list)
        for index, value in enumerate(member if is_list else [member]):
            labels = {"key": key, "sample": index} if is_list else {"key": key}
            yield key, labels | (value if isinstance(value, dict) else {"value": value})
