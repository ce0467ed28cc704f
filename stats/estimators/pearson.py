"""Pearson's correlation of a measure with another column."""

from collections.abc import Sequence

import numpy as np

from stats.estimators.regression import standardize_rows
from stats.inference import InferenceMethods, Interval, combine_intervals
from stats.resampling.clusters import ClusterDesign, Weighted
from stats.resampling.estimator import Estimator, flatten_series
from stats.resampling.rng import Counts
from stats.resampling.sum_kernels import build_counted_sums
from stats.resampling.variance import compute_t_quantile
from stats.sample import Floats, Options, Sample

_MIN_VARIANCE = 1e-10  # of a standardized column; a resample with less is constant
_MAX_CORRELATION = 1 - 1e-12


def build_methods(samples: Sequence[Sample], options: Options) -> list[InferenceMethods]:
    """Return the methods of each of the `samples`.

    There is no permutation test: it would also reject dependent columns that are uncorrelated.
    """
    return [_build_cell_methods(sample, options) for sample in samples]


def _build_cell_methods(sample: Sample, options: Options) -> InferenceMethods:
    design = ClusterDesign(sample.clusters)
    estimator = Estimator(sample, design, options, _build_series(sample, design))

    def build_default_interval() -> Interval:
        interval = estimator.compute_bootstrap_t()
        is_single = sample.weights == (1.0,) and abs(estimator.estimate) < _MAX_CORRELATION
        return combine_intervals(interval, _build_fisher(estimator)) if is_single else interval

    return InferenceMethods(
        estimator.estimate,
        estimator.intervals | {"bootstrap-t": build_default_interval},
        limits=estimator.compute_limits(-1.0, 1.0),
        why_undefined="one of the two columns is constant",
        influence=estimator.get_influence,
    )


def _build_fisher(estimator: Estimator) -> Interval:
    """Return Student's interval on Fisher's z scale, with the jackknife standard error."""
    center = np.arctanh(estimator.estimate)
    error = estimator.standard_error / (1 - estimator.estimate**2)
    # The influence values are products, whose heavy tails halve the degrees of freedom.
    degrees_of_freedom = (min(estimator.design.sizes) - 1) / 2

    def compute_bounds(tail: float) -> tuple[float, float]:
        half_width = error * compute_t_quantile(degrees_of_freedom, tail)
        return float(np.tanh(center - half_width)), float(np.tanh(center + half_width))

    return Interval(compute_bounds)


def _build_series(sample: Sample, design: ClusterDesign) -> Weighted:
    pairs = zip(*map(flatten_series, (sample.values, sample.columns["against"])), strict=True)
    ones, x, y = np.array([standardize_rows(x[None], y) for x, y in pairs]).transpose(2, 0, 1)
    moments = np.vstack([x, y, x * x, y * y, x * y, ones[:1]])
    compute_sums = build_counted_sums(design.sum_by_unit(moments))

    def compute_correlations(counts: Counts) -> Floats:
        sums = compute_sums(counts)
        with np.errstate(invalid="ignore", divide="ignore"):
            mean_x, mean_y, mean_xx, mean_yy, mean_xy = np.split(sums[:-1] / sums[-1], 5)
            variances = np.array([mean_xx - mean_x**2, mean_yy - mean_y**2])
            variances[variances < _MIN_VARIANCE] = np.nan
            correlations = (mean_xy - mean_x * mean_y) / np.sqrt(variances.prod(axis=0))
        return np.asarray(np.clip(correlations, -1.0, 1.0))

    return compute_correlations
