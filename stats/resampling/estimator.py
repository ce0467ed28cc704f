"""Intervals for any statistic that can be recomputed with its clusters reweighted."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from stats.inference import (
    NO_SPREAD,
    ROUNDING,
    Interval,
    UndefinedMethodError,
    build_interval,
    combine_intervals,
)
from stats.resampling.bootstrap import (
    build_percentile,
    compute_studentized_half_widths,
    require_clusters,
)
from stats.resampling.clusters import ClusterDesign, Weighted
from stats.resampling.rng import Counts
from stats.resampling.sum_kernels import build_counted_sums
from stats.resampling.variance import (
    SINGLE_MARGIN,
    CrossedVariance,
    compute_norm,
    split_crossed_variance,
)
from stats.sample import Floats, Ints, Options, Range, Sample, compute_limits

_RELATIVE_TOLERANCE = 1e-10  # a spread below this share of the statistic is rounding error
_MAX_DROPPED_SHARE = 0.025


@dataclass(frozen=True)
class Estimator:
    """A statistic of one sample. A series is one level of one term.

    series:    returns series x resamples, NaN where the statistic is undefined
    observed:  each series' statistic, where `series` would compute it less exactly
    strata:    a code for each cluster, to resample within
    log_scale: the statistic is positive, and its bootstrap-t is formed on the log scale
    """

    sample: Sample
    design: ClusterDesign
    options: Options
    series: Weighted
    observed: Floats | None = None
    strata: Ints | None = None
    log_scale: bool = False

    @cached_property
    def estimate(self) -> float:
        return float(combine_series(self._observed, self.sample.weights)[0])

    @property
    def intervals(self) -> dict[str, Callable[[], Interval]]:
        return {"bootstrap-t": self.compute_bootstrap_t, "percentile": self.compute_percentile}

    def compute_limits(self, minimum: float, maximum: float) -> Range:
        """Return the range of the estimate, given the `minimum` and `maximum` of one series."""
        return compute_limits(self.sample.weights, (minimum, maximum))

    def compute_percentile(self) -> Interval:
        """Return the percentile interval."""
        interval = build_percentile(
            self.design.bootstrap(self._evaluate_resamples, self.options, self.strata)
        )
        low, high = interval.bounds(0.0)
        if high - low <= self._tolerance:
            raise UndefinedMethodError(NO_SPREAD)
        return interval

    def compute_bootstrap_t(self) -> Interval:
        """Return the union of the influence values' bootstrap-t and the percentile interval.

        The first allows for few and skewed clusters, the second for a statistic that is not
        linear or not smooth.
        """
        linear, percentile = self.compute_linear_interval(), self.compute_percentile()
        if percentile.dropped > _MAX_DROPPED_SHARE * self.options.resamples:
            raise UndefinedMethodError(
                f"the statistic is undefined in {percentile.dropped} of the resamples"
            )
        if self.design.crossed:
            # Resampling both margins counts the residual variance three times.
            errors = (*self._margin_errors, self._variance.residual_error)
            factor = self.standard_error / math.hypot(*errors)
            percentile = percentile.map_half_widths(self.estimate, lambda width, _: width * factor)
        return combine_intervals(linear, percentile)

    def compute_linear_interval(self) -> Interval:
        """Return the bootstrap-t of the jackknife's influence values."""
        require_clusters(self.design)
        if not any(self._margin_errors):
            raise UndefinedMethodError(NO_SPREAD)
        half_widths = self._variance.join_half_widths(
            [
                compute_studentized_half_widths(influence[None], shares, self.options)[0]
                for influence, shares in self._margins
            ]
        )
        interval = build_interval(self.estimate, half_widths, self.options.resamples)
        if not self.log_scale:
            return interval

        def compute_bounds(tail: float) -> tuple[float, float]:
            lower, upper = half_widths(tail)
            with np.errstate(over="ignore"):
                low, high = self.estimate * np.exp(np.array([-lower, upper]) / self.estimate)
            return float(low), float(high)

        return replace(interval, bounds=compute_bounds)

    def get_influence(self) -> Floats:
        """Return the influence values of the first margin's clusters."""
        return self._margins[0][0]

    @cached_property
    def standard_error(self) -> float:
        """The jackknife standard error of the estimate."""
        shares = self._variance.retained_shares
        errors = (e * math.sqrt(s) for e, s in zip(self._margin_errors, shares, strict=True))
        return math.hypot(*errors, self._variance.residual_error)

    @cached_property
    def _margins(self) -> list[tuple[Floats, Floats]]:
        return [self._run_jackknife(codes) for codes in self.design.margins]

    @cached_property
    def _margin_errors(self) -> list[float]:
        return [
            compute_norm(influence / (1 - shares)) * math.sqrt(1 - 1 / len(shares))
            for influence, shares in self._margins
        ]

    @cached_property
    def _variance(self) -> CrossedVariance:
        if not self.design.crossed:
            return SINGLE_MARGIN
        unit_influence, _ = self._run_jackknife(np.arange(self.design.units))
        margin_influence = [influence for influence, _ in self._margins]
        return split_crossed_variance(self.design, margin_influence, unit_influence)

    def _run_jackknife(self, codes: Ints) -> tuple[Floats, Floats]:
        """Return the influence value and the share of items of each cluster in `codes`."""
        estimates, shares = self.design.run_jackknife(self._evaluate_resamples, codes, self.options)
        if len(shares) < 2 or not np.isfinite(estimates).all():
            raise UndefinedMethodError("the statistic is undefined without one of the clusters")
        if self.log_scale:
            estimates = self.estimate * np.log(np.maximum(estimates / self.estimate, ROUNDING))
        influence = (np.average(estimates, weights=1 - shares) - estimates) * (1 - shares)
        has_spread = np.abs(influence).max() > self._tolerance
        return influence if has_spread else np.zeros(len(shares)), shares

    def _evaluate_resamples(self, counts: Counts) -> Floats:
        return combine_series(self.series(counts), self.sample.weights)

    @cached_property
    def _observed(self) -> Floats:
        if self.observed is not None:
            return self.observed[:, None]
        return self.series(np.ones((1, self.design.units), np.uint8))

    @property
    def _tolerance(self) -> float:
        magnitude = float(np.abs(self._observed).max()) * math.fsum(map(abs, self.sample.weights))
        return _RELATIVE_TOLERANCE * magnitude


def build_ratio_series(numerators: Floats, denominators: Floats, design: ClusterDesign) -> Weighted:
    """Return the ratios of the sums of `numerators` and `denominators` (series x items)."""
    compute_sums = build_counted_sums(design.sum_by_unit(np.vstack([numerators, denominators])))

    def compute_ratios(counts: Counts) -> Floats:
        numerator_sums, denominator_sums = np.split(compute_sums(counts), 2)
        ratios: Floats = numerator_sums / np.where(denominator_sums == 0, np.nan, denominator_sums)
        return ratios

    return compute_ratios


def combine_series(series: Floats, weights: tuple[float, ...]) -> Floats:
    """Average the levels of each term of `series`, and add the terms with these `weights`."""
    total = np.zeros(series.shape[-1])
    for weight, levels in zip(weights, np.split(series, len(weights)), strict=True):
        # Python's sum adds row by row, so that rounding is the same for any number of resamples.
        total += weight * sum(levels) / len(levels)
    return total


def flatten_series(column: Floats) -> Floats:
    """Merge the term and level axes of `column`."""
    return np.ascontiguousarray(column, float).reshape(*column.shape[:-3], -1, column.shape[-1])
