import rfc8785
from hypothesis import given, settings
from hypothesis import strategies as st

from ledgers.canonical_json import encode_canonical_json

TEXT = st.text(max_size=4) | st.sampled_from(["\U0001f600", "\ufb33", "\x1f\x7f\u2028", "1.0"])
SCALARS = (
    st.none()
    | st.booleans()
    | st.integers(-(2**53) + 1, 2**53 - 1)
    | st.floats(allow_nan=False, allow_infinity=False)
    | TEXT
)
DOCUMENTS = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner))


@settings(max_examples=200, derandomize=True, deadline=None)
@given(DOCUMENTS)
def test_encoding_equals_the_reference_implementation(document):
    assert encode_canonical_json(document) == rfc8785.dumps(document)


def test_keys_above_the_basic_plane_sort_by_utf16_code_unit():
    expected = '{"\U0001f600":1,"\ufb33":2}'.encode()
    assert encode_canonical_json({"\ufb33": 2.0, "\U0001f600": 1}) == expected
