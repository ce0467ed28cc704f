"""The interval of a mean whose values have a known range, such as ratings.

A resample cannot contain a value that the sample missed, such as a rare and large loss. The
Dirichlet (Bayesian) bootstrap here adds a pseudo-item at the end of the range.
"""

import math
from collections.abc import Callable

import numpy as np
from scipy.special import gammainccinv, gammaincinv, ndtri

from stats.estimators.rare_events import compute_pseudo_weight
from stats.estimators.weighted_mean import WeightedMean
from stats.inference import (
    ROUNDING,
    HalfWidths,
    Interval,
    UndefinedMethodError,
    build_interval,
    combine_intervals,
)
from stats.resampling.bootstrap import compare_to_median
from stats.sample import Floats, Range

_MIN_PSEUDO_COUNT = 0.55
_MIN_UNTIED_CLUSTERS = 8  # with fewer, too many resamples contain only ties
_MAX_SCALE_POINTS = 21
_SCALE_MAXIMA = (1.0, 5.0, 10.0)


def find_rating_range(values: Floats, item_values: Floats) -> Range | None:
    """Return the presumed range of `values` if they lie on a scale of few points, else None.

    Integers from 0 to 10 get the smallest usual scale that contains them, because the sample may
    miss its ends. Other values get their observed range, and only if most `item_values` tie, where
    rare values determine the mean.
    """
    is_rating = values.min() >= 0 and values.max() <= _SCALE_MAXIMA[-1] and not (values % 1).any()
    if not is_rating and not is_mostly_tied(item_values):
        return None
    points = np.unique(values)
    if not 1 < len(points) <= min(_MAX_SCALE_POINTS, values.size / 3):
        return None
    low, high = float(points[0]), float(points[-1])
    if is_rating:
        return min(low, 1.0), next(maximum for maximum in _SCALE_MAXIMA if high <= maximum)
    return low, high


def is_mostly_tied(item_values: Floats) -> bool:
    """Return whether at least half of the `item_values`, and at least two, are equal."""
    tie_count = np.count_nonzero(compare_to_median(item_values) == 0)
    return bool(tie_count > 1 and 2 * tie_count >= len(item_values))


def build_dirichlet(
    mean: WeightedMean, limits: Range, build_bootstrap_t: Callable[[], Interval]
) -> Interval:
    """Return the Dirichlet interval of `mean`, whose values are within `limits`.

    Where enough clusters differ, it is widened to contain the bootstrap-t interval.
    """
    if min(mean.design.sizes) < 2:
        raise UndefinedMethodError("it needs 2 clusters, and there is 1")
    interval = build_interval(mean.estimate, compute_dirichlet(mean, limits, mean.item_values))
    is_untied = compare_to_median(mean.item_values) != 0
    untied_count = min(len(np.unique(codes[is_untied])) for codes in mean.design.clusters)
    if untied_count < _MIN_UNTIED_CLUSTERS:
        return interval
    try:
        return combine_intervals(interval, build_bootstrap_t())
    except UndefinedMethodError:
        return interval


def compute_dirichlet(mean: WeightedMean, limits: Range, differences: Floats) -> HalfWidths:
    """Return the half-widths of the Dirichlet bootstrap of `mean`, within `limits`.

    differences: one value per item. The items that differ from its median are the events that
                 determine the weight of the pseudo-item.
    """
    scale = limits[1] - limits[0]
    mean = mean.replace_values((mean.values - limits[0]) / scale)
    signs, cluster_count = compare_to_median(differences), min(mean.design.sizes)
    below, above = float(np.mean(signs < 0)), float(np.mean(signs > 0))
    item_weight = (
        mean.variance / mean.item_variance if mean.item_variance else 1 / mean.effective_item_count
    )
    deviations = np.concatenate(mean.margin_deviations)
    lower_weight = max(item_weight, compute_pseudo_weight(below, above, cluster_count))
    upper_weight = max(item_weight, compute_pseudo_weight(above, below, cluster_count))
    lower = _build_side(mean, -deviations, mean.estimate, lower_weight)
    upper = _build_side(mean, deviations, 1 - mean.estimate, upper_weight)
    return lambda tail: (scale * lower(tail), scale * upper(tail))


def _build_side(
    mean: WeightedMean, deviations: Floats, distance: float, weight: float
) -> Callable[[float], float]:
    """Return the half-width towards a pseudo-item at `distance` with this `weight`.

    The distribution of the reweighted mean is approximated from its first three moments.
    """
    if distance <= ROUNDING:
        return lambda _: 0.0
    # A whole pseudo-item gives the exact bound for two-valued data, where the count of extreme
    # items is the only noise. Other noise smooths that count, so less is needed.
    pseudo_deviation = weight * distance
    noise = math.sqrt(float((deviations[deviations < pseudo_deviation / 2] ** 2).sum()))
    count = max(1 - noise / pseudo_deviation, _MIN_PSEUDO_COUNT)
    total = 1 + count * weight
    shift = count * pseudo_deviation / total
    pseudo_residual = weight * (distance - shift)
    cubes = float((deviations**3).sum()) + count * pseudo_residual**3
    cubes -= shift * weight * (3 * mean.variance + weight * shift**2)
    third_moment = 2 * cubes / (total * (total + weight) * (total + 2 * weight))

    def compute_half_width(tail: float) -> float:
        squares = mean.compute_variance(tail, math.inf) + weight * shift**2
        variance = (squares + count * pseudo_residual**2) / (total * (total + weight))
        error = math.sqrt(variance)
        quantile = _compute_pearson_quantile(third_moment / variance / error, tail)
        return max(shift + error * quantile, 0.0)

    return compute_half_width


def _compute_pearson_quantile(skewness: float, tail: float) -> float:
    """Return the upper `tail` quantile of a standardized gamma distribution with `skewness`."""
    if abs(skewness) < 1e-4:
        return -float(ndtri(tail))
    shape = 4 / skewness**2
    quantile = gammainccinv(shape, tail) if skewness > 0 else gammaincinv(shape, tail)
    return float(quantile - shape) * skewness / 2
