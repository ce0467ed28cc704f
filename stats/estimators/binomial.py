"""Intervals for 0/1 measures and for their differences."""

import math

import numpy as np
from scipy.special import ndtri

from stats.estimators.rare_events import compute_pseudo_weight, compute_upper_bound
from stats.estimators.weighted_mean import WeightedMean
from stats.inference import ROUNDING, HalfWidths, Interval
from stats.resampling.variance import compute_correlations, compute_t_quantile, join_correlated
from stats.sample import Floats, Range


def build_wilson(share: float, item_count: int) -> Interval:
    """Return the score interval of `share`, which assumes `item_count` independent items."""

    def compute_bounds(tail: float) -> tuple[float, float]:
        z = -float(ndtri(tail))
        center = share + z * z / (2 * item_count)
        half_width = z * math.sqrt(share * (1 - share) / item_count + (z / (2 * item_count)) ** 2)
        low, high = ((center + side * half_width) / (1 + z * z / item_count) for side in (-1, 1))
        return low if share > 0 else 0.0, high if share < 1 else 1.0

    return Interval(compute_bounds)


def compute_korn_graubard(mean: WeightedMean, limits: Range) -> HalfWidths:
    """Return the Clopper-Pearson half-widths at the effective sample size.

    The values of `mean` are within `limits`. A difference is the share gained minus the share
    lost. Each share has its own interval, and the two are joined by MOVER.
    """
    minimum, maximum = limits
    gains = mean.replace_values(np.maximum(mean.values, 0) / (maximum or 1.0))
    losses = mean.replace_values(np.maximum(-mean.values, 0) / (-minimum or 1.0))
    parts = [
        (share, _compute_half_widths(share, opposite.estimate, scale))
        for share, opposite, scale in ((gains, losses, maximum), (losses, gains, minimum))
        if scale
    ]
    deviations = np.array([np.concatenate(share.margin_deviations) for share, _ in parts])
    deviations[np.abs(deviations).max(axis=1) <= ROUNDING] = 0.0
    # Gains and losses exclude each other, so a positive correlation is not trusted to narrow the
    # interval. Without any spread, assume the correlation that gives the widest interval.
    if deviations.any():
        deviations[1:] *= -1
        correlations = np.maximum(compute_correlations(deviations), 0.0)
    else:
        correlations = np.ones((len(parts), len(parts)))
    return join_correlated([half_widths for _, half_widths in parts], correlations)


def _compute_half_widths(mean: WeightedMean, opposite_share: float, scale: float) -> HalfWidths:
    """Return the half-widths of `scale` times the share that `mean` estimates."""
    share, cluster_count = min(mean.estimate, 1.0), min(mean.design.sizes)
    deviations = np.concatenate(mean.margin_deviations)
    # Clopper-Pearson allows for the unknown variance of 0/1 values, but not of their averages.
    if ((mean.item_values == 0) | (mean.item_values == 1)).all():
        reference, limit = len(mean.item_values) - 1.0, math.inf
    else:
        reference, limit = math.inf, _compute_satterthwaite(deviations)

    def compute_size(tail: float) -> float:
        if cluster_count == 1 or (0 < share < 1 and not mean.variance):
            return float(cluster_count)
        if mean.variance:
            return share * (1 - share) / mean.compute_variance(tail, reference, limit)
        tail = min(tail, 0.49)  # both quantiles vanish at 0.5
        discount = compute_t_quantile(reference, tail) / compute_t_quantile(cluster_count - 1, tail)
        return mean.effective_item_count * discount**2

    # If a few clusters hold most events, one more event is one more such cluster.
    skew_scale = float((deviations**3).sum() / (deviations**2).sum()) if deviations.any() else 0.0

    def compute_half_width(events: float, side: int, size: float, tail: float) -> float:
        # Clopper-Pearson adds one effective item. While events are rare, that weight would fall
        # steeply as they spread over more clusters, and the bound would not be monotonic.
        max_item_weight = 1 / mean.effective_item_count + 4 * events / cluster_count
        weight = max(
            1 / max(size, 1 / max_item_weight),
            compute_pseudo_weight(events, opposite_share, cluster_count),
            side * skew_scale,
        )
        bound_without_events = 1 - tail ** compute_pseudo_weight(0, opposite_share, cluster_count)
        bound = compute_upper_bound(events, size, weight, tail)
        return float(max(bound, bound_without_events) - events)

    def compute_half_widths(tail: float) -> tuple[float, float]:
        size = compute_size(tail)
        lower = compute_half_width(1 - share, -1, size, tail)
        upper = compute_half_width(share, 1, size, tail)
        return (scale * lower, scale * upper) if scale > 0 else (-scale * upper, -scale * lower)

    return compute_half_widths


def _compute_satterthwaite(deviations: Floats) -> float:
    """Return the degrees of freedom of a sum of squares: few, if few `deviations` dominate it."""
    if np.abs(deviations).max() <= ROUNDING:
        return math.inf
    squares = deviations**2 / (deviations**2).sum()
    return 2 / float((squares**2).sum())
