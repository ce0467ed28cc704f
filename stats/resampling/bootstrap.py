"""Percentile and bootstrap-t intervals from resampled clusters."""

import math
from functools import lru_cache, partial

import numpy as np
lazy from scipy.special import stdtrit

from stats.inference import MIN_CLUSTERS, ROUNDING, HalfWidths, Interval, UndefinedMethodError
from stats.resampling.clusters import ClusterDesign, assign_groups, sum_by_code
from stats.resampling.order_statistics import OrderStatistics
from stats.resampling.rng import Counts, compile_kernel
from stats.resampling.sum_kernels import build_counted_sums
from stats.resampling.variance import compute_t_quantile
from stats.sample import Floats, Options

MAX_RESAMPLED_CLUSTERS = 2**14

# Chosen with benchmarks/calibration: the smallest values that meet its bounds.
_SKEW_CORRECTION = 36
_MAX_SKEW_CORRECTION = 2.0  # relative to Student's quantile
_MIN_AMPLIFIED_TAIL = 0.025  # smaller tails reuse this one's correction: theirs is mostly noise
_MAX_FULL_TAIL_CLUSTERS = 20  # with more, the smaller tails reuse only a share of it
_MIN_UNINFLATED_CLUSTERS = 9

# Candidate shares of an average cluster's variance that do not shrink with its size.
_BETWEEN_SHARES = (0.0, 0.1, 0.25, 0.5, 0.8, 1.0)


def build_percentile(replicates: Floats) -> Interval:
    """Return the quantiles of the `replicates` that are not NaN, interpolated as in NumPy."""
    ordered = OrderStatistics(replicates)
    if (count := len(ordered)) < 2:
        raise UndefinedMethodError("the statistic is undefined in the resamples")

    def compute_quantile(probability: float) -> float:
        position = min(max(probability, 0.0), 1.0) * (count - 1)
        index = min(int(position), count - 2)
        below, above = ordered[index], ordered[index + 1]
        return below + (position - index) * (above - below)

    return Interval(
        lambda tail: (compute_quantile(tail), compute_quantile(1 - tail)),
        count,
        dropped=len(replicates) - count,
    )


def compute_studentized_half_widths(
    influence: Floats, shares: Floats, options: Options, group_count: int = 1
) -> list[HalfWidths]:
    """Return the bootstrap-t half-widths of each row of `influence`.

    influence:   cells x clusters, the influence values, which sum to 0 in each row
    shares:      each cluster's weight in the estimate, which sum to 1
    group_count: the number of groups among the clusters, of which only one may be skewed

    A half-width is the larger of two. The first is a bootstrap-t of the standardized cluster
    means, which corrects for skew and uses every cluster to estimate the variance. The second is
    Student's t with the CR2 standard error, which assumes no model of the clusters' variances.
    """
    cluster_count = len(shares)
    scales = np.abs(influence).max(axis=1)
    influence = influence / np.where(scales > 0, scales, 1.0)[:, None]
    standardized, model_errors = _standardize_clusters(influence, shares)
    robust_errors = np.sqrt((influence**2 / (1 - shares)).sum(axis=1))
    degrees_of_freedom = max(1 / float((shares**2).sum()) - 1, 1.0)
    critical_values = _compute_critical_values(standardized, group_count, options)
    # A resample of tied clusters has no spread. If those are frequent, neither side is bounded.
    degenerate_rates = (compare_to_median(influence / shares) == 0).mean(axis=1) ** cluster_count
    inflation = math.sqrt(max(_MIN_UNINFLATED_CLUSTERS / cluster_count, 1.0))

    def compute_half_widths(cell: int, tail: float) -> tuple[float, float]:
        if not scales[cell]:
            return 0.0, 0.0
        # Use the draw with k draws at or beyond it, where k / (B + 1) is at most the tail.
        rank = min(int(tail * (options.resamples + 1)), critical_values.shape[-1])
        if not rank or tail < degenerate_rates[cell]:
            return math.inf, math.inf
        student = compute_t_quantile(degrees_of_freedom, tail) * robust_errors[cell]
        lower, upper = critical_values[:, cell, rank - 1] * (inflation * model_errors[cell])
        return float(scales[cell] * max(lower, student)), float(scales[cell] * max(upper, student))

    return [partial(compute_half_widths, cell) for cell in range(len(influence))]


def compare_to_median(values: Floats) -> Floats:
    """Return the signs of `values` minus their last axis' median, 0 within rounding error."""
    middle = values.shape[-1] // 2
    differences = values - np.partition(values, middle, axis=-1)[..., middle, None]
    tolerances = ROUNDING * np.abs(values).max(axis=-1, keepdims=True)
    return np.asarray(np.sign(differences) * (np.abs(differences) > tolerances))


def require_clusters(design: ClusterDesign) -> None:
    """Raise UndefinedMethodError unless every margin of `design` suffices for a bootstrap-t."""
    if min(design.sizes) < MIN_CLUSTERS:
        raise UndefinedMethodError(
            f"it needs {MIN_CLUSTERS} clusters, and there are {min(design.sizes)}"
        )


def _standardize_clusters(influence: Floats, shares: Floats) -> tuple[Floats, Floats]:
    """Return the cluster means scaled to equal variance, and each estimate's standard error.

    The variance of a cluster's mean is modelled as a constant plus a term in 1 / size. Their
    proportion is the one of `_BETWEEN_SHARES` with the highest restricted likelihood.
    """
    cluster_count = len(shares)
    if np.ptp(shares) == 0:
        return influence, np.sqrt((influence**2).sum(axis=1))
    means, best_deviance = influence / shares, np.full(len(influence), np.inf)
    standardized, errors = np.zeros_like(influence), np.zeros(len(influence))
    for between_share in _BETWEEN_SHARES:
        variances = between_share + (1 - between_share) / (shares * cluster_count)
        precision = (1 / variances).sum()
        centers = (means / variances).sum(axis=1, keepdims=True) / precision
        residuals = (means - centers) / np.sqrt(variances)
        with np.errstate(divide="ignore"):  # a row without spread
            deviance = (cluster_count - 1) * np.log((residuals**2).sum(axis=1))
        deviance += np.log(variances).sum() + np.log(precision)
        is_better = deviance < best_deviance
        residuals = residuals[is_better] - residuals[is_better].mean(axis=1, keepdims=True)
        best_deviance[is_better], standardized[is_better] = deviance[is_better], residuals
        errors[is_better] = np.sqrt((residuals**2).mean(axis=1) * (shares**2 * variances).sum())
    return standardized, errors


def _compute_critical_values(standardized: Floats, group_count: int, options: Options) -> Floats:
    """Return sides x cells x ranks: the critical values, from the most extreme to the median.

    A small sample understates the skew of its population. So the excess of a bootstrap quantile
    over Student's, which is the bootstrap's correction for skew, is amplified.
    """
    cell_count, cluster_count = standardized.shape
    if cluster_count > MAX_RESAMPLED_CLUSTERS:
        # The sums of random groups have the same total, and so the same skew of the mean.
        groups = assign_groups(cluster_count, MAX_RESAMPLED_CLUSTERS, options.seed)
        standardized, cluster_count = sum_by_code(groups, standardized), MAX_RESAMPLED_CLUSTERS
    squares = standardized**2
    observed_squares = squares.sum(axis=1)
    compute_sums = build_counted_sums(np.vstack([standardized, squares]))

    def compute_t_values(counts: Counts) -> Floats:
        t_values = np.empty((cell_count, len(counts)))
        _compute_t_values(compute_sums(counts), observed_squares, cluster_count, t_values)
        return t_values

    t_values = ClusterDesign(np.arange(cluster_count)[None]).bootstrap(compute_t_values, options)
    t_values.sort(axis=1)
    student = _tabulate_student(cluster_count, options.resamples)
    critical_values = np.empty((2, cell_count, len(student)))
    gain = _SKEW_CORRECTION * group_count**1.5 / cluster_count
    tail_share = min(_MAX_FULL_TAIL_CLUSTERS / cluster_count, 1.0)
    _amplify_quantiles(t_values, student, gain, tail_share, critical_values)
    return critical_values


@lru_cache(maxsize=64)
def _tabulate_student(cluster_count: int, resamples: int) -> Floats:
    """Return the quantiles that the largest half of the t values would have on normal data."""
    tails = np.arange(1, resamples // 2 + 1) / (resamples + 1)
    quantiles: Floats = -stdtrit(cluster_count - 1, tails)
    return quantiles * math.sqrt(cluster_count / (cluster_count - 1))


@compile_kernel
def _compute_t_values(
    sums: Floats, observed_squares: Floats, cluster_count: int, out: Floats
) -> None:
    cell_count = len(out)
    for cell in range(cell_count):
        tolerance = 1e-10 * observed_squares[cell]
        for draw in range(out.shape[1]):
            total = sums[cell, draw]
            squares = sums[cell_count + cell, draw] - total * total / cluster_count
            # A resample whose clusters agree has an infinite t, unless it equals the estimate.
            t = total / math.sqrt(squares if squares > tolerance else 0.0)
            out[cell, draw] = t if squares > tolerance or total * total > tolerance else 0.0


@compile_kernel
def _amplify_quantiles(
    t_values: Floats, student: Floats, gain: float, tail_share: float, out: Floats
) -> None:
    """Fill `out` from the sorted `t_values`. A running maximum keeps it monotonic in the tail."""
    last_amplified = min(int(_MIN_AMPLIFIED_TAIL * (t_values.shape[1] + 1)), len(student)) - 1
    for cell in range(len(t_values)):
        for side in range(2):
            critical_value = correction = 0.0
            for rank in range(len(student) - 1, -1, -1):
                t = -t_values[cell, rank] if side else t_values[cell, -1 - rank]
                if rank >= last_amplified:
                    excess = max(t - student[rank], 0.0)
                    correction = min(gain * excess, _MAX_SKEW_CORRECTION * student[rank])
                elif rank == last_amplified - 1:
                    correction *= tail_share
                critical_value = max(critical_value, t + correction)
                out[side, cell, rank] = critical_value
