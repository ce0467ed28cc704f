"""Means whose terms or levels contain different items: group differences and macro averages.

Terms with the same items are paired, and form one group. Each group has its own interval, and
the intervals are joined by MOVER. Groups of similar size without ties share one bootstrap-t,
which has more degrees of freedom.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from stats.estimators.mean_intervals import MeanIntervals, get_value_range, list_interval_names
from stats.estimators.weighted_mean import WeightedMean, studentize_means
from stats.inference import (
    NO_SPREAD,
    ROUNDING,
    HalfWidths,
    InferenceMethods,
    Interval,
    UndefinedMethodError,
    build_interval,
)
from stats.resampling.clusters import ClusterDesign, renumber_clusters, sum_by_code
from stats.resampling.estimator import Estimator, build_ratio_series, flatten_series
from stats.resampling.variance import compute_correlations, join_correlated
from stats.sample import Floats, Mask, Options, Sample, compute_limits
lazy from stats.estimators.bounded import is_mostly_tied

_MIN_POOLED_CLUSTERS = 10
_MAX_POOLED_IMBALANCE = 2


@dataclass(frozen=True, eq=False)
class _Group:
    """The terms that share their items. The arrays have an entry for every item of the sample."""

    mean: WeightedMean
    intervals: MeanIntervals
    item_influence: Floats
    item_weights: Floats


def build_unpaired_methods(sample: Sample, options: Options) -> InferenceMethods:
    """Return the inference methods of `sample`, which has a `membership`."""
    membership = np.asarray(sample.membership)
    if not membership.any(axis=-1).all():
        return InferenceMethods(np.nan, {}, why_undefined="a group contains no item")
    design = ClusterDesign(sample.clusters)
    totals, counts = flatten_series(sample.values * membership), flatten_series(membership * 1.0)
    estimator = Estimator(
        sample,
        design,
        options,
        lambda resample: get_series()(resample),
        totals.sum(axis=1) / counts.sum(axis=1),
    )
    get_series = cache(lambda: build_ratio_series(totals, counts, design))

    @cache
    def get_groups() -> list[_Group]:
        terms_by_membership = defaultdict(list)
        for term, mask in enumerate(membership):
            terms_by_membership[mask.tobytes()].append(term)
        return [
            _build_group(sample, terms, membership[terms[0]], options)
            for terms in terms_by_membership.values()
        ]

    def join_groups(name: str) -> Interval:
        groups = get_groups()
        if name == "bootstrap-t" and _can_pool(groups):
            half_widths = _studentize_pooled(groups, design, options)
            return build_interval(estimator.estimate, half_widths, options.resamples)
        intervals = [group.intervals.build_interval(name) for group in groups]
        parts = [
            partial(_compute_half_widths, interval, group.mean.estimate)
            for interval, group in zip(intervals, groups, strict=True)
        ]
        item_influence = np.array([group.item_influence for group in groups])
        influence = np.hstack([sum_by_code(codes, item_influence) for codes in design.clusters])
        half_widths = join_correlated(parts, compute_correlations(influence))
        resamples = max(interval.resamples for interval in intervals)
        return build_interval(estimator.estimate, half_widths, resamples)

    def compute_influence() -> Floats:
        item_influence = np.sum([group.item_influence for group in get_groups()], axis=0)
        return sum_by_code(design.clusters[0], item_influence)

    intervals: dict[str, Callable[[], Interval]] = {
        name: partial(join_groups, name) for name in list_interval_names(sample)
    }
    return InferenceMethods(
        estimator.estimate,
        intervals | {"percentile": estimator.compute_percentile, "wilson": _reject_wilson},
        limits=compute_limits(sample.weights, get_value_range(sample)),
        influence=compute_influence,
    )


def _build_group(sample: Sample, terms: list[int], membership: Mask, options: Options) -> _Group:
    """Return the group of the `terms` of `sample`, which all have this `membership`."""
    indices = np.flatnonzero(membership.any(axis=0))
    membership, clusters = membership[:, indices], sample.clusters[:, indices]
    weights = tuple(sample.weights[term] for term in terms)
    term_values = np.array(weights)[:, None, None] * sample.values[terms][..., indices]
    mean = WeightedMean(
        term_values.sum(axis=0) * membership,
        membership / (membership.sum(axis=1, keepdims=True) * len(membership)),
        ClusterDesign(renumber_clusters(clusters)),
    )

    def studentize() -> HalfWidths | None:
        tolerance = np.array([ROUNDING * (np.abs(term_values) * mean.weights).sum()])
        influence = mean.item_influence[None]
        return studentize_means(influence, mean.item_weights, tolerance, mean.design, options)[0]

    item_influence, item_weights = np.zeros((2, sample.values.shape[-1]))
    item_influence[indices] = mean.item_influence
    item_weights[indices] = mean.item_weights * math.hypot(*weights)
    intervals = MeanIntervals(
        sample, weights, mean.estimate, options.resamples, lambda: mean, studentize
    )
    return _Group(mean, intervals, item_influence, item_weights)


def _can_pool(groups: Sequence[_Group]) -> bool:
    """Return whether `groups` have similar numbers of clusters, and each has its own spread."""
    counts = [min(group.mean.design.sizes) for group in groups]
    return (
        len(groups) > 1
        and min(counts) >= _MIN_POOLED_CLUSTERS
        and max(counts) <= _MAX_POOLED_IMBALANCE * min(counts)
        and not any(is_mostly_tied(group.mean.item_values) for group in groups)
    )


def _studentize_pooled(
    groups: Sequence[_Group], design: ClusterDesign, options: Options
) -> HalfWidths:
    """Return the half-widths of one bootstrap-t over the clusters of all the `groups`."""
    # Each group's mean uses up one of its clusters' degrees of freedom.
    influence = np.sum(
        [
            group.item_influence
            * math.sqrt((1 - 1 / design.sizes[0]) / (1 - 1 / group.mean.design.sizes[0]))
            for group in groups
        ],
        axis=0,
    )
    weights = np.sum([group.item_weights for group in groups], axis=0)
    tolerance = np.array([ROUNDING * sum(np.abs(group.mean.values).max() for group in groups)])
    group_count = round(design.sizes[0] / min(group.mean.design.sizes[0] for group in groups))
    (half_widths,) = studentize_means(
        influence[None], weights / weights.sum(), tolerance, design, options, group_count
    )
    if half_widths is None:
        raise UndefinedMethodError(NO_SPREAD)
    return half_widths


def _compute_half_widths(interval: Interval, estimate: float, tail: float) -> tuple[float, float]:
    low, high = interval.bounds(tail)
    return estimate - low, high - estimate


def _reject_wilson() -> Interval:
    raise UndefinedMethodError("it requires one 0/1 measure, and no unpaired groups")
