"""A judge's mean, corrected by reference labels on a random subset of the clusters.

The estimate is the labels' mean, plus a slope times the difference between the judge's mean over
all items and over the labelled ones. This is the regression estimator of survey sampling, also
known as PPI++. The judge's bias cancels in that difference.

With a share `s` of the items labelled, its variance is `1 - s` times that of the mean residual,
plus `s` times that of the labels' mean. Each of the two takes the default interval of a mean, so
the allowances for skew, ranges and rare events carry over.

The labels cannot show whether the slope holds for judge scores outside the range of the labelled
ones. So the interval also extends by as much as those scores move the estimate. Nor can they
show whether the judge follows a long tail that they missed. So the labels' allowance for skew,
the difference of their two half-widths, is not reduced by the judge. On a side where the judge is
capped short of the labels, the half-width is at least that of the labels alone.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stats.estimators import mean
from stats.inference import InferenceMethods, Interval, UndefinedMethodError, build_interval
from stats.resampling.clusters import renumber_clusters, sum_by_code
from stats.resampling.estimator import combine_series, flatten_series
from stats.sample import Floats, Ints, Mask, Options, Sample, compute_limits

MIN_LABELLED_CLUSTERS = 6


def build_methods(samples: Sequence[Sample], options: Options) -> list[InferenceMethods]:
    """Return the methods of each of the `samples`.

    Their columns are `corrected_by`, the reference labels, and `labelled`, which is 1 where an
    item has them.
    """
    return [_build_cell_methods(sample, options) for sample in samples]


def _build_cell_methods(sample: Sample, options: Options) -> InferenceMethods:
    if len(sample.clusters) > 1 or sample.membership is not None:
        raise ValueError("corrected_by takes neither crossed clusters nor unpaired groups.")
    (clusters,), is_labelled = sample.clusters, flatten_series(sample.columns["labelled"])[0] == 1
    if not is_labelled.any():
        return InferenceMethods(np.nan, {}, why_undefined="no item has a reference label")
    judged, labels = (
        combine_series(flatten_series(values), sample.weights)
        for values in (sample.values, sample.columns["corrected_by"])
    )
    slope = _fit_slope(judged[is_labelled], labels[is_labelled], clusters[is_labelled])
    residuals = labels - slope * judged
    correction = float(residuals[is_labelled].mean())
    estimate = float(slope * judged.mean() + correction)

    def compute_influence() -> Floats:
        labelled_part = np.where(is_labelled, residuals - correction, 0) / is_labelled.sum()
        return sum_by_code(clusters, slope * (judged - judged.mean()) / len(judged) + labelled_part)

    labelled = _select_labelled(sample, np.flatnonzero(is_labelled))
    share = float(is_labelled.mean())

    def build_regression_interval() -> Interval:
        is_capped = np.array([_is_capped(s * judged, s * labels[is_labelled]) for s in (-1, 1)])
        interval = _build_interval(estimate, labelled, slope, share, is_capped, options)
        shifts = slope * (
            judged - judged.clip(judged[is_labelled].min(), judged[is_labelled].max())
        )
        upward, downward = float(shifts.clip(min=0).mean()), float(shifts.clip(max=0).mean())

        def compute_bounds(tail: float) -> tuple[float, float]:
            low, high = interval.bounds(tail)
            return low - upward, high - downward

        return replace(interval, bounds=compute_bounds)

    return InferenceMethods(
        estimate,
        {"regression": build_regression_interval},
        limits=compute_limits(sample.weights, (0.0, 1.0) if sample.binary else sample.value_range),
        influence=compute_influence,
    )


def _is_capped(judged: Floats, labels: Floats) -> bool:
    """Return whether several `judged` values tie at a maximum that one of the `labels` exceeds."""
    return bool(labels.max() > judged.max() and np.count_nonzero(judged == judged.max()) > 1)


def _select_labelled(sample: Sample, indices: Ints) -> Sample:
    clusters = renumber_clusters(sample.clusters[:, indices])
    return replace(sample, random_factors=()).select_items(indices, clusters)


def _fit_slope(judged: Floats, labels: Floats, clusters: Ints) -> float:
    """Return the least-squares slope between the clusters' centered sums, or 0 if negative."""
    x, y = (sum_by_code(clusters, values - values.mean()) for values in (judged, labels))
    has_spread = np.abs(x).max() > 1e-10 * np.abs(judged).max()
    return max(float(x @ y / (x @ x)), 0.0) if has_spread else 0.0


def _build_interval(
    estimate: float, labelled: Sample, slope: float, share: float, is_capped: Mask, options: Options
) -> Interval:
    cluster_count = int(labelled.clusters.max()) + 1
    if cluster_count < MIN_LABELLED_CLUSTERS:
        raise UndefinedMethodError(
            f"it needs {MIN_LABELLED_CLUSTERS} labelled clusters, and there are {cluster_count}"
        )
    labels = replace(labelled, values=labelled.columns["corrected_by"], columns={})
    residuals = replace(
        labels,
        values=np.concatenate([labels.values, labelled.values]),
        weights=(*labels.weights, *(-slope * weight for weight in labels.weights)),
    )
    # Fitting the slope shrinks the residuals, and adds an error of its own.
    inflation = (cluster_count - 1) / (cluster_count - 3)
    parts = [(labels, share)]
    if share < 1:
        parts.append((residuals if slope else labels, (1 - share) * inflation))
    methods = mean.build_methods([part for part, _ in parts], options)
    intervals = [next(iter(part.intervals.values()))() for part in methods]
    centers = np.array([part.estimate for part in methods])[:, None]
    scales = np.sqrt([weight for _, weight in parts])[:, None]

    def compute_half_widths(tail: float) -> tuple[float, float]:
        distances = np.abs(np.array([interval.bounds(tail) for interval in intervals]) - centers)
        half_widths = np.hypot.reduce(distances * scales)
        if slope and np.isfinite(distances[0]).all():
            skew = np.maximum(distances[0] - distances[0, ::-1], 0.0) * math.sqrt(1 - share)
            half_widths = np.maximum(np.hypot(half_widths, skew), distances[0] * is_capped)
        return float(half_widths[0]), float(half_widths[1])

    return build_interval(estimate, compute_half_widths, max(i.resamples for i in intervals))
