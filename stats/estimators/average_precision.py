"""Average precision: over the positives, the mean precision at each one's score."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from stats.estimators.binary_labels import (
    ONE_CLASS,
    build_classifier_estimator,
    build_classifier_intervals,
    sort_by_score,
)
from stats.estimators.ranks import Lanes, compute_centered_ranks, to_lanes
from stats.inference import InferenceMethods, PValue
from stats.resampling.clusters import ClusterDesign, Weighted
from stats.resampling.estimator import Estimator, combine_series, flatten_series
from stats.resampling.permutations import build_label_tests, build_swap_test, run_shuffle_test
from stats.resampling.rng import Counts, Orders, compile_kernel
from stats.sample import Floats, Ints, Options, Sample


def build_methods(samples: Sequence[Sample], options: Options) -> list[InferenceMethods]:
    """Return the inference methods of each of the `samples`."""
    return [_build_cell_methods(sample, options) for sample in samples]


def _build_cell_methods(sample: Sample, options: Options) -> InferenceMethods:
    precision = build_classifier_estimator(sample, options, _build_series)
    shuffle = None if precision.strata is None else partial(_run_shuffle_test, precision)
    tests, weaker_tests = build_label_tests(precision, 0.0, shuffle)
    # No score has an average precision of 0, so that null stands for chance: the positives' share.
    prevalence = flatten_series(sample.columns["label"]).mean(axis=1, keepdims=True)
    against_chance = options.null_value == 0 and abs(sum(sample.weights)) > 1e-9
    return InferenceMethods(
        precision.estimate,
        build_classifier_intervals(precision),
        {"swap": build_swap_test(precision, _build_series, compute_centered_ranks), **tests},
        precision.compute_limits(0.0, 1.0),
        weaker_tests,
        ONE_CLASS,
        float(combine_series(prevalence, sample.weights)[0]) if against_chance else None,
        precision.get_influence,
    )


def _run_shuffle_test(precision: Estimator) -> PValue:
    sample, design = precision.sample, precision.design
    # Each item appears once in each class. A shuffle keeps one of its two copies.
    doubled = Sample(
        np.tile(sample.values, 2),
        np.hstack([sample.clusters, sample.clusters + design.units]),
        columns={"label": np.concatenate([np.ones_like(sample.values), 0 * sample.values], -1)},
    )
    series = _build_series(doubled, ClusterDesign(doubled.clusters))
    labels, sizes = np.asarray(precision.strata, np.uint8), np.bincount(design.unit)

    def compute_excess_precision(orders: Orders) -> Floats:
        positive = labels[orders]
        prevalence: Floats = positive @ sizes / sizes.sum()
        return combine_series(series(np.hstack([positive, positive ^ 1])), (1.0,)) - prevalence

    return run_shuffle_test(compute_excess_precision, labels[None].astype(float), precision.options)


def _build_series(sample: Sample, design: ClusterDesign) -> Weighted:
    sweeps = sort_by_score(sample, design)

    def compute_precisions(counts: Counts) -> Floats:
        weights, out = to_lanes(counts), np.zeros((len(sweeps), len(counts)))
        for sweep, row in zip(sweeps, out, strict=True):
            _accumulate_precision(weights, *sweep, row)
        return out

    return compute_precisions


@compile_kernel
def _accumulate_precision(
    weights: Lanes,
    units: Ints,
    positive: NDArray[np.bool_],
    ends_tie: NDArray[np.bool_],
    out: Floats,
) -> None:
    """Fill `out`. In descending order, each positive adds the precision at its score."""
    width = weights.shape[1]
    positives, negatives = np.zeros(width, np.int32), np.zeros(width, np.int32)
    credited = np.zeros(width, np.int32)
    for item in range(len(units)):
        unit = units[item]
        if positive[item] and ends_tie[item]:
            for lane in range(width):
                total = np.int32(positives[lane] + weights[unit, lane])
                ranked_count = max(np.int32(total + negatives[lane]), np.int32(1))
                out[lane] += (
                    float(np.int32(total - credited[lane])) * float(total) / float(ranked_count)
                )
                positives[lane] = credited[lane] = total
        elif positive[item]:
            for lane in range(width):
                positives[lane] += weights[unit, lane]
        else:
            for lane in range(width):
                negatives[lane] += weights[unit, lane]
    for lane in range(width):
        out[lane] = out[lane] / positives[lane] if negatives[lane] else np.nan
