"""The ratio of two means over the same items."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stats.estimators.mean import Means
from stats.estimators.mean_intervals import get_value_range
from stats.estimators.weighted_mean import WeightedMean
from stats.inference import (
    ROUNDING,
    InferenceMethods,
    Interval,
    PValue,
    UndefinedMethodError,
    build_interval,
    combine_intervals,
)
from stats.resampling.clusters import ClusterDesign
from stats.resampling.estimator import Estimator, build_ratio_series, flatten_series
from stats.sample import UNBOUNDED, Floats, Options, Range, Sample, compute_limits
lazy from stats.estimators.bounded import compute_dirichlet, find_rating_range


def build_methods(samples: Sequence[Sample], options: Options) -> list[InferenceMethods]:
    """Return the inference methods of each of the `samples`."""
    return [_build_cell_methods(sample, options) for sample in samples]


def _build_cell_methods(sample: Sample, options: Options) -> InferenceMethods:
    design = ClusterDesign(sample.clusters)
    numerators = flatten_series(sample.values)
    denominators = flatten_series(sample.columns["over"])
    totals = denominators.sum(axis=1)
    totals[np.abs(totals) <= ROUNDING * np.abs(denominators).sum(axis=1)] = np.nan
    minimum = float(min(numerators.min(), denominators.min()))
    ratio = Estimator(
        sample,
        design,
        options,
        build_ratio_series(numerators, denominators, design),
        numerators.sum(axis=1) / totals,
        log_scale=sample.weights == (1.0,) and minimum > 0,
    )

    def build_bootstrap_t() -> Interval:
        _require_nonzero(denominators, sample, options)
        return _add_pseudo_item(ratio.compute_bootstrap_t(), ratio, numerators, denominators)

    def run_sign_flip() -> PValue:
        """Test numerator - null x denominator, oriented by the sign of the denominator."""
        sign = float(np.sign(totals[0]))
        terms, weights = np.array([numerators, denominators]), (sign, -sign * options.null_value)
        difference = Sample(terms, sample.clusters, weights)
        return Means([difference], replace(options, null_value=0.0)).run_sign_flip(0)

    is_single = len(numerators) == 1 and sample.weights == (1.0,) and not design.crossed
    sign_flip = {"sign-flip": run_sign_flip if is_single else None}
    # Only at a null value of 1 is the difference a paired one, and so symmetric.
    tests, weaker_tests = (sign_flip, {}) if options.null_value == 1 else ({}, sign_flip)
    return InferenceMethods(
        ratio.estimate,
        {**ratio.intervals, "bootstrap-t": build_bootstrap_t},
        tests,
        ratio.compute_limits(*_compute_ratio_range(get_value_range(sample), minimum)),
        weaker_tests,
        "the denominator is 0",
        influence=ratio.get_influence,
    )


def _compute_ratio_range(value_range: Range, observed_minimum: float) -> Range:
    """Return the possible ratios. Without a declared minimum, the observed sign is assumed."""
    low, high = value_range
    if low > 0:
        return low / high, high / low
    is_nonnegative = low == 0 or (low == -math.inf and observed_minimum >= 0)
    return (0.0, math.inf) if is_nonnegative else UNBOUNDED


def _require_nonzero(denominators: Floats, sample: Sample, options: Options) -> None:
    """Raise unless each denominator differs from 0; otherwise Fieller's interval is unbounded."""
    for row in denominators[(denominators.min(axis=1) < 0) & (denominators.max(axis=1) > 0)]:
        denominator = Means([Sample(row[None, None], sample.clusters)], options)
        if denominator.has_spread(0):
            interval = denominator.build_methods(0).intervals["bootstrap-t"]()
            low, high = interval.bounds(options.alpha / 2)
            if low <= 0 <= high:
                raise UndefinedMethodError("the denominator's interval contains 0")


def _add_pseudo_item(
    interval: Interval, ratio: Estimator, numerators: Floats, denominators: Floats
) -> Interval:
    """Widen `interval` to the Dirichlet interval of the linearized `ratio`, if it has a range."""
    level_count = ratio.sample.values.shape[1]
    series_weights = np.repeat(ratio.sample.weights, level_count) / level_count
    differences = (series_weights[:, None] * (numerators - denominators)).sum(axis=0)
    columns = np.vstack([numerators, denominators])
    value_range: Range | None = get_value_range(ratio.sample)
    if not all(map(math.isfinite, value_range or ())):
        value_range = find_rating_range(columns, differences)
    if value_range is None:
        return interval
    slopes = series_weights / denominators.mean(axis=1)
    slopes = np.concatenate([slopes, -slopes * numerators.sum(axis=1) / denominators.sum(axis=1)])
    linearized = WeightedMean.from_items((slopes[:, None] * columns).sum(axis=0), ratio.design)
    limits = compute_limits(slopes.tolist(), value_range)
    half_widths = compute_dirichlet(linearized, limits, differences)
    return combine_intervals(interval, build_interval(ratio.estimate, half_widths))
