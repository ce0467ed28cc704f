"""Bounds where the sample can miss what matters: rare failures, small groups and ratings."""

import numpy as np
import pytest
from statsmodels.stats.proportion import proportion_confint

import prereg

CLUSTERS = np.repeat(np.arange(20), 25)
QUICK = {"resamples": 999}


@pytest.mark.parametrize("is_spread", [False, True])
@pytest.mark.parametrize("is_difference", [False, True])
def test_upper_bound_is_monotonic_in_the_failure_count(is_spread, is_difference):
    order = np.arange(500).reshape(25, 20).T.ravel() if is_spread else np.arange(500)
    keys = {"minus": np.zeros(500)} if is_difference else {}
    bounds = [
        prereg.proportion(order < count, clusters=CLUSTERS, test="none", **keys).ci_high
        for count in range(130)
    ]
    assert bounds[0] == pytest.approx(1 - 0.025 ** (1 / 20))
    assert np.diff(bounds).min() > -1e-12


@pytest.mark.parametrize("statistic", [prereg.auc, prereg.kappa, prereg.spearman])
def test_near_perfect_statistic_allows_for_an_uninformative_cluster(statistic):
    label = np.arange(500) % 2
    predictions = np.where(np.arange(500) % 49 == 0, 1 - label, label)
    clustered = statistic(predictions, label, clusters=CLUSTERS, **QUICK)
    # One cluster in 10 at chance would be missed by 12% of samples.
    chance = 0.5 if statistic is prereg.auc else 0.0
    assert clustered.ci_low < 0.9 * clustered.estimate + 0.1 * chance
    assert statistic(predictions, label, **QUICK).ci_low > clustered.ci_low + 0.03


def test_unpaired_proportions_join_their_exact_intervals():
    correct, group = np.arange(520) < 470, np.arange(520) < 20
    result = prereg.proportion(correct, group=group)
    (small_low, _), (large_low, large_high) = (
        proportion_confint(count, size, method="beta") for count, size in ((20, 20), (450, 500))
    )
    expected = 0.1, 0.1 - np.hypot(1 - small_low, large_high - 0.9), 1 - large_low
    assert (result.estimate, result.ci_low, result.ci_high) == pytest.approx(expected)
    assert (result.test, result.p > 0.2) == ("inverted-interval", True)


def test_groups_within_clusters_cancel_the_cluster_effect(rng):
    values = 10 * rng.normal(size=20)[CLUSTERS] + rng.normal(size=500)
    result = prereg.mean(values, group=np.arange(500) % 25 < 12, clusters=CLUSTERS, **QUICK)
    assert 0.5 < (result.ci_high - result.ci_low) / (2 * 2.09 * np.sqrt(1 / 240 + 1 / 260)) < 2


def test_dirichlet_interval_matches_sampled_weights():
    changes = np.repeat([1.0, 0.0, -8.0], [48, 246, 6])
    result = prereg.mean(changes, value_range=(-9, 9))
    weights = np.random.default_rng(0).dirichlet([48, 246, 6, 0.55], 200_000)
    low, high = (
        np.quantile(weights @ [1, 0, -8, end], tail) for end, tail in ((-9, 0.025), (9, 0.975))
    )
    assert result.interval == "dirichlet"
    assert result.ci_low <= low + 0.003
    assert (result.ci_low, result.ci_high) == pytest.approx((low, high), abs=0.05)


@pytest.mark.parametrize("keys", [{"value_range": (1, 10)}, {}], ids=["declared", "observed"])
def test_small_gains_do_not_exclude_a_rare_large_loss(keys):
    before = 1 + np.arange(100) % 9
    after = before + (np.arange(100) < 16)
    assert prereg.mean(after, minus=before, **keys, **QUICK).ci_low < 0
    assert prereg.ratio(after, before, **keys, **QUICK).ci_low < 1


def test_constant_ratings_get_the_exact_binomial_bound():
    result = prereg.mean(np.full(100, 5), value_range=(1, 5))
    assert (result.ci_low, result.ci_high) == pytest.approx((1 + 4 * 0.025**0.01, 5), abs=0.005)


@pytest.mark.parametrize("interval", ["default", "bootstrap-t", "percentile"])
def test_interval_stays_within_the_range(interval):
    result = prereg.mean([1, 2, 1.5, 1.2, 9, 1.1], value_range=(1, 10), interval=interval, **QUICK)
    assert 1 <= result.ci_low < result.estimate < result.ci_high <= 10


def test_ratio_of_positive_values_has_a_positive_interval(rng):
    few, many = (prereg.ratio(*rng.lognormal(0, 1.5, (2, size)), **QUICK) for size in (6, 30))
    assert 0 <= few.ci_low < few.estimate
    assert 0 < many.ci_low < many.estimate


@pytest.mark.parametrize(
    ("statistic", "group", "message"),
    [
        (prereg.mean, [0, 1, 2, 1], "must be 0 or 1"),
        (prereg.mean, [1, 1, 1, 1], "contain both"),
        (prereg.quantile, [0, 1, 0, 1], "only to mean and proportion"),
    ],
)
def test_invalid_group_is_refused(statistic, group, message):
    with pytest.raises(prereg.InputError, match=message):
        statistic([1, 2, 3, 4], group=group)


@pytest.mark.parametrize("noise", [0, 1], ids=["mostly tied", "noisy"])
def test_undeclared_scale_is_not_limited_to_the_observed_ratings(noise):
    before = 7 + np.arange(100) % 3
    after = before + (np.arange(100) < 16) - noise * (np.arange(100) % 2)
    presumed, declared = (
        prereg.mean(after, minus=before, **keys, **QUICK) for keys in ({}, {"value_range": (1, 10)})
    )
    assert presumed.ci_low == pytest.approx(declared.ci_low)


@pytest.mark.parametrize("sign", [1, -1])
def test_capped_judge_does_not_narrow_the_side_of_its_cap(sign):
    truth = np.random.default_rng(0).lognormal(size=300)
    labels = np.where(np.arange(300) < 30, sign * truth, np.nan)
    corrected = prereg.mean(sign * np.minimum(truth, 2), corrected_by=labels, **QUICK)
    alone = prereg.mean(labels[:30], **QUICK)
    corrected_width, labels_width = (
        result.ci_high - result.estimate if sign > 0 else result.estimate - result.ci_low
        for result in (corrected, alone)
    )
    assert corrected_width >= labels_width - 1e-6
