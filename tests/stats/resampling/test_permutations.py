import itertools

import numpy as np
import pytest
import scipy.stats
from sklearn.metrics import average_precision_score, cohen_kappa_score, roc_auc_score

SIDES = {"two-sided": np.abs, "greater": np.positive, "less": np.negative}
ORACLES = {
    "auc": ("label", 0.5, lambda y, other: roc_auc_score(other, y) - 0.5),
    "average_precision": (
        "label",
        0.0,
        lambda y, other: average_precision_score(other, y) - np.mean(other),
    ),
    "spearman": ("against", 0.0, lambda y, other: scipy.stats.spearmanr(y, other).statistic),
    "kappa": ("against", 0.0, cohen_kappa_score),
}


def compute_extreme_shares(draws, observed):
    return [np.mean(side(draws) >= side(observed) - 1e-12) for side in SIDES.values()]


@pytest.mark.parametrize("statistic", ORACLES)
def test_swaps_equal_enumeration(statistic, rng, build_sample, evaluate_sample):
    key, _, oracle = ORACLES[statistic]
    clusters, other = rng.permutation(24) % 5, rng.permutation(24) % 2
    values = other + rng.integers(3, size=(2, 24))
    ranked = values if statistic == "kappa" else scipy.stats.rankdata(values, axis=1)
    draws = [
        oracle(np.where(swap, *ranked[::-1]), other) - oracle(np.where(swap, *ranked), other)
        for swap in np.array(list(itertools.product((0, 1), repeat=5)))[:, clusters]
    ]
    sample = build_sample(values, clusters, **{key: other})
    results = [
        evaluate_sample(statistic, sample, alternative=side, interval="none") for side in SIDES
    ]
    assert [result.p for result in results] == compute_extreme_shares(draws, draws[0])
    assert results[0].test == "swap"


@pytest.mark.parametrize("statistic", ORACLES)
def test_label_permutations_equal_enumeration(statistic, rng, build_sample, evaluate_sample):
    key, chance, oracle = ORACLES[statistic]
    clusters, values = np.arange(21) % 7, rng.integers(3, size=21)
    labels = [np.isin(clusters, chosen) * 1 for chosen in itertools.combinations(range(7), 3)]
    draws = [oracle(values, label) for label in labels]
    sample = build_sample(values, clusters, **{key: labels[9]})
    results = [
        evaluate_sample(statistic, sample, null_value=chance, alternative=side) for side in SIDES
    ]
    assert [result.p for result in results] == compute_extreme_shares(draws, draws[9])
    assert results[0].test == "label-permutation"


def test_every_order_of_few_items(rng, build_sample, evaluate_sample):
    x, y = rng.normal(size=(2, 6))
    ranks = scipy.stats.rankdata([x, y], axis=1) - 3.5
    draws = np.array(list(itertools.permutations(ranks[0]))) @ ranks[1]
    assert (
        evaluate_sample("spearman", build_sample(x, against=y)).p
        == compute_extreme_shares(draws, ranks[0] @ ranks[1])[0]
    )


def test_sampled_labels_agree_with_mann_whitney(rng, build_sample, evaluate_sample):
    label = np.arange(40) < 15
    scores = rng.normal(size=40) + 0.4 * label
    result = evaluate_sample("auc", build_sample(scores, label=label), null_value=0.5)
    exact = scipy.stats.mannwhitneyu(scores[label], scores[~label], method="exact").pvalue
    assert abs(result.p - exact) < 4 * result.p_error


def test_sampled_swaps_agree_with_scipy(rng, build_sample, evaluate_sample):
    label = np.arange(100) < 40
    ranks = scipy.stats.rankdata(rng.normal(size=(2, 100)) + label, axis=1)

    def compute_difference(first, second, axis):
        wins = [scipy.stats.rankdata(r, axis=axis)[..., label].sum(axis) for r in (first, second)]
        return np.abs(wins[0] - wins[1])

    expected = scipy.stats.permutation_test(
        ranks,
        compute_difference,
        permutation_type="samples",
        alternative="greater",
        n_resamples=2000,
        rng=rng,
    )
    result = evaluate_sample("auc", build_sample(ranks, label=label), resamples=2000)
    assert abs(result.p - expected.pvalue) < 6 * result.p_error


@pytest.mark.parametrize("statistic", ["auc", "average_precision", "spearman"])
def test_a_change_of_scale_is_no_difference(statistic, rng, build_sample, evaluate_sample):
    label = np.arange(80) % 2
    scores = rng.normal(size=80) + label
    sample = build_sample([scores, 100 + np.exp(scores)], **{ORACLES[statistic][0]: label})
    result = evaluate_sample(statistic, sample, resamples=500)
    assert (result.estimate, result.p, result.ci_low) == (0, 1, None)


def test_label_permutation_requires_exchangeable_clusters(rng, build_sample, evaluate_sample):
    scores, items = rng.normal(size=60), np.arange(60)

    def get_test_names(clusters, label):
        sample = build_sample(scores, clusters, label=label)
        names = "default", "label-permutation"
        return [evaluate_sample("auc", sample, null_value=0.5, test=name).test for name in names]

    assert get_test_names(items // 4, items % 2) == ["inverted-interval", "none"]
    assert get_test_names(items % 14, items % 2) == ["inverted-interval", "label-permutation"]


def test_average_precision_is_tested_against_the_prevalence(build_sample, evaluate_sample):
    rng = np.random.default_rng(0)
    sample = build_sample(rng.normal(size=400), np.arange(400) // 10, label=rng.random(400) < 0.5)
    result = evaluate_sample("average_precision", sample)
    assert (result.ci_low > 0.3, result.p > 0.05) == (True, True)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_ratio_of_one_is_a_difference_of_zero(sign, rng, build_sample, evaluate_sample):
    values = rng.exponential(size=(2, 12))
    sample = build_sample(sign * values[0], over=sign * values[1])
    ratio = evaluate_sample("ratio", sample, null_value=1, alternative="greater")
    assert ratio.p == evaluate_sample("mean", build_sample(values), alternative="greater").p
