"""Estimates and resamples of quantiles, confusion matrices and correlations, against oracles."""

from functools import partial

import numpy as np
import pytest
from scipy import stats as scipy_stats
from sklearn import metrics

import prereg
from stats.resampling.clusters import ClusterDesign
from stats.sample import Options

SEEDS = range(4)
RESAMPLES = 100


def generate_scores(rng, item_count):
    labels = rng.integers(0, 2, item_count)
    # Rounding creates ties, within and between the classes.
    return np.round(labels + rng.normal(size=(2, item_count)), 1), labels


def generate_classes(classes, rng, item_count):
    labels = rng.choice(classes, item_count)
    guesses = rng.choice(classes, (2, item_count))
    return np.where(rng.random((2, item_count)) < 0.5, labels, guesses), labels


def compute_tpr(fpr, scores, labels):
    false_rates, true_rates, _ = metrics.roc_curve(labels, scores, drop_intermediate=False)
    return true_rates[false_rates <= fpr + 1e-12].max()


def compute_macro_mcc(values, labels):
    classes = np.union1d(values, labels)
    return np.mean([metrics.matthews_corrcoef(labels == c, values == c) for c in classes])


def compute_weighted_kappa(weights, first, second):
    return metrics.cohen_kappa_score(first, second, labels=range(1, 8), weights=weights)


BINARY, SEVERAL = partial(generate_classes, [0, 1]), partial(generate_classes, [1, 2, 3, 7])
CASES = {
    "median": (
        lambda x, _, **keys: prereg.quantile(x, **keys),
        lambda x, _: np.median(x),
        generate_scores,
    ),
    "p93": (
        lambda x, _, **keys: prereg.quantile(x, 0.93, **keys),
        lambda x, _: np.quantile(x, 0.93),
        generate_scores,
    ),
    "f1": (prereg.f1, metrics.f1_score, BINARY),
    "macro f1": (
        partial(prereg.f1, average="macro"),
        partial(metrics.f1_score, average="macro"),
        SEVERAL,
    ),
    "mcc": (prereg.mcc, metrics.matthews_corrcoef, BINARY),
    "mcc of several classes": (prereg.mcc, metrics.matthews_corrcoef, SEVERAL),
    "macro mcc": (partial(prereg.mcc, average="macro"), compute_macro_mcc, SEVERAL),
    "tpr": (partial(prereg.tpr_at_fpr, fpr=0.1), partial(compute_tpr, 0.1), generate_scores),
    "pearson": (prereg.pearson, lambda x, y: scipy_stats.pearsonr(x, y).statistic, generate_scores),
    "linear kappa": (
        partial(prereg.kappa, weights="linear"),
        partial(compute_weighted_kappa, "linear"),
        SEVERAL,
    ),
    "quadratic kappa": (
        partial(prereg.kappa, weights="quadratic"),
        partial(compute_weighted_kappa, "quadratic"),
        SEVERAL,
    ),
}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", CASES)
def test_estimates_and_differences_match_the_oracle(name, seed):
    function, oracle, generate = CASES[name]
    rng = np.random.default_rng(seed)
    (first, second), other = generate(rng, int(rng.integers(40, 300)))
    keys = {"interval": "none", "test": "none"}
    assert function(first, other, **keys).estimate == pytest.approx(oracle(first, other), abs=1e-9)
    difference = oracle(first, other) - oracle(second, other)
    assert function(first, other, minus=second, **keys).estimate == pytest.approx(
        difference, abs=1e-9
    )


@pytest.mark.parametrize("name", CASES)
def test_the_percentile_interval_matches_the_oracle_on_the_same_clusters(name):
    function, oracle, generate = CASES[name]
    rng = np.random.default_rng(7)
    (values, _), other = generate(rng, 150)
    clusters = np.append(np.arange(10), rng.integers(0, 10, 140))
    counts = ClusterDesign(clusters[None]).bootstrap(
        lambda c: c.T * 1.0, Options(resamples=RESAMPLES)
    )
    resamples = (np.arange(150).repeat(count.astype(int)[clusters]) for count in counts.T)
    expected = np.quantile([oracle(values[i], other[i]) for i in resamples], [0.025, 0.975])
    result = function(values, other, clusters=clusters, interval="percentile", resamples=RESAMPLES)
    assert [result.ci_low, result.ci_high] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("level", "item_count"), [(0.5, 41), (0.9, 200), (0.1, 120)])
def test_a_quantile_interval_contains_the_exact_order_statistic_interval(level, item_count):
    values = np.random.default_rng(0).lognormal(size=item_count)
    exact = scipy_stats.quantile_test(values, p=level).confidence_interval()
    result, ordered = prereg.quantile(values, level), np.sort(values)
    # It is wider by at most one item at each end.
    low, high = ordered.searchsorted([exact.low, exact.high])
    assert ordered[low - 1] <= result.ci_low <= exact.low + 1e-6
    assert exact.high - 1e-6 <= result.ci_high <= ordered[high + 1]


def test_a_quantile_beyond_the_sample_has_no_interval():
    result = prereg.quantile(np.random.default_rng(0).lognormal(size=100), 0.99)
    assert result.estimate is not None
    assert (result.ci_high, result.reason is None) == (None, False)


def test_a_rate_at_an_fpr_that_the_negatives_cannot_resolve_is_not_above_chance():
    labels = np.arange(60) % 2
    scores = 2 * labels + np.random.default_rng(0).normal(size=60)
    result = prereg.tpr_at_fpr(scores, labels, 0.01)
    assert result.estimate > 0.3
    assert (result.null_value, result.ci_low) == (0.01, 0)
    assert result.p > 0.05


@pytest.mark.parametrize("shift", [0.0, 0.1, 0.6])
def test_equivalence_matches_two_one_sided_t_tests(shift):
    noise = scipy_stats.norm.ppf((np.arange(400) + 0.5) / 400)
    values = shift + 2 * noise
    expected = max(
        scipy_stats.ttest_1samp(values, -0.25, alternative="greater").pvalue,
        scipy_stats.ttest_1samp(values, 0.25, alternative="less").pvalue,
    )
    result = prereg.mean(values, equivalence_margin=0.25, resamples=50_000)
    assert result.test == "two-one-sided"
    assert result.p == pytest.approx(expected, rel=0.35)


def test_a_corrected_mean_is_the_regression_estimator_whatever_the_bias():
    rng = np.random.default_rng(0)
    truth = rng.normal(size=300)
    judged = truth + rng.normal(size=300) / 2
    labels = np.where(np.arange(300) < 40, truth, np.nan)
    fit = scipy_stats.linregress(judged[:40], truth[:40])
    results = [prereg.mean(judged + bias, corrected_by=labels) for bias in (0, 5)]
    for result in results:
        assert result.estimate == pytest.approx(fit.intercept + fit.slope * judged.mean())
    assert results[0].ci_low == pytest.approx(results[1].ci_low, abs=1e-5)
    alone = prereg.mean(truth[:40])
    assert results[0].ci_high - results[0].ci_low < 0.85 * (alone.ci_high - alone.ci_low)


def test_judge_scores_beyond_the_labelled_ones_do_not_pass_a_false_claim():
    rng = np.random.default_rng(0)
    truth = rng.normal(size=400)
    truth -= truth.mean()
    judged = truth + rng.normal(size=400) / 4
    judged[-20:] += 10
    result = prereg.mean(judged, corrected_by=np.where(np.arange(400) < 30, truth, np.nan))
    assert result.estimate > 0.3
    assert result.ci_low < 0
    assert result.p > 0.05


def test_a_fully_labelled_judge_gives_the_interval_of_the_labels():
    rng = np.random.default_rng(0)
    labels = rng.normal(size=50)
    corrected, plain = prereg.mean(labels + rng.normal(size=50), labels), prereg.mean(labels)
    assert (corrected.ci_low, corrected.ci_high) == pytest.approx((plain.ci_low, plain.ci_high))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: prereg.quantile([1, 2], 1.5), "`quantile` is invalid"),
        (lambda: prereg.f1([0, 2], [0, 1]), "average: macro"),
        (lambda: prereg.f1([0.5, 1], [0, 1]), "whole numbers"),
        (lambda: prereg.kappa([1, 2], [1, 2], weights="cubic"), "`weights` is invalid"),
        (lambda: prereg.mean([1, 2], equivalence_margin=0), "`equivalence_margin` must be above 0"),
        (lambda: prereg.mean([1, 2], equivalence_margin=1, alternative="less"), "neither"),
        (lambda: prereg.mean([1, 20], value_range=(1, 10)), "20, outside"),
        (lambda: prereg.mean([1, 2], [1, np.nan], clusters=[0, 0]), "whole clusters"),
    ],
)
def test_invalid_arguments_are_named(call, message):
    with pytest.raises(prereg.InputError, match=message):
        call()
