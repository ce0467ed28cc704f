import itertools

import numpy as np
import pytest
import scipy.stats

import prereg
from stats.resampling.clusters import ClusterDesign
from stats.sample import Options

EIGHT_CLUSTERS = (
    np.repeat([0.9, 0.8, 0.7, 0.6, 0.5, -0.4, -0.5, -0.6], 10),
    np.repeat(np.arange(8), 10),
)


def draw_unequal_clusters(rng, clusters):
    return np.repeat(np.arange(clusters), rng.integers(1, 9, clusters))


@pytest.mark.parametrize(("alternative", "p"), [("two-sided", 0.3125), ("greater", 0.15625)])
def test_flips_whole_clusters(alternative, p, build_sample, evaluate_sample):
    result = evaluate_sample("mean", build_sample(*EIGHT_CLUSTERS), alternative=alternative)
    assert (result.estimate, result.p, result.p_error) == (pytest.approx(0.25), p, 0)
    assert (result.interval, result.test) == ("bootstrap-t", "sign-flip")


def test_rounding_splits_no_tie_and_makes_no_effect(build_sample, evaluate_sample):
    result = evaluate_sample("mean", build_sample([0.1, 0.2, -0.3, 0]), alternative="greater")
    assert (result.estimate, result.p) == (0, 0.625)


def test_sampled_p_is_never_zero(build_sample, evaluate_sample):
    result = evaluate_sample("mean", build_sample(np.arange(1, 101)), resamples=999)
    assert result.p == result.least_p == 1 / 1000


@pytest.mark.parametrize("alternative", ["two-sided", "greater", "less"])
def test_exact_p_equals_enumeration(alternative, rng, build_sample, evaluate_sample):
    clusters = draw_unequal_clusters(rng, 10)
    tenths = rng.integers(-3, 5, (3, 2, len(clusters)))
    sample = build_sample(tenths / 10, clusters, (2.0, -1.0, -1.0))
    result = evaluate_sample("mean", sample, alternative=alternative, null_value=0.05)
    # In twentieths the sums are whole numbers, so ties are exact.
    sums = np.bincount(clusters, np.tensordot([2, -1, -1], tenths, 1).sum(axis=0) - 1)
    draws = np.array(list(itertools.product((1, -1), repeat=10))) @ sums
    side = {"two-sided": np.abs, "greater": np.positive, "less": np.negative}[alternative]
    assert result.estimate == pytest.approx(sums.sum() / 20 / len(clusters) + 0.05)
    assert result.p == np.mean(side(draws) >= side(sums.sum()))


def test_sampled_p_agrees_with_scipy(rng, build_sample, evaluate_sample):
    values = rng.normal(0.1, size=150)
    result = evaluate_sample("mean", build_sample(values), alternative="greater")
    expected = scipy.stats.permutation_test(
        (values,), np.mean, permutation_type="samples", alternative="greater", rng=rng
    )
    assert abs(result.p - expected.pvalue) < 6 * result.p_error


@pytest.mark.parametrize("crossed", [False, True])
def test_percentiles_equal_the_reference(
    crossed, rng, build_sample, evaluate_sample, draw_resampled_items
):
    clusters = draw_unequal_clusters(rng, 15)
    values = rng.exponential(size=len(clusters))
    sample = build_sample(values, [clusters, np.arange(len(values)) % 6] if crossed else clusters)
    result = evaluate_sample("mean", sample, interval="percentile", resamples=300, alpha=0.1)
    means = [values[items].mean() for items in draw_resampled_items(sample, 300)]
    assert [result.ci_low, result.ci_high] == pytest.approx(np.quantile(means, [0.05, 0.95]))


def test_bootstrap_t_equals_the_reference(rng, build_sample, evaluate_sample):
    clusters = np.repeat(np.arange(12), 3)
    values = rng.exponential(size=len(clusters))
    means = np.bincount(clusters, values) / 3
    counts = ClusterDesign(clusters[None]).bootstrap(lambda tile: tile.T, Options(resamples=399)).T
    resamples = np.array([np.repeat(means, row) for row in counts])
    t_values = (resamples.mean(axis=1) - means.mean()) / resamples.std(axis=1) * np.sqrt(12)
    student = scipy.stats.t.isf(np.arange(10, 200) / 400, 11) * np.sqrt(12 / 11)
    result = evaluate_sample("mean", build_sample(values, clusters), resamples=399)
    for sign, endpoint in (1, result.ci_low), (-1, result.ci_high):
        quantiles = np.sort(sign * t_values)[::-1][9:199]
        amplified = quantiles + np.clip(36 / 12 * (quantiles - student), 0, 2 * student)
        half_width = max(amplified.max(), student[0]) * means.std() / np.sqrt(12)
        assert endpoint == pytest.approx(means.mean() - sign * half_width, abs=1e-6)


def test_monte_carlo_errors_match_the_spread_over_seeds(build_sample, evaluate_sample):
    sample = build_sample(np.random.default_rng(0).normal(0.3, size=40))
    results = [evaluate_sample("mean", sample, seed=seed, resamples=2000) for seed in range(60)]
    for value, error in ("ci_low", "ci_error"), ("p", "p_error"):
        reported = np.mean([getattr(result, error) for result in results])
        assert 0.5 < np.std([getattr(result, value) for result in results]) / reported < 1.4


@pytest.mark.parametrize("interval", ["default", "percentile"])
def test_clusters_that_agree_give_no_interval(interval, rng, build_sample, evaluate_sample):
    before = rng.normal(1000, size=30)
    result = evaluate_sample("mean", build_sample([before + 0.1, before]), interval=interval)
    assert (result.ci_low, result.ci_high, result.interval) == (None, None, "none")
    assert "agree" in result.reason


def test_three_clusters_give_no_interval(build_sample, evaluate_sample):
    result = evaluate_sample("mean", build_sample([1.0, 2.0, 4.0]))
    assert (result.ci_low, result.p) == (None, 0.25)
    assert "needs 4 clusters" in result.reason


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_result_is_scale_equivariant(scale, build_sample, evaluate_sample):
    values = np.random.default_rng(0).normal(0.3, size=30)
    unscaled, scaled = (
        evaluate_sample("mean", build_sample(values)),
        evaluate_sample("mean", build_sample(values * scale)),
    )
    assert (scaled.ci_low / scale, scaled.p) == (
        pytest.approx(unscaled.ci_low, rel=1e-5),
        unscaled.p,
    )


def test_rounding_keeps_a_zero_endpoint_at_zero(build_sample, evaluate_sample):
    for items in range(20, 60):
        result = evaluate_sample("mean", build_sample(np.arange(items) < 2), interval="percentile")
        assert result.ci_low == 0


def test_crossed_clusters_include_the_second_margin(build_sample, evaluate_sample):
    rows, columns = np.indices((30, 8)).reshape(2, -1)
    values = EIGHT_CLUSTERS[0][::10][columns] + np.random.default_rng(0).normal(0, 0.1, 240)
    assert evaluate_sample("mean", build_sample(values, rows)).p < 0.001
    crossed = evaluate_sample("mean", build_sample(values, [rows, columns]))
    assert (crossed.test, crossed.ci_low < 0, crossed.p > 0.2) == ("inverted-interval", True, True)
    assert (
        evaluate_sample("mean", build_sample(values, [rows, columns]), test="sign-flip").p is None
    )


def test_inverted_p_is_the_level_at_which_the_interval_reaches_the_null(
    rng, build_sample, evaluate_sample
):
    sample = build_sample(rng.exponential(size=25))
    interval_result = evaluate_sample("mean", sample, alpha=0.1)
    for null, side, p in (
        (interval_result.ci_low, "greater", 0.05),
        (interval_result.ci_high, "two-sided", 0.1),
    ):
        result = evaluate_sample(
            "mean", sample, null_value=null, alternative=side, test="inverted-interval"
        )
        assert result.p == pytest.approx(p, abs=3e-3)
    wrong_side = {
        "null_value": interval_result.ci_low,
        "alternative": "less",
        "test": "inverted-interval",
    }
    assert evaluate_sample("mean", sample, **wrong_side).p > 0.5


def test_differences_that_mostly_tie_are_not_flipped_about_a_margin():
    """Flips would give 0.0001, though 35 clean items leave room for a rare and large loss."""
    values = np.append(np.zeros(34), 0.01)
    assert prereg.mean(values, null_value=-0.05, alternative="greater").p > 0.05
