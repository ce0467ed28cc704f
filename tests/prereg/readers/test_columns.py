import math

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.errors import InputError
from prereg.readers import to_codes, to_numbers, to_texts


def parse_measure(values, **options):
    return to_numbers(
        pa.array(values), lambda row: f"f.csv, row {row + 2}", "x", **options
    ).tolist()


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["007", " 7\xa0", "", "  ", None], ["007", "7", None, None, None]),
        (["e\u0301", "\xe9"], ["\xe9", "\xe9"]),
        ([7, 2**62], ["7", str(2**62)]),
        ([7.0, 12345678901.0, 0.5, None], ["7", "12345678901", "0.5", None]),
        ([None, None], [None, None]),
    ],
)
def test_texts_are_trimmed_and_normalized(values, expected):
    assert to_texts(pa.array(values)).to_pylist() == expected
    assert to_texts(pa.chunked_array([values]).dictionary_encode()).to_pylist() == expected


def test_numbers_and_booleans():
    texts = [" 1 ", "TRUE", "False", "+2.5", "-.5", "1E-3", "3."]
    assert parse_measure(texts) == [1, 1, 0, 2.5, -0.5, 0.001, 3]
    assert parse_measure([True, False]) == [1, 0]


@settings(deadline=None, max_examples=50)
@given(st.floats(allow_nan=False, allow_infinity=False))
def test_a_number_is_read_exactly_with_or_without_booleans_in_its_column(value):
    assert parse_measure([repr(value)]) == [value]
    assert parse_measure([repr(value), "true"]) == [value, 1]


@pytest.mark.parametrize("missing_value", ["", " ", None, "NaN", "inf", "-Infinity", "NA", "#N/A"])
def test_a_missing_value_needs_a_policy(missing_value):
    with pytest.raises(InputError, match=r'f.csv, row 3: "x" is .*declare a missing policy'):
        parse_measure(["1", missing_value])
    assert np.isnan(parse_measure(["1", missing_value], allow_missing=True)).tolist() == [
        False,
        True,
    ]


@pytest.mark.parametrize("missing_value", [math.nan, math.inf, None])
def test_a_missing_float_needs_a_policy(missing_value):
    with pytest.raises(InputError, match="row 3"):
        parse_measure([1.0, missing_value])
    assert math.isnan(parse_measure([1.0, missing_value], allow_missing=True)[1])


@pytest.mark.parametrize("word", ["yes", "50%", "1 000", "1_000", "0x10", "1e999", "#DIV/0!"])
def test_a_word_is_never_a_missing_value(word):
    with pytest.raises(InputError, match=r"row 3: .* not a number"):
        parse_measure(["", word], allow_missing=True)


def test_the_decimal_mark_is_an_option():
    assert parse_measure(["0,5", "2"], decimal=",") == [0.5, 2]
    with pytest.raises(InputError, match='--decimal ","'):
        parse_measure(["1,234"])
    with pytest.raises(InputError, match=r'--decimal "\."'):
        parse_measure(["1.234"], decimal=",")


def test_a_list_is_refused_by_name():
    with pytest.raises(InputError, match='"x" holds lists'):
        parse_measure([[1], [2]])


@pytest.mark.parametrize(
    ("values", "levels", "expected"),
    [
        (["no", "NA", "None", "na", None], ["None", "NA", "no"], [2, 1, 0, -1, -1]),
        (["007", "7", "7.0"], ["7", "007"], [1, 0, -1]),
        (["1.0", "1", " -0.50", "-0", "x", "nan", None], [0, 1, -0.5], [1, 1, 2, 0, -1, -1, -1]),
        (["TRUE", "false", "no"], [False, True], [1, 0, -1]),
        (["1", "1.0", "all"], [1.0, "1", "all"], [1, 0, 2]),
        ([2**53, 2**53 + 1], [2**53 + 1], [-1, 0]),
        (pa.array([0.1, 0.2], pa.float32()), [0.2, 0.1], [1, 0]),
        (["\xe9", "a"], ["e\u0301"], [0, -1]),
        ([7, 8, None], pa.chunked_array([["007"], ["7"]]), [1, -1, -1]),
        ([None, None], ["a", 1], [-1, -1]),
    ],
)
def test_values_match_levels_by_text_or_number(values, levels, expected):
    assert to_codes(pa.array(values), levels).tolist() == expected


def test_levels_follow_the_decimal_mark():
    assert to_codes(pa.array(["0,5", "1.5"]), [1.5, 0.5], decimal=",").tolist() == [1, -1]
