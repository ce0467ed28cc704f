"""The test of a mean error: its size on honest errors, and its power on biased ones."""

import numpy as np
import pytest
from scipy import stats

from prereg.audit.bias import BiasTest, find_biased

NOISES = {
    "normal": lambda rng: rng.normal(0, 0.02, 60),
    "heavy tails": lambda rng: 0.02 * rng.standard_t(2, 60),
    "shared within clusters": lambda rng: np.repeat(rng.normal(0, 0.02, 12), 5),
    "rare flips": lambda rng: rng.choice([-1.0, 0.0, 1.0], 60, p=[0.02, 0.96, 0.02]),
    "a flip in every cluster": lambda rng: np.repeat(rng.choice([-1.0, 1.0], 4), 5),
}


def build_test(errors, cluster_size=5, is_paired=True):
    clusters = np.arange(len(errors))[None] // cluster_size
    return BiasTest("errors", errors, clusters, 0.0, "bfloat16", is_paired)


def test_the_p_value_is_a_t_test_of_cluster_means_against_the_allowance():
    errors = np.random.default_rng(0).normal(0.03, 0.02, 60)
    test = build_test(errors, is_paired=False)
    assert test.allowance == pytest.approx(0.5 * np.abs(errors).mean(), abs=1e-4)
    expected = stats.ttest_1samp(errors.reshape(-1, 5).mean(1), test.allowance).pvalue
    assert test.compute_p_value() == pytest.approx(expected)


@pytest.mark.parametrize("noise", NOISES)
def test_honest_errors_are_rejected_no_more_often_than_alpha(noise):
    rng = np.random.default_rng(0)
    p_values = np.array([build_test(NOISES[noise](rng)).compute_p_value() for _ in range(1500)])
    assert (p_values < 0.02).sum() <= stats.binom.ppf(0.999, len(p_values), 0.02)


def test_flips_that_all_favor_one_side_are_rejected_once_there_are_enough():
    few, many = (build_test((np.arange(200) < n).astype(float), 1, False) for n in (10, 30))
    assert find_biased([few, many], 0.001) == [many]
    expected = stats.binomtest(30, 30, 0.6, alternative="greater").pvalue
    assert many.compute_p_value() == pytest.approx(2 * expected)
