"""Every reweighted statistic against a library that is given the resampled rows themselves."""

import numpy as np
import pytest
from scipy.stats import spearmanr
from sklearn.metrics import average_precision_score, cohen_kappa_score, r2_score, roc_auc_score

from stats.catalog import evaluate
from stats.sample import Options

ITEMS = 90


def predict_linear(x, y, at):
    slopes = np.linalg.lstsq(np.c_[np.ones(len(y)), x.T], y)[0]
    return slopes[0] + slopes[1:] @ at


def compute_cv_r2(y, predictors, folds_by, baseline=None):
    predicted = np.empty(len(y))
    for fold in np.unique(folds_by):
        is_held_out = folds_by == fold
        predicted[is_held_out] = predict_linear(
            predictors[:, ~is_held_out], y[~is_held_out], predictors[:, is_held_out]
        )
    subtracted = 0 if baseline is None else compute_cv_r2(y, baseline, folds_by)
    return r2_score(y, predicted) - subtracted


def compute_share_above(y, predictors, fit_where):
    fitted, scored = fit_where > 0, fit_where != 1
    return np.mean(
        y[scored] > predict_linear(predictors[:, fitted], y[fitted], predictors[:, scored])
    )


ORACLES = {
    "ratio": lambda y, over: y.mean() / over.mean(),
    "auc": lambda y, label: roc_auc_score(label, y),
    "average_precision": lambda y, label: average_precision_score(label, y),
    "spearman": lambda y, against: spearmanr(y, against).statistic,
    "kappa": lambda y, against: cohen_kappa_score(y, against),
    "cv_r2": compute_cv_r2,
    "residual_sign": compute_share_above,
}


def generate_data(statistic, rng, shape):
    """Values with many ties, and the statistic's columns."""
    signal, x = rng.integers(3, size=ITEMS), rng.normal(size=(2, ITEMS))
    values = signal + rng.integers(4, size=(*shape, ITEMS))
    return values, {
        "ratio": {"over": signal + 0.3},
        "auc": {"label": signal == 2},
        "average_precision": {"label": signal == 2},
        "spearman": {"against": signal},
        "kappa": {"against": signal},
        "cv_r2": {"predictors": [signal, *x], "baseline": x[:1], "folds_by": np.arange(ITEMS) % 4},
        "residual_sign": {"predictors": x + signal, "fit_where": rng.integers(3, size=ITEMS)},
    }[statistic]


def compute_reference(statistic, sample, items):
    def compute_series(term, level):
        columns = {key: c[..., term, level, items] for key, c in sample.columns.items()}
        return ORACLES[statistic](sample.values[term, level, items], **columns)

    levels = range(sample.values.shape[1])
    return sum(
        w * np.mean([compute_series(t, k) for k in levels]) for t, w in enumerate(sample.weights)
    )


@pytest.mark.parametrize("statistic", ORACLES)
def test_estimate_of_a_contrast_over_levels(statistic, rng, build_sample, evaluate_sample):
    values, columns = generate_data(statistic, rng, (3, 2))
    sample = build_sample(values, np.arange(ITEMS) % 11, (1.0, -0.5, 2.0), **columns)
    result = evaluate_sample(statistic, sample, interval="none", test="none")
    assert result.estimate == pytest.approx(
        compute_reference(statistic, sample, np.arange(ITEMS)), abs=1e-12
    )


@pytest.mark.parametrize("statistic", ORACLES)
@pytest.mark.parametrize("crossed", [False, True])
def test_percentiles_of_a_difference(
    statistic, crossed, build_sample, evaluate_sample, draw_resampled_items
):
    rng = np.random.default_rng(crossed)
    values, columns = generate_data(statistic, rng, (2, 1))
    clusters = [rng.permutation(ITEMS) % 13, np.arange(ITEMS) % 9][: 1 + crossed]
    sample = build_sample(values, clusters, **columns)
    references = [
        compute_reference(statistic, sample, items) for items in draw_resampled_items(sample, 37)
    ]
    for alpha in 0.05, 0.5:
        result = evaluate_sample(
            statistic, sample, interval="percentile", resamples=37, alpha=alpha
        )
        expected = np.quantile(references, [alpha / 2, 1 - alpha / 2])
        assert [result.ci_low, result.ci_high] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("statistic", ORACLES)
def test_default_is_near_the_jackknife_and_contains_the_percentiles(
    statistic, build_sample, evaluate_sample
):
    values, columns = generate_data(statistic, np.random.default_rng(0), (1, 1))
    sample = build_sample(values, np.arange(ITEMS) % 45, **columns)
    jackknife_estimates = [
        compute_reference(statistic, sample, sample.clusters[0] != cluster) for cluster in range(45)
    ]
    normal_width = 2 * 1.96 * np.sqrt(44 * np.var(jackknife_estimates))
    default = evaluate_sample(statistic, sample)
    percentile = evaluate_sample(statistic, sample, interval="percentile")
    assert default.ci_low <= percentile.ci_low < percentile.ci_high <= default.ci_high
    assert 0.98 < (default.ci_high - default.ci_low) / normal_width < 1.7
    at_the_end = evaluate_sample(
        statistic, sample, null_value=default.ci_low, alternative="greater"
    )
    assert at_the_end.p == pytest.approx(0.025, abs=2e-4)


@pytest.mark.parametrize("statistic", ["mean", *ORACLES])
def test_threads_and_other_cells_change_no_digit(statistic, build_sample, monkeypatch):
    rng, samples = np.random.default_rng(0), []
    for cell in range(5):
        values, columns = generate_data(statistic.replace("mean", "ratio"), rng, (1 + cell % 2, 1))
        scale = 1 if statistic == "kappa" else np.pi
        clusters = np.arange(ITEMS) % (ITEMS if cell < 4 else 20)
        samples.append(build_sample(values * scale, clusters, **columns))
    monkeypatch.setattr("numba.config.NUMBA_NUM_THREADS", 1)
    alone = [evaluate(statistic, [sample], Options())[0] for sample in samples]
    monkeypatch.setattr("numba.config.NUMBA_NUM_THREADS", 2)
    assert evaluate(statistic, samples[::-1], Options())[::-1] == alone
    first, second = (Options(seed=seed, interval="percentile", test="none") for seed in (0, 1))
    assert evaluate(statistic, samples[:1], first) != evaluate(statistic, samples[:1], second)


def test_many_clusters_are_jackknifed_in_groups(build_sample, evaluate_sample):
    # Sorted items would make groups taken in order look alike.
    values = np.sort(np.random.default_rng(0).normal(size=3000))
    result = evaluate_sample("ratio", build_sample(values, over=1), resamples=2000, test="none")
    assert result.ci_high - result.ci_low == pytest.approx(3.92 / np.sqrt(3000), rel=0.1)


def test_pure_clusters_are_resampled_within_their_class(build_sample, evaluate_sample):
    scores, label = np.random.default_rng(0).normal(size=40), np.arange(40) < 2
    stratified = evaluate_sample("auc", build_sample(scores, label=label), interval="percentile")
    assert (stratified.dropped_resamples, stratified.ci_low < stratified.ci_high) == (0, True)
    mixed = build_sample(scores, np.arange(40) % 20, label=label)
    dropped = evaluate_sample("auc", mixed, interval="percentile").dropped_resamples
    assert dropped == pytest.approx(10_000 * 0.9**20, rel=0.1)
    assert "each class in 5 clusters" in evaluate_sample("auc", mixed).reason


def test_a_perfect_ranking_has_no_interval(build_sample, evaluate_sample):
    result = evaluate_sample(
        "auc", build_sample(np.arange(40), label=np.arange(40) > 20), null_value=0.5
    )
    assert (result.estimate, result.ci_low, result.p) == (1, None, 1 / 10_001)


def test_kappa_allows_for_an_agreement_that_was_not_seen(build_sample, evaluate_sample):
    items = np.arange(300)
    result = evaluate_sample("kappa", build_sample(items < 8, against=items >= 292))
    assert result.estimate < 0
    assert result.ci_high > 0.25


def test_a_denominator_near_zero_gives_no_interval(rng, build_sample, evaluate_sample):
    over = rng.normal(size=30)
    result = evaluate_sample(
        "ratio", build_sample(rng.normal(5, size=30), over=over - over.mean() + 0.05)
    )
    assert (result.ci_low, result.p) == (None, None)
    assert "denominator" in result.reason


def test_a_redundant_predictor_adds_nothing(rng, build_sample, evaluate_sample):
    x, y = rng.normal(size=(2, 60))
    columns = {"predictors": [x, 3 * x + 1e6, np.full(60, 0.1)], "baseline": [x]}
    result = evaluate_sample("cv_r2", build_sample(x + y, folds_by=np.arange(60) % 3, **columns))
    assert (result.estimate, result.ci_low, result.p) == (0, None, None)


@pytest.mark.parametrize(
    ("statistic", "columns", "reason"),
    [
        ("auc", {"label": 1}, "one class"),
        ("average_precision", {"label": 0}, "one class"),
        ("spearman", {"against": 3}, "constant"),
        ("ratio", {"over": [0.1, 0.2, -0.3, 0]}, "denominator"),
    ],
)
def test_an_undefined_estimate_has_a_reason(
    statistic, columns, reason, build_sample, evaluate_sample
):
    result = evaluate_sample(statistic, build_sample([1, 2, 3, 4], **columns))
    assert (result.estimate, result.p) == (None, None)
    assert reason in result.reason
