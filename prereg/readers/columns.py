"""Convert one column to text, to numbers, or to the level indices of a factor.

Surrounding spaces and the Unicode normal form of a value are ignored. Letter case is not.
"""

import unicodedata
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from harness.errors import InputError
from harness.spec.layout import Level
from prereg.readers.dialect import format_option

MAX_EXACT_INTEGER = 2**53
"""A float64 represents every integer below this."""

_NUMBER_PATTERN = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
_MISSING_PATTERN = r"(?i)^([+-]?(nan|inf|infinity)|na|#?n/a|null|none)$"


def to_texts(column: pa.Array | pa.ChunkedArray, name: str = "the column") -> pa.StringArray:
    """Return each value of `column` as trimmed NFC text. An empty value is null.

    Raises:
        InputError: The column, called `name` in the message, holds lists or objects.
    """
    column = _require_scalars(column, name)
    if pa.types.is_dictionary(column.type):
        return to_texts(column.dictionary, name).take(column.indices)
    is_float = pa.types.is_floating(column.type)
    texts = _format_floats(column) if is_float else column.cast(pa.string())
    texts = _normalize_unicode(pc.utf8_trim_whitespace(texts))
    return pc.if_else(pc.equal(texts, ""), None, texts)


def to_numbers(
    column: pa.Array | pa.ChunkedArray,
    locate: Callable[[int], str],
    name: str,
    *,
    allow_missing: bool = False,
    decimal: str = ".",
) -> NDArray[np.float64]:
    """Return each value of `column` as a finite number, or as NaN if it is missing.

    Args:
        locate: Returns the location of the row with a given index, for messages.
        name: The column's name in messages.
        decimal: The decimal mark of numbers that are stored as text.

    Raises:
        InputError: A value is not a number, or is missing and `allow_missing` is false.
    """
    if len(column) == 0:
        return np.empty(0)
    column = _require_scalars(column, f'{locate(0)}: "{name}"')
    values = _convert_numbers(column, decimal)
    is_invalid = ~np.isfinite(values)
    if not is_invalid.any():
        return values

    indices = np.flatnonzero(is_invalid)
    texts = to_texts(column.take(indices))
    is_word = pc.invert(pc.match_substring_regex(texts, _MISSING_PATTERN))
    if (word_index := pc.index(is_word, True).as_py()) >= 0:
        word = texts[word_index].as_py()
        raise InputError(
            f'{locate(int(indices[word_index]))}: "{name}" is "{word[:60]}", which is not a '
            f"number. {_suggest_fix(word, decimal)}"
        )
    if not allow_missing:
        raise InputError(
            f'{locate(int(indices[0]))}: "{name}" is {texts[0].as_py() or "empty"}, expected a '
            "number. Fill it in, or declare a missing policy before locking."
        )
    return np.where(is_invalid, np.nan, values)


def to_codes(
    column: pa.Array | pa.ChunkedArray,
    levels: Sequence[Level] | pa.Array | pa.ChunkedArray,
    name: str = "the column",
    *,
    decimal: str = ".",
) -> NDArray[np.int64]:
    """Return the index in `levels` of each value of `column`, or -1 if none matches.

    A level matches a value with the same text. Otherwise a number or a boolean matches by value.

    Raises:
        InputError: The column, called `name` in the message, holds lists or objects.
    """
    column = _require_scalars(column, name)
    if not pa.types.is_dictionary(column.type):
        column = _require_scalars(pc.dictionary_encode(column), name)
    distinct = to_texts(column.dictionary, name)
    if isinstance(levels, pa.Array | pa.ChunkedArray):
        indices = _find_indices(distinct, to_texts(levels))
    else:
        # A float matches only by value, since "1.5" is not a number under a decimal comma.
        level_texts = [None if isinstance(level, float) else str(level) for level in levels]
        indices = _find_indices(distinct, to_texts(pa.array(level_texts, pa.string())))
        level_values = pa.array([_get_numeric_value(level) for level in levels], pa.float64())
        if level_values.null_count < len(level_values):
            values = _parse_numbers(distinct, decimal) + 0.0  # Adding zero converts -0.0 to 0.0.
            indices = pc.coalesce(indices, _find_indices(pa.array(values), level_values))
    # The appended entry is the code of a null value.
    codes: NDArray[np.int64] = np.append(indices.fill_null(-1).to_numpy(), -1).astype(np.int64)
    value_indices: NDArray[np.int32] = column.indices.fill_null(-1).to_numpy()
    return codes.take(value_indices)


def check_letter_case(values: Iterable[object], location: str) -> None:
    """Check that no two of the distinct `values` differ only in letter case.

    Raises:
        InputError: Two values do. The message starts with `location`, and names both.
    """
    spellings: dict[str, str] = {}
    for value in values:
        if isinstance(value, str):
            spelling = spellings.setdefault(value.casefold(), value)
            if spelling != value:
                raise InputError(
                    f'{location} has "{spelling}" and "{value}", which differ only in letter case. '
                    "Use one spelling, or give them distinct names."
                )


def _require_scalars(column: pa.Array | pa.ChunkedArray, name: str) -> pa.Array:
    if pa.types.is_nested(column.type):
        raise InputError(
            f"{name} holds lists or objects, expected single values. "
            "Name one of its fields with a dotted path, or use another column."
        )
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def _format_floats(column: pa.Array) -> pa.StringArray:
    """Format integral values as integers, since pandas and JSON writers convert ids to floats."""
    values = _to_floats(column)
    is_integer = (np.abs(values) < MAX_EXACT_INTEGER) & (values == np.floor(values))
    integers = pa.array(np.where(is_integer, values, 0).astype(np.int64))
    return pc.if_else(is_integer, integers.cast(pa.string()), column.cast(pa.string()))


def _normalize_unicode(texts: pa.StringArray) -> pa.StringArray:
    """Normalize in Python, because older releases of pyarrow return NFD when asked for NFC."""
    is_non_ascii = pc.invert(pc.string_is_ascii(texts)).fill_null(False)
    distinct = texts.filter(is_non_ascii).dictionary_encode()
    if len(distinct) == 0:
        return texts
    composed = [unicodedata.normalize("NFC", value) for value in distinct.dictionary.to_pylist()]
    return pc.replace_with_mask(texts, is_non_ascii, pa.array(composed).take(distinct.indices))


def _convert_numbers(column: pa.Array, decimal: str) -> NDArray[np.float64]:
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        return _to_floats(column)
    if pa.types.is_string(column.type) and decimal == ".":
        with suppress(pa.ArrowInvalid):  # Most columns need no trimming or normalization.
            return _to_floats(column)
    return _parse_numbers(to_texts(column), decimal)


def _to_floats(column: pa.Array) -> NDArray[np.float64]:
    floats = column.cast(pa.float64(), safe=False)
    return np.array(floats.to_numpy(zero_copy_only=False), dtype=np.float64)


def _parse_numbers(texts: pa.StringArray, decimal: str) -> NDArray[np.float64]:
    """Parse numbers and booleans. Any other text is NaN."""
    if decimal == ",":
        # A point can then be a thousands separator, so it must not parse as the decimal mark.
        texts = pc.replace_substring(pc.replace_substring(texts, ".", "?"), ",", ".")
    with suppress(pa.ArrowInvalid):
        return _to_floats(texts)
    texts = pc.ascii_lower(texts)
    for word, digit in (("true", "1"), ("false", "0")):
        texts = pc.if_else(pc.equal(texts, word), digit, texts)
    return _to_floats(pc.if_else(pc.match_substring_regex(texts, _NUMBER_PATTERN), texts, None))


def _get_numeric_value(level: Level) -> float | None:
    is_inexact = isinstance(level, int) and abs(level) >= MAX_EXACT_INTEGER
    return None if isinstance(level, str) or is_inexact else level + 0.0


def _find_indices(values: pa.Array, value_set: pa.Array) -> pa.Array:
    return pc.index_in(values, value_set=value_set, skip_nulls=True)


def _suggest_fix(word: str, decimal: str) -> str:
    other_mark = "," if decimal == "." else "."
    if other_mark in word and np.isfinite(_parse_numbers(pa.array([word]), other_mark)[0]):
        return (
            f'If "{other_mark}" is the decimal mark of a CSV or TSV, pass '
            f"{format_option('decimal', other_mark)}. Otherwise remove the thousands separator."
        )
    return "Write a plain number with no unit or thousands separator, or TRUE or FALSE."
