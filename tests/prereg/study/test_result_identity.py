import hashlib

import numpy as np
import pytest

from prereg.study.result_identity import fingerprint_rows, fingerprint_values


def compute_fingerprints(values):
    return set(fingerprint_values(np.asarray(values, dtype=float).reshape(len(values), -1)))


def test_the_row_fingerprint_keeps_its_format_1_definition():
    expected = hashlib.sha256(b"a\t0.33333\nb\t1").hexdigest()
    assert fingerprint_rows(["b", "a"], np.array([1, 1 / 3])) == expected


def test_continuous_values_are_recognized_after_shuffling_repeating_and_saving():
    values = np.random.default_rng(0).normal(size=(30, 2))
    saved = np.tile(values[::-1, ::-1], (2, 1)).astype(np.float32)
    assert compute_fingerprints(saved) == compute_fingerprints(values) != set()


def test_binary_scores_are_recognized_by_their_sequence_and_not_by_their_mean():
    values = np.random.default_rng(0).integers(0, 2, (60, 2))
    assert compute_fingerprints(values[:, ::-1]) == compute_fingerprints(values) != set()
    assert compute_fingerprints(values[::-1]).isdisjoint(compute_fingerprints(values))


@pytest.mark.parametrize(
    "values", [[1] * 500, [0] * 250 + [1] * 250, [0, 1] * 250, range(500), [1, 0, 0, 1, 1, 1, 0]]
)
def test_values_that_could_be_equal_by_chance_have_no_fingerprint(values):
    assert not compute_fingerprints(values)
