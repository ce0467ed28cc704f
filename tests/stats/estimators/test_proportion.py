import numpy as np
import pytest
import scipy.stats
from statsmodels.stats.proportion import proportion_confint


@pytest.mark.parametrize(
    ("success_count", "items", "published", "digits"),
    [
        (24, 110, (0.151, 0.304), 3),
        (20, 100, (0.133, 0.289), 3),
        (197, 200, (0.9568, 0.9949), 4),
        (712, 777, (0.8948, 0.9338), 4),
        (555, 617, (0.8733, 0.9208), 4),
        (0, 37, (0, 0.094), 3),
    ],
)
def test_wilson(success_count, items, published, digits, build_sample, evaluate_sample):
    result = evaluate_sample(
        "proportion", build_sample(np.arange(items) < success_count), interval="wilson"
    )
    endpoints = result.ci_low, result.ci_high
    assert tuple(round(end, digits) for end in endpoints) == published
    assert endpoints == pytest.approx(proportion_confint(success_count, items, method="wilson"))


@pytest.mark.parametrize("alternative", ["greater", "less"])
def test_independent_items_get_the_exact_binomial(alternative, rng, build_sample, evaluate_sample):
    values = rng.random(60) < 0.7
    result = evaluate_sample(
        "proportion", build_sample(values), null_value=0.6, alternative=alternative
    )
    exact = scipy.stats.binomtest(values.sum(), 60, 0.6, alternative)
    assert result.p == pytest.approx(exact.pvalue, rel=1e-8)
    endpoints = proportion_confint(values.sum(), 60, method="beta")
    assert (result.ci_low, result.ci_high) == pytest.approx(endpoints)


@pytest.mark.parametrize(("statistic", "binary"), [("proportion", False), ("mean", True)])
def test_all_correct_has_an_exact_lower_bound(statistic, binary, build_sample, evaluate_sample):
    sample = build_sample(np.ones(35), binary=binary)
    result = evaluate_sample(statistic, sample, null_value=0.95, alternative="greater")
    assert (result.ci_low, result.ci_high) == (pytest.approx(0.9, abs=1e-3), 1)
    assert result.p == pytest.approx(0.95**35)
    assert (result.interval, result.test) == ("korn-graubard", "inverted-interval")
    assert evaluate_sample(statistic, sample, null_value=0.95, test="sign-flip").p is None


def test_clusters_that_agree_count_once_each(build_sample, evaluate_sample):
    clusters, bound = np.arange(200) % 10, 0.025**0.1
    assert evaluate_sample(
        "proportion", build_sample(np.ones(200), clusters)
    ).ci_low == pytest.approx(bound)
    same = evaluate_sample("proportion", build_sample(np.ones((2, 200)), clusters))
    assert (same.ci_low, same.ci_high, same.p) == pytest.approx((bound - 1, 1 - bound, 1))
    opposite = evaluate_sample("proportion", build_sample([np.ones(200), np.zeros(200)], clusters))
    assert 2 * bound - 1 <= opposite.ci_low <= bound < opposite.ci_high == 1


def test_copies_within_a_cluster_add_no_precision(rng, build_sample, evaluate_sample):
    values = rng.random(80) < 0.6
    once = evaluate_sample("proportion", build_sample(values))
    copied = evaluate_sample(
        "proportion", build_sample(np.repeat(values, 10), np.repeat(np.arange(80), 10))
    )
    assert once.ci_low - 0.005 < copied.ci_low <= once.ci_low


def test_a_large_difference_gets_the_normal_interval(rng, build_sample, evaluate_sample):
    first = rng.random(3000) < 0.7
    second = np.where(rng.random(3000) < 0.3, rng.random(3000) < 0.5, first)
    result = evaluate_sample("proportion", build_sample([first, second]), resamples=100)
    normal = scipy.stats.ttest_rel(first * 1.0, second * 1.0).confidence_interval()
    assert (result.ci_low, result.ci_high) == pytest.approx(tuple(normal), abs=1e-3)


def test_only_a_balanced_contrast_is_flipped(rng, build_sample, evaluate_sample):
    values = rng.random((4, 50)) < 0.9
    balanced = build_sample(values, weights=(1.0, -1.0, -1.0, 1.0))
    assert evaluate_sample("proportion", balanced).test == "sign-flip"
    unbalanced = build_sample(values[:3], weights=(1.0, -0.5, -0.5))
    assert evaluate_sample("proportion", unbalanced).test == "inverted-interval"


def test_refuses_other_values(build_sample, evaluate_sample):
    with pytest.raises(ValueError, match="from 0 to 1, and found 2"):
        evaluate_sample("proportion", build_sample([0, 1, 2]))
    assert "0/1" in evaluate_sample("mean", build_sample([0, 1, 2]), interval="wilson").reason
