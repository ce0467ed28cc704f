"""The data-generating processes. To add one, write a generator and list it in `PROCESSES`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from statistics import NormalDist

import numpy as np

from benchmarks.calibration.studies import Study, binarize
from stats.sample import Floats, RandomFactor, Sample

type Generator = Callable[[Study], Sample]


@dataclass(frozen=True)
class Process:
    """One statistic on one kind of data.

    layouts:        names from `draw_clusters`, separated by spaces
    truth:          by default, the estimate from 400,000 independent items
    cluster_counts: the numbers of clusters to simulate
    max_error_rate: the bound on false passes in each direction
    """

    statistic: str
    description: str
    generate: Generator
    layouts: str
    truth: float | None = None
    cluster_counts: tuple[int, ...] = (8, 20, 50)
    max_error_rate: float = 0.035


def draw_normal(study: Study) -> Sample:
    return study.build_sample(study.draw_normal())


def draw_independent(study: Study) -> Sample:
    return study.build_sample(study.draw_noise())


def draw_exponential(study: Study) -> Sample:
    effects = study.draw_cluster_effects(lambda size: study.rng.exponential(size=size) - 1)
    return study.build_sample(effects + 0.5 * study.draw_noise())


def draw_lognormal(study: Study) -> Sample:
    effects = study.draw_cluster_effects(
        lambda size: study.rng.lognormal(size=size) - math.exp(0.5)
    )
    return study.build_sample(effects + 0.5 * study.draw_noise())


def draw_heavy_tails(study: Study) -> Sample:
    effects = study.draw_cluster_effects(partial(study.rng.standard_t, 3))
    return study.build_sample(effects + 0.5 * study.draw_noise())


def draw_rare_losses(study: Study, declared: bool, statistic: str = "mean") -> Sample:
    """Draw ratings from 1 to 10 that rise by 1 in 16% of items and fall by 8 in 2%."""
    changes = study.rng.choice([1.0, -8.0, 0.0], study.item_count, p=[0.16, 0.02, 0.82])
    before = np.where(changes < 0, 9.0, study.rng.integers(1, 10, study.item_count))
    if statistic == "ratio":
        sample = study.build_sample(before + changes, over=before)
    else:
        sample = study.build_sample(before + changes, before)
    return replace(sample, value_range=(1.0, 10.0)) if declared else sample


def draw_ceiling_ratings(study: Study) -> Sample:
    """Draw ratings with a mean of 4.8: 5 in 92% of items, 4 in 4% and 1 in 4%."""
    latent = study.draw_normal()
    ratings = 5 - binarize(latent, 0.08) - 3 * binarize(latent, 0.04)
    return replace(study.build_sample(ratings), value_range=(1.0, 5.0))


def draw_rates(study: Study, rates: tuple[float, ...], repeats: int = 1) -> Sample:
    difficulty = study.draw_normal()
    terms = [
        np.mean([binarize(study.draw_correlated(difficulty, 0.8), rate) for _ in range(repeats)], 0)
        for rate in rates
    ]
    return study.build_sample(*terms, binary=True)


def _draw_failing_clusters(study: Study) -> Floats:
    return study.draw_cluster_effects(lambda size: 1.0 * (study.rng.random(size) < 0.05))


def draw_rare_failures(study: Study, background: float) -> Sample:
    """Draw failures at a rate of 0.8 in 5% of clusters, and at `background` in the others."""
    rates = np.where(_draw_failing_clusters(study), 0.8, background)
    return study.build_sample(study.draw_bernoulli(rates), binary=True)


def draw_rare_regressions(study: Study) -> Sample:
    """Draw two models with equal failure rates, of which the first fails by cluster."""
    first = draw_rare_failures(study, 0.01).values[0, 0]
    return study.build_sample(first, study.draw_bernoulli(0.0495), binary=True)


def draw_beta_rates(study: Study, mean: float) -> Sample:
    """Draw cluster rates with this `mean` and an intraclass correlation of 0.3."""
    rates = study.draw_cluster_effects(partial(study.rng.beta, mean * 7 / 3, (1 - mean) * 7 / 3))
    return study.build_sample(study.draw_bernoulli(rates), binary=True)


def _add_large_group(study: Study) -> tuple[Study, np.typing.NDArray[np.bool_]]:
    """Return `study` with 500 more independent items, and the mask of its own items."""
    codes = np.append(study.clusters[0], study.clusters.max() + 1 + np.arange(500))
    return Study(codes[None], study.rng), np.arange(len(codes)) < study.item_count


def draw_unpaired_rates(study: Study, rate: float) -> Sample:
    both, in_first = _add_large_group(study)
    return both.build_unpaired(binarize(both.draw_normal(), rate), in_first, binary=True)


def draw_unpaired_skewed(study: Study) -> Sample:
    both, in_first = _add_large_group(study)
    values = (both.rng.exponential(size=both.item_count) - 1) * np.where(in_first, 3, 1)
    return both.build_unpaired(values, in_first)


def draw_unpaired_halves(study: Study) -> Sample:
    """Draw two groups of half the clusters: exponential with SD 2, and normal with SD 1."""
    in_first = study.clusters[0] % 2 == 0
    skewed = 2 * draw_exponential(study).values[0, 0]
    return study.build_unpaired(np.where(in_first, skewed, study.draw_normal()), in_first)


def draw_unpaired_within(study: Study, rate: float | None = None) -> Sample:
    """Draw two groups that share every cluster: normal values, or 0/1 values at `rate`."""
    values, in_first = study.draw_normal(), np.arange(study.item_count) % 3 == 0
    if rate is None:
        return study.build_unpaired(values, in_first)
    return study.build_unpaired(binarize(values, rate), in_first, binary=True)


def draw_macro_average(study: Study) -> Sample:
    """Draw the average accuracy of a small and a large task, both 0.9."""
    sample = draw_unpaired_rates(study, 0.9)
    membership = np.asarray(sample.membership).swapaxes(0, 1)
    return replace(
        sample, values=sample.values.swapaxes(0, 1), weights=(1.0,), membership=membership
    )


def _average_levels(sample: Sample, by_level: Floats, is_repeat: bool = False) -> Sample:
    """Return `sample` with the mean over the first axis of `by_level` (levels x terms x items)."""
    totals, terms = by_level.sum(axis=0), tuple(range(by_level.shape[1]))
    omitted = (totals - by_level)[:, :, None] / (len(by_level) - 1)
    factor = RandomFactor("seed", terms, omitted, is_repeat=is_repeat)
    return replace(sample, values=totals[:, None] / len(by_level), random_factors=(factor,))


def draw_seeds(
    study: Study, seed_count: int, spread: float, shared: float = 0.0, is_repeat: bool = False
) -> Sample:
    """Draw two methods with accuracy 0.7, whose seeds' accuracies have the SD `spread`.

    shared: the SD of an effect of the seed on both methods
    """
    rates = 0.7 + study.rng.normal(0, spread, (seed_count, 2, 1))
    rates = rates + study.rng.normal(0, shared, (seed_count, 1, 1))
    correct = 1.0 * (study.rng.random((seed_count, 2, study.item_count)) < rates)
    return _average_levels(study.build_sample(*correct[0], binary=True), correct, is_repeat)


def draw_seeded_scores(study: Study) -> Sample:
    """Draw two equally good scores, each averaged over 4 seeds that differ in quality."""
    label = study.draw_bernoulli(0.5)
    scores = study.rng.normal(0.5, 0.2, (4, 2, 1)) * label
    scores += study.rng.normal(size=scores.shape)
    return _average_levels(study.build_sample(*scores[0], label=label), scores)


def draw_ratio(study: Study, value: float) -> Sample:
    over = np.exp(0.5 * study.draw_normal())
    return study.build_sample(over * (value + 0.5 * study.draw_normal()), over=over)


def draw_latencies(study: Study) -> Sample:
    return study.build_sample(np.exp(study.draw_normal()), over=np.exp(study.draw_normal()))


def draw_retention(study: Study, clustered: bool) -> Sample:
    """Draw the share of correct answers that stay correct, which is 0.95."""
    before = binarize(study.draw_normal(), 0.7)
    if clustered:
        retained = 1 - study.draw_bernoulli(np.where(_draw_failing_clusters(study), 0.81, 0.01))
    else:
        retained = binarize(study.draw_normal(), 0.95)
    return study.build_sample(before * retained, binary=True, over=before)


def draw_scores(
    study: Study, areas: tuple[float, ...], prevalence: float = 0.5, pure: bool = False
) -> Sample:
    """Draw scores with these ROC `areas`. If `pure`, each cluster has one class."""
    latent = study.draw_cluster_effects(study.rng.normal) if pure else study.draw_normal()
    label, noise = binarize(latent, prevalence), study.draw_normal()
    shifts = [math.sqrt(2) * NormalDist().inv_cdf(area) for area in areas]
    terms = (study.draw_correlated(noise, 0.7) + shift * label for shift in shifts)
    return study.build_sample(*terms, label=label)


def draw_uninformative_clusters(study: Study, column: str) -> Sample:
    """Draw predictions that are 99% correct, except that they are random in 5% of clusters."""
    label = study.draw_bernoulli(0.5)
    errors = study.draw_bernoulli(np.where(_draw_failing_clusters(study), 0.5, 0.01))
    return study.build_sample(np.abs(label - errors), binary=False, **{column: label})


def draw_correlations(study: Study, strengths: tuple[float, ...]) -> Sample:
    against = study.draw_normal()
    terms = (study.draw_correlated(against, strength) for strength in strengths)
    return study.build_sample(*terms, against=against)


def draw_raters(study: Study, strengths: tuple[float, ...], rate: float = 0.3) -> Sample:
    latent = study.draw_normal()
    terms = (binarize(study.draw_correlated(latent, strength), rate) for strength in strengths)
    return study.build_sample(*terms, against=binarize(latent, rate))


def draw_regression(study: Study, slopes: tuple[float, float], baseline: bool = False) -> Sample:
    predictors = np.array([study.draw_normal(), study.draw_normal()])
    outcome = np.array(slopes) @ predictors + study.draw_normal()
    columns = {"predictors": predictors, "folds_by": study.clusters[0] % 4.0}
    if baseline:
        columns["baseline"] = predictors[:1]
    return study.build_sample(outcome, binary=False, **columns)


def draw_residuals(study: Study, shift: float) -> Sample:
    predictor, is_fitted = study.draw_normal(), study.clusters[0] % 2.0
    outcome = predictor + study.draw_normal() + shift * (1 - is_fitted)
    return study.build_sample(outcome, predictors=predictor[None], fit_where=is_fitted)


def bind_parameters(generate: Generator, **parameters: float | str) -> Generator:
    """Return `generate` with the statistic's `parameters` in each sample."""
    return lambda study: replace(generate(study), parameters=parameters)


def draw_durations(study: Study, scales: tuple[float, ...]) -> Sample:
    """Draw correlated lognormal durations, one term for each of the `scales`."""
    difficulty = study.draw_normal()
    return study.build_sample(*(s * np.exp(study.draw_correlated(difficulty, 0.8)) for s in scales))


def draw_predictions(
    study: Study, strengths: tuple[float, ...], cuts: tuple[float, ...], column: str = "label"
) -> Sample:
    """Draw classes from a normal value split at `cuts`, and predictions of these `strengths`."""
    latent = study.draw_normal()
    terms = (np.digitize(study.draw_correlated(latent, strength), cuts) for strength in strengths)
    return study.build_sample(*terms, binary=False, **{column: np.digitize(latent, cuts) * 1.0})


def draw_uncorrelated_spread(study: Study) -> Sample:
    """Draw two uncorrelated columns, of which one sets the spread of the other."""
    against = study.draw_normal()
    return study.build_sample(np.abs(against) * study.draw_normal(), against=against)


def draw_judge(study: Study, rate: float | None = None, effect: float = 0.0) -> Sample:
    """Draw a judge that is correlated 0.8 with the labels and biased by 0.15 SD.

    A tenth of the clusters are labelled. With a `rate`, both are 0/1.
    """
    truth = study.draw_normal()
    labels, judged = truth + effect, study.draw_correlated(truth, 0.8) + effect + 0.15
    if rate is not None:
        labels, judged = binarize(-labels, rate), binarize(-judged, rate)
    is_labelled = study.clusters[0] % 10 == 0
    return study.build_sample(
        judged, binary=rate is not None, corrected_by=labels, labelled=is_labelled * 1.0
    )


def draw_capped_judge(study: Study) -> Sample:
    """Draw lognormal labels on a tenth of the clusters, and a judge whose scores stop at 3."""
    labels, is_labelled = np.exp(study.draw_normal()), study.clusters[0] % 10 == 0
    judged = np.minimum(labels + 0.3 * study.draw_noise(), 3.0)
    return study.build_sample(judged, corrected_by=labels, labelled=is_labelled * 1.0)


FEW = (5, 8, 12, 20, 50)
RARE = (12, 20, 50, 100, 200)
ITEMS = (30, 100, 300)
GROUP = (10, 20, 50)
LARGE = (20, 50, 200)

# fmt: off
# ruff: disable[E501]
PROCESSES = (
    Process("mean", "normal", draw_normal, "equal unequal dominant crossed", 0, FEW),
    Process("mean", "no cluster effect", draw_independent, "unequal crossed", 0),
    Process("mean", "t, 3 df", draw_heavy_tails, "unequal", 0),
    Process("mean", "exponential", draw_exponential, "equal unequal crossed", 0, FEW),
    Process("mean", "lognormal", draw_lognormal, "equal unequal", 0, FEW, 0.055),
    Process("mean", "rare rating losses", partial(draw_rare_losses, declared=True), "single", 0, ITEMS),
    Process("mean", "the same, no range", partial(draw_rare_losses, declared=False), "single", 0, ITEMS),
    Process("mean", "ratings at the ceiling", draw_ceiling_ratings, "single unequal", 4.8, LARGE),
    Process("mean", "unpaired, skewed", draw_unpaired_skewed, "single", 0, GROUP),
    Process("mean", "unpaired halves, one skewed", draw_unpaired_halves, "equal", 0, (16, 20, 50)),
    Process("mean", "unpaired within clusters", draw_unpaired_within, "equal", 0),
    Process("proportion", "0.5", partial(draw_rates, rates=(0.5,)), "unequal dominant crossed", 0.5),
    Process("proportion", "0.95", partial(draw_rates, rates=(0.95,)), "single unequal crossed", 0.95, LARGE),
    Process("proportion", "0.9, 5 repeats", partial(draw_rates, rates=(0.9,), repeats=5), "single unequal", 0.9, LARGE),
    Process("proportion", "0.7 - 0.7", partial(draw_rates, rates=(0.7, 0.7)), "single unequal", 0, LARGE),
    Process("proportion", "0.9 - 0.95", partial(draw_rates, rates=(0.9, 0.95)), "unequal crossed", -0.05, LARGE),
    Process("proportion", "failing clusters, others 0.01", partial(draw_rare_failures, background=0.01), "large", 0.0495, RARE),
    Process("proportion", "failing clusters, others 0.05", partial(draw_rare_failures, background=0.05), "large", 0.0875, RARE),
    Process("proportion", "failing clusters, difference", draw_rare_regressions, "large", 0, RARE),
    Process("proportion", "beta rates, 0.05", partial(draw_beta_rates, mean=0.05), "large", 0.05, RARE),
    Process("proportion", "beta rates, 0.4", partial(draw_beta_rates, mean=0.4), "large", 0.4),
    Process("proportion", "unpaired, 0.9", partial(draw_unpaired_rates, rate=0.9), "single equal", 0, GROUP),
    Process("proportion", "unpaired within clusters, 0.9", partial(draw_unpaired_within, rate=0.9), "equal", 0),
    Process("proportion", "macro average, 0.9", draw_macro_average, "single", 0.9, GROUP),
    Process("proportion", "2 seeds", partial(draw_seeds, seed_count=2, spread=0.02), "single", 0, (500, 2000)),
    Process("proportion", "3 seeds", partial(draw_seeds, seed_count=3, spread=0.01), "single", 0, (2000, 10_000)),
    Process("proportion", "3 seeds, shared effect", partial(draw_seeds, seed_count=3, spread=0.02, shared=0.05), "single", 0, (2000,)),
    Process("proportion", "10 seeds", partial(draw_seeds, seed_count=10, spread=0.03), "single", 0, (500,)),
    Process("proportion", "3 epochs", partial(draw_seeds, seed_count=3, spread=0, is_repeat=True), "single", 0, (500,)),
    Process("ratio", "0.8", partial(draw_ratio, value=0.8), "single unequal crossed", 0.8),
    Process("ratio", "lognormal latencies", draw_latencies, "single unequal", 1, max_error_rate=0.055),
    Process("ratio", "0.95 of 0/1 measures", partial(draw_retention, clustered=False), "unequal", 0.95, LARGE),
    Process("ratio", "failing clusters", partial(draw_retention, clustered=True), "large", 0.95, (20, 50)),
    Process("ratio", "rare rating losses", partial(draw_rare_losses, declared=True, statistic="ratio"), "single", 1, ITEMS),
    Process("auc", "0.76", partial(draw_scores, areas=(0.76,)), "unequal crossed", 0.76),
    Process("auc", "0.76, one class per cluster", partial(draw_scores, areas=(0.76,), pure=True), "unequal", 0.76, (20, 50)),
    Process("auc", "0.95, 10% positive", partial(draw_scores, areas=(0.95,), prevalence=0.1), "unequal", 0.95, (20, 50)),
    Process("auc", "0.95 - 0.85", partial(draw_scores, areas=(0.95, 0.85)), "single unequal", 0.1, (20, 50)),
    Process("auc", "uninformative clusters", partial(draw_uninformative_clusters, column="label"), "large", 0.9655, (20, 50)),
    Process("auc", "4 seeds", draw_seeded_scores, "single", 0, (200,)),
    Process("average_precision", "0.46", partial(draw_scores, areas=(0.85,), prevalence=0.1), "unequal", None, (20, 50)),
    Process("average_precision", "difference of 0.33", partial(draw_scores, areas=(0.95, 0.8), prevalence=0.2), "single unequal", None, (20, 50)),
    Process("spearman", "0", partial(draw_correlations, strengths=(0.0,)), "unequal crossed", 0),
    Process("spearman", "0.79", partial(draw_correlations, strengths=(0.8,)), "single unequal"),
    Process("kappa", "0.8", partial(draw_raters, strengths=(0.95,)), "unequal"),
    Process("kappa", "0.3, rare category", partial(draw_raters, strengths=(0.6,), rate=0.1), "unequal"),
    Process("kappa", "uninformative clusters", partial(draw_uninformative_clusters, column="against"), "large", 0.931, (20, 50)),
    Process("kappa", "quadratic, 5 ratings", bind_parameters(partial(draw_predictions, strengths=(0.85,), cuts=(-1.5, -0.7, 0, 0.8), column="against"), weights="quadratic"), "single unequal", None, (20, 50)),
    Process("pearson", "0.8", partial(draw_correlations, strengths=(0.8,)), "single unequal", 0.8),
    Process("pearson", "0.8 - 0.6", partial(draw_correlations, strengths=(0.8, 0.6)), "unequal", 0.2),
    Process("pearson", "0, unequal spread", draw_uncorrelated_spread, "single unequal", 0, (20, 50)),
    Process("quantile", "lognormal median", bind_parameters(partial(draw_durations, scales=(1,)), quantile=0.5), "single unequal crossed", 1),
    Process("quantile", "lognormal 0.95", bind_parameters(partial(draw_durations, scales=(1,)), quantile=0.95), "unequal", math.exp(NormalDist().inv_cdf(0.95)), (100, 200)),
    Process("quantile", "difference of medians", bind_parameters(partial(draw_durations, scales=(1.5, 1)), quantile=0.5), "single unequal", 0.5, (20, 50)),
    Process("f1", "16% positive", partial(draw_predictions, strengths=(0.9,), cuts=(1,)), "single unequal", None, (20, 50, 200)),
    Process("f1", "difference", partial(draw_predictions, strengths=(0.9, 0.7), cuts=(0.5,)), "single unequal", None, (20, 50)),
    Process("f1", "macro, 3 classes", bind_parameters(partial(draw_predictions, strengths=(0.9,), cuts=(-0.3, 1.3)), average="macro"), "single unequal", None, (20, 50)),
    Process("mcc", "16% positive", partial(draw_predictions, strengths=(0.9,), cuts=(1,)), "single unequal", None, (20, 50, 200)),
    Process("mcc", "0, 3 classes", partial(draw_predictions, strengths=(0.0,), cuts=(-0.3, 1.3)), "unequal", 0),
    Process("tpr_at_fpr", "chance at 0.05", bind_parameters(partial(draw_scores, areas=(0.5,)), fpr=0.05), "single unequal", 0.05, LARGE),
    Process("tpr_at_fpr", "area 0.85 at 0.1", bind_parameters(partial(draw_scores, areas=(0.85,)), fpr=0.1), "single unequal", None, (50, 200)),
    Process("tpr_at_fpr", "difference at 0.1", bind_parameters(partial(draw_scores, areas=(0.85, 0.7)), fpr=0.1), "unequal", None, (50, 200)),
    Process("corrected_mean", "biased judge", draw_judge, "equal unequal", 0, (80, 200)),
    Process("corrected_mean", "biased judge, rate 0.9", partial(draw_judge, rate=0.9), "single equal", 0.9, (200, 500)),
    Process("corrected_mean", "lognormal, capped judge", draw_capped_judge, "single", math.exp(0.5), (300,), 0.055),
    Process("cv_r2", "0.5", partial(draw_regression, slopes=(1, 0)), "unequal", 0.5),
    Process("cv_r2", "0.11 over a baseline", partial(draw_regression, slopes=(1, 0.5), baseline=True), "unequal", 1 / 9, (20, 50)),
    Process("residual_sign", "0.84", partial(draw_residuals, shift=1), "unequal", NormalDist().cdf(1)),
)
# ruff: enable[E501]
# fmt: on
