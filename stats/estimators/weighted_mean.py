"""The mean of one group of items, and the variance components that its intervals use."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from stats.inference import ROUNDING, HalfWidths
from stats.resampling.bootstrap import compute_studentized_half_widths
from stats.resampling.clusters import ClusterDesign, sum_by_code
from stats.resampling.variance import (
    SINGLE_MARGIN,
    CrossedVariance,
    compute_t_quantile,
    split_crossed_variance,
)
from stats.sample import Floats, Ints, Options


@dataclass(frozen=True, eq=False)
class WeightedMean:
    """An average of level means.

    values:  levels x items
    weights: levels x items. Each row sums to 1 / levels, and is 0 for items outside the level.
    """

    values: Floats
    weights: Floats
    design: ClusterDesign

    @classmethod
    def from_items(cls, values: Floats, design: ClusterDesign) -> WeightedMean:
        """Return the plain mean of `values`, which has one entry per item."""
        return cls(values[None], np.broadcast_to(1 / len(values), (1, len(values))), design)

    def replace_values(self, values: Floats) -> WeightedMean:
        """Return the mean of other `values` with the same weights."""
        return replace(self, values=values)

    @cached_property
    def item_weights(self) -> Floats:
        return np.asarray(self.weights.sum(axis=0))

    @cached_property
    def item_values(self) -> Floats:
        if len(self.values) == 1:
            return np.asarray(self.values[0])
        return np.asarray((self.values * self.weights).sum(axis=0) / self.item_weights)

    @cached_property
    def estimate(self) -> float:
        return float(np.average(self.item_values, weights=self.item_weights))

    @cached_property
    def item_influence(self) -> Floats:
        """Each item's influence on the estimate. Differences between the levels are not error."""
        if not self.item_variance:
            return np.zeros(len(self.item_values))
        level_count = len(self.values)
        centers = level_count * (self.values * self.weights).sum(axis=1, keepdims=True)
        influence = (self.values - centers) * self.weights
        if level_count > 1:
            # Each level's mean uses up one of its clusters' degrees of freedom.
            counts = np.count_nonzero(sum_by_code(self.design.clusters[0], self.weights), axis=1)
            influence *= np.sqrt(counts / np.maximum(counts - 1, 1))[:, None]
        return np.asarray(influence.sum(axis=0))

    @cached_property
    def effective_item_count(self) -> float:
        """Kish's effective sample size, which is the number of items if their weights are equal."""
        if len(self.values) == 1:
            return float(self.values.shape[1])
        return 1 / float((self.item_weights**2).sum())

    @cached_property
    def item_variance(self) -> float:
        variance = float(((self.item_values - self.estimate) ** 2 * self.item_weights).sum())
        return variance if variance > (ROUNDING * self.estimate) ** 2 else 0.0

    @cached_property
    def margin_deviations(self) -> list[Floats]:
        """For each margin, the jackknife deviations, whose squares sum to the margin's variance.

        They are scaled so that independent 0/1 items have the binomial variance.
        """
        deviations = []
        for codes, size in zip(self.design.clusters, self.design.sizes, strict=True):
            scale = math.sqrt((1 - 1 / size) * (1 - 1 / len(codes)))
            remainders = np.maximum(1 - np.bincount(codes, self.item_weights), ROUNDING)
            deviations.append(np.bincount(codes, self.item_influence) * scale / remainders)
        return deviations

    def compute_variance(self, tail: float, reference: float, limit: float = math.inf) -> float:
        """Return the variance, inflated for being estimated from few clusters.

        The inflation is the squared ratio of Student's quantiles at `tail`.

        reference: the degrees of freedom that the interval already allows for
        limit:     an upper limit on the degrees of freedom of the variance
        """
        tail = min(tail, 0.49)  # both quantiles vanish at 0.5
        base = compute_t_quantile(reference, tail)
        ratios = (
            (variance, compute_t_quantile(min(degrees_of_freedom, limit), tail) / base)
            for variance, degrees_of_freedom in self._variance_components
        )
        return sum(variance * ratio * ratio for variance, ratio in ratios)

    @cached_property
    def variance(self) -> float:
        """The variance of the estimate: at least that of independent items."""
        return sum(variance for variance, _ in self._variance_components)

    @cached_property
    def _variance_components(self) -> list[tuple[float, float]]:
        """The variance and the degrees of freedom of each margin and of the residual."""
        split = _split_variance(self.item_influence, self.design)
        components = [
            (share * float((deviations**2).sum()), self._compute_degrees_of_freedom(codes))
            for share, deviations, codes in zip(
                split.retained_shares, self.margin_deviations, self.design.clusters, strict=True
            )
        ]
        components.append((split.residual_error**2, split.residual_degrees_of_freedom))
        # Clusters that agree by chance must not give more precision than independent items.
        independent = self.item_variance / self.effective_item_count
        shortfall = independent - sum(variance for variance, _ in components)
        components.append((shortfall, max(min(self.design.sizes) - 1.0, 1.0)))
        return [component for component in components if component[0] > 0]

    def _compute_degrees_of_freedom(self, codes: Ints) -> float:
        """Return the geometric mean of those from the actual and the effective count of clusters.

        The jackknife already overstates the variance of unequal clusters, so the effective count
        alone would be too conservative.
        """
        shares = np.bincount(codes, self.item_weights)
        effective_count = 1 / float((shares**2).sum())
        return math.sqrt(max((len(shares) - 1) * (effective_count - 1), 1.0))


def studentize_means(
    item_influence: Floats,
    item_weights: Floats,
    tolerances: Floats,
    design: ClusterDesign,
    options: Options,
    group_count: int = 1,
) -> list[HalfWidths | None]:
    """Return the bootstrap-t half-widths of each mean, or None if its clusters all agree.

    item_influence: cells x items
    item_weights:   each item's weight, the same in every cell
    tolerances:     for each cell, the total absolute influence that rounding error can cause
    group_count:    the number of unpaired groups in each mean
    """
    margins, has_spread = [], np.zeros(len(item_influence), np.bool_)
    for codes in design.clusters:
        influence = sum_by_code(codes, item_influence)
        is_varying = np.abs(influence).sum(axis=1) > tolerances
        influence[~is_varying] = 0.0
        has_spread |= is_varying
        shares = np.bincount(codes, item_weights)
        margins.append(compute_studentized_half_widths(influence, shares, options, group_count))
    return [
        _split_variance(influence, design).join_half_widths(half_widths) if is_varying else None
        for influence, is_varying, *half_widths in zip(
            item_influence, has_spread, *margins, strict=True
        )
    ]


def _split_variance(item_influence: Floats, design: ClusterDesign) -> CrossedVariance:
    if not design.crossed:
        return SINGLE_MARGIN
    margin_influence = [sum_by_code(codes, item_influence) for codes in design.clusters]
    return split_crossed_variance(design, margin_influence, design.sum_by_unit(item_influence))
