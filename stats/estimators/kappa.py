"""Cohen's kappa: the agreement of two raters beyond chance, optionally weighted by distance."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from stats.estimators.confusion import Confusion, list_categories
from stats.inference import InferenceMethods
from stats.resampling.clusters import ClusterDesign
from stats.resampling.estimator import Estimator
from stats.resampling.permutations import build_label_tests, build_product_test, build_swap_test
from stats.sample import Floats, Options, Sample

_WEIGHT_EXPONENTS = {"linear": 1, "quadratic": 2}


def build_methods(samples: Sequence[Sample], options: Options) -> list[InferenceMethods]:
    """Return the methods of each of the `samples`."""
    return [_build_cell_methods(sample, options) for sample in samples]


def _build_cell_methods(sample: Sample, options: Options) -> InferenceMethods:
    categories, design = list_categories(sample, "against"), ClusterDesign(sample.clusters)
    agreement = _build_agreement(categories, sample.parameters.get("weights"))
    statistic = partial(_compute_kappa, agreement)
    confusion = Confusion("against", categories, agreement, statistic, is_pooled=True)
    kappa = Estimator(sample, design, options, confusion.build_series(sample, design))

    # Kappa is a sum of products of the raters' centered indicators, which a shuffle can permute.
    first, second = confusion.encode(sample)
    second, item_count = agreement @ second, first.shape[-1]
    first_means, second_means = first.mean(-1, keepdims=True), second.mean(-1, keepdims=True)
    scale = item_count * (1 - (first_means * second_means).sum(axis=1, keepdims=True))
    left = ((first - first_means) / np.where(scale > 0, scale, 1.0)).reshape(-1, item_count)
    right = (second - second_means).reshape(-1, item_count)
    tests, weaker_tests = build_label_tests(kappa, 0.0, build_product_test(kappa, left, right))
    return InferenceMethods(
        kappa.estimate,
        confusion.build_intervals(kappa),
        {"swap": build_swap_test(kappa, confusion.build_series, np.asarray), **tests},
        kappa.compute_limits(-1.0, 1.0),
        weaker_tests,
        "both raters give the same single category throughout",
        influence=kappa.get_influence,
    )


def _build_agreement(categories: Floats, weights: float | str | None) -> Floats:
    """Return the credit for each pair of `categories`: 1 less their scaled distance."""
    if weights is None or len(categories) == 1:
        return np.eye(len(categories))
    distances = np.abs(categories[:, None] - categories) / np.ptp(categories)
    return np.asarray(1 - distances ** _WEIGHT_EXPONENTS[str(weights)])


def _compute_kappa(agreement: Floats, rows: Floats, columns: Floats, agreed: Floats) -> Floats:
    item_count = rows.sum(axis=1)
    chance = (rows * np.einsum("ij,sjr->sir", agreement, columns)).sum(axis=1)
    return np.asarray((item_count * agreed.sum(axis=1) - chance) / (item_count**2 - chance))
