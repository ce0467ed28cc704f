"""Intervals for statistics that depend on a quantile, which the jackknife cannot studentize.

The interval of a quantile contains every value whose share of smaller items could be the quantile's
level (Francisco and Fuller, 1991). Those shares use the Korn-Graubard bound, so it allows for
clusters, and is unbounded where the sample has too few items in the tail.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np

from stats.estimators.binomial import compute_korn_graubard
from stats.estimators.weighted_mean import WeightedMean
from stats.inference import Bounds, HalfWidths, Interval, build_interval, combine_intervals
from stats.resampling.bootstrap import build_percentile, require_clusters
from stats.resampling.clusters import ClusterDesign
from stats.resampling.estimator import Estimator, combine_series
from stats.resampling.variance import compute_correlations, join_correlated
from stats.sample import Floats, Mask

INTERVAL_NAME = "order-statistic"


def compute_share_half_widths(is_event: Mask, design: ClusterDesign) -> HalfWidths:
    """Return the half-widths of the share of items in `design` for which `is_event` is true."""
    weights = np.full((1, len(is_event)), 1 / len(is_event))
    values = is_event[None].astype(np.float64)
    return compute_korn_graubard(WeightedMean(values, weights, design), (0.0, 1.0))


def bound_quantile(values: Floats, level: float, design: ClusterDesign) -> Bounds:
    """Return the bounds of the quantile at `level` of `values`, which `design` clusters."""
    find_lower = _build_upper_bound(-values, level, design)
    find_upper = _build_upper_bound(values, 1 - level, design)
    return lambda tail: (-find_lower(tail), find_upper(tail))


def build_threshold_intervals(
    estimator: Estimator, build_half_widths: Callable[[], Sequence[HalfWidths]]
) -> dict[str, Callable[[], Interval]]:
    """Return the intervals of `estimator`. `build_half_widths` gives those of each series."""
    return {
        INTERVAL_NAME: lambda: _join_series(estimator, build_half_widths()),
        "percentile": estimator.compute_percentile,
    }


def _build_upper_bound(
    values: Floats, share_above: float, design: ClusterDesign
) -> Callable[[float], float]:
    """Return, by tail, the smallest value that at most `share_above` of the population exceeds."""
    candidates = np.unique(values[values >= np.quantile(values, 1 - share_above, method="lower")])

    @cache
    def estimate_share(index: int) -> tuple[float, HalfWidths]:
        is_above = values > candidates[index]
        return float(is_above.mean()), compute_share_half_widths(is_above, design)

    def is_bound(tail: float, index: int) -> bool:
        share, half_widths = estimate_share(index)
        return share + half_widths(tail)[1] <= share_above

    def find_bound(tail: float) -> float:
        index = bisect_left(range(len(candidates)), True, key=partial(is_bound, tail))
        return float(candidates[index]) if index < len(candidates) else math.inf

    return find_bound


def _join_series(estimator: Estimator, half_widths: Sequence[HalfWidths]) -> Interval:
    """Join the series' `half_widths` by MOVER, and widen them to hold the percentile interval."""
    design, weights = estimator.design, estimator.sample.weights
    require_clusters(design)
    replicates = design.bootstrap(estimator.series, estimator.options, estimator.strata)
    percentile = build_percentile(combine_series(replicates, weights))
    level_count = len(half_widths) // len(weights)
    series_weights = np.repeat(weights, level_count) / level_count
    defined = replicates[:, np.isfinite(replicates).all(axis=0)]
    deviations = (defined - defined.mean(axis=1, keepdims=True)) * series_weights[:, None]
    parts = [
        partial(_scale_half_widths, part, weight)
        for part, weight in zip(half_widths, series_weights.tolist(), strict=True)
    ]
    joined = join_correlated(parts, compute_correlations(deviations))
    return combine_intervals(build_interval(estimator.estimate, joined), percentile)


def _scale_half_widths(half_widths: HalfWidths, weight: float, tail: float) -> tuple[float, float]:
    lower, upper = (abs(weight) * max(half_width, 0.0) for half_width in half_widths(tail))
    return (lower, upper) if weight > 0 else (upper, lower)
