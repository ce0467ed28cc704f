"""The area under the ROC curve: P(a positive scores above a negative), with ties counted half."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from stats.estimators.binary_labels import (
    ONE_CLASS,
    build_classifier_estimator,
    build_classifier_intervals,
)
from stats.estimators.ranks import Lanes, compute_centered_ranks, to_lanes
from stats.inference import InferenceMethods
from stats.resampling.clusters import ClusterDesign, Weighted
from stats.resampling.estimator import flatten_series
from stats.resampling.permutations import build_label_tests, build_product_test, build_swap_test
from stats.resampling.rng import Counts, compile_kernel
from stats.sample import Floats, Ints, Options, Sample


def build_methods(samples: Sequence[Sample], options: Options) -> list[InferenceMethods]:
    """Return the inference methods of each of the `samples`."""
    return [_build_cell_methods(sample, options) for sample in samples]


def _build_cell_methods(sample: Sample, options: Options) -> InferenceMethods:
    auc = build_classifier_estimator(sample, options, _build_series)
    labels = flatten_series(sample.columns["label"])
    centered = labels - labels.mean(axis=1, keepdims=True)
    pair_counts = labels.sum(axis=1, keepdims=True) * (1 - labels).sum(axis=1, keepdims=True)
    ranks = compute_centered_ranks(flatten_series(sample.values)) / np.maximum(pair_counts, 1)
    tests, weaker_tests = build_label_tests(auc, 0.5, build_product_test(auc, ranks, centered))
    return InferenceMethods(
        auc.estimate,
        build_classifier_intervals(auc),
        {"swap": build_swap_test(auc, _build_series, compute_centered_ranks), **tests},
        auc.compute_limits(0.0, 1.0),
        weaker_tests,
        ONE_CLASS,
        influence=auc.get_influence,
    )


def _build_series(sample: Sample, design: ClusterDesign) -> Weighted:
    sweeps = []
    for scores, labels in zip(
        flatten_series(sample.values), flatten_series(sample.columns["label"]), strict=True
    ):
        # Counting ties as half equals averaging the best and the worst order of tied items.
        best, worst = np.lexsort((labels, scores)), np.lexsort((-labels, scores))
        orders = [best] if np.array_equal(best, worst) else [best, worst]
        sweeps.append([(design.unit[order], labels[order] == 1) for order in orders])

    def compute_areas(counts: Counts) -> Floats:
        weights, out = to_lanes(counts), np.zeros((len(sweeps), len(counts)))
        for orders, area in zip(sweeps, out, strict=True):
            for units, positive in orders:
                _add_area(weights, units, positive, area)
            area /= len(orders)
        return out

    return compute_areas


@compile_kernel
def _add_area(weights: Lanes, units: Ints, positive: NDArray[np.bool_], out: Floats) -> None:
    """Add the area to `out`. In ascending order, each positive exceeds the preceding negatives."""
    width = weights.shape[1]
    positives, negatives = np.zeros(width, np.uint32), np.zeros(width, np.uint32)
    concordant_pairs = np.zeros(width, np.uint64)
    for item in range(len(units)):
        unit = units[item]
        if positive[item]:
            for lane in range(width):
                positives[lane] += weights[unit, lane]
                concordant_pairs[lane] += np.uint64(weights[unit, lane]) * np.uint64(
                    negatives[lane]
                )
        else:
            for lane in range(width):
                negatives[lane] += weights[unit, lane]
    for lane in range(width):
        out[lane] += concordant_pairs[lane] / (float(positives[lane]) * float(negatives[lane]))
