"""The highest true-positive rate of any threshold whose false-positive rate is at most `fpr`."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from stats.estimators.binary_labels import ONE_CLASS, build_classifier_estimator, sort_by_score
from stats.estimators.ranks import Lanes, to_lanes
from stats.estimators.thresholds import (
    bound_quantile,
    build_threshold_intervals,
    compute_share_half_widths,
)
from stats.inference import HalfWidths, InferenceMethods
from stats.resampling.clusters import ClusterDesign, Weighted, renumber_clusters
from stats.resampling.estimator import flatten_series
from stats.resampling.rng import Counts, compile_kernel
from stats.sample import Floats, Ints, Mask, Options, Sample


def build_methods(samples: Sequence[Sample], options: Options) -> list[InferenceMethods]:
    """Return the methods of each of the `samples`."""
    return [_build_cell_methods(sample, options) for sample in samples]


def _build_cell_methods(sample: Sample, options: Options) -> InferenceMethods:
    fpr = float(sample.parameters["fpr"])
    estimator = build_classifier_estimator(sample, options, partial(_build_series, fpr))
    scores, labels = flatten_series(sample.values), flatten_series(sample.columns["label"]) == 1
    # A score without information has a rate of `fpr`, so a null of 0 stands for that.
    is_against_chance = options.null_value == 0 and abs(sum(sample.weights)) > 1e-9
    return InferenceMethods(
        estimator.estimate,
        build_threshold_intervals(
            estimator,
            lambda: list(
                map(partial(_build_half_widths, fpr, sample), scores, labels, strict=True)
            ),
        ),
        limits=estimator.compute_limits(0.0, 1.0),
        why_undefined=ONE_CLASS,
        null_value=fpr * sum(sample.weights) if is_against_chance else None,
        influence=estimator.get_influence,
    )


def _build_half_widths(fpr: float, sample: Sample, scores: Floats, is_positive: Mask) -> HalfWidths:
    """Join the uncertainty of the threshold with that of the share of positives above it."""
    positives, negatives = scores[is_positive], scores[~is_positive]
    positive_design, negative_design = (
        ClusterDesign(renumber_clusters(sample.clusters[:, mask]))
        for mask in (is_positive, ~is_positive)
    )
    threshold = np.sort(negatives)[-1 - _count_allowed(fpr, len(negatives))]
    rate = float(np.mean(positives > threshold))
    threshold_bounds = bound_quantile(negatives, 1 - fpr, negative_design)
    share_half_widths = compute_share_half_widths(positives > threshold, positive_design)

    def compute_half_widths(tail: float) -> tuple[float, float]:
        highest, lowest = (float(np.mean(positives > end)) for end in threshold_bounds(tail))
        lower, upper = share_half_widths(tail)
        return math.hypot(lower, rate - lowest), math.hypot(upper, highest - rate)

    return compute_half_widths


def _build_series(fpr: float, sample: Sample, design: ClusterDesign) -> Weighted:
    sweeps = sort_by_score(sample, design)

    def compute_rates(counts: Counts) -> Floats:
        weights, out = to_lanes(counts), np.empty((len(sweeps), len(counts)))
        for sweep, row in zip(sweeps, out, strict=True):
            _compute_rates(weights, *sweep, fpr, row)
        return out

    return compute_rates


@compile_kernel
def _count_allowed(fpr: float, negative_count: int) -> int:
    """Return how many of the negatives may lie above the threshold."""
    return min(int(fpr * negative_count + 1e-9), negative_count - 1)


@compile_kernel
def _compute_rates(
    weights: Lanes, units: Ints, is_positive: Mask, ends_tie: Mask, fpr: float, out: Floats
) -> None:
    """Lower the threshold from the top score until every resample has too many false positives."""
    width = weights.shape[1]
    totals, counts = np.zeros((2, width), np.int32), np.zeros((2, width), np.int32)
    for item in range(len(units)):
        total, unit = totals[int(is_positive[item])], units[item]
        for lane in range(width):
            total[lane] += weights[unit, lane]
    allowed, detected = np.empty(width, np.int32), np.zeros(width, np.int32)
    for lane in range(width):
        allowed[lane] = _count_allowed(fpr, totals[0, lane])
    for item in range(len(units)):
        count, unit = counts[int(is_positive[item])], units[item]
        for lane in range(width):
            count[lane] += weights[unit, lane]
        if ends_tie[item]:
            for lane in range(width):
                is_allowed = counts[0, lane] <= allowed[lane]
                detected[lane] = counts[1, lane] if is_allowed else detected[lane]
        if item % 64 == 0 and (counts[0] > allowed).all():
            break
    for lane in range(width):
        out[lane] = detected[lane] / totals[1, lane] if totals[0, lane] else np.nan
