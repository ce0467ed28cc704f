"""The mean over items, of a measure or of a weighted sum of its terms."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial

import numpy as np

from stats.estimators.mean_intervals import MeanIntervals, get_value_range, list_interval_names
from stats.estimators.unpaired import build_unpaired_methods
from stats.estimators.weighted_mean import WeightedMean, studentize_means
from stats.inference import (
    NO_SPREAD,
    ROUNDING,
    HalfWidths,
    InferenceMethods,
    Interval,
    PValue,
    UndefinedMethodError,
    compute_flip_p,
)
from stats.resampling.bootstrap import build_percentile
from stats.resampling.clusters import ClusterDesign, sum_by_code
from stats.resampling.rng import Counts
from stats.resampling.sum_kernels import build_counted_sums, count_extreme_flips
from stats.sample import Floats, Options, Sample, compute_limits
lazy from stats.estimators.binomial import build_wilson
lazy from stats.estimators.bounded import is_mostly_tied


def build_methods(samples: Sequence[Sample], options: Options) -> list[InferenceMethods]:
    """Return the inference methods of each of the `samples`, which have equal clusters."""
    paired = [sample for sample in samples if sample.membership is None]
    batch = map(Means(paired, options).build_methods, range(len(paired))) if paired else iter(())
    return [
        next(batch) if sample.membership is None else build_unpaired_methods(sample, options)
        for sample in samples
    ]


class Means:
    """Paired means with equal clusters, which share their resamples. `cell` indexes `samples`."""

    def __init__(self, samples: Sequence[Sample], options: Options) -> None:
        self.samples, self.options = samples, options
        self.design = ClusterDesign(samples[0].clusters)
        self.values = np.array([_combine_terms(s.values, s.weights) for s in samples])
        self.item_count = self.values.shape[1]
        # A difference inherits the rounding error of its terms, which may be far larger than it.
        terms = np.array([_combine_terms(np.abs(s.values), np.abs(s.weights)) for s in samples])
        self.tolerances = (ROUNDING * np.abs(self.values) + np.finfo(float).eps * terms).sum(axis=1)
        totals = self.values.sum(axis=1)
        self.estimates = np.where(np.abs(totals) > self.tolerances, totals, 0.0) / self.item_count
        self.centered = self.values - self.estimates[:, None]

    def build_methods(self, cell: int) -> InferenceMethods:
        """Return the inference methods of `cell`."""
        sample, estimate = self.samples[cell], float(self.estimates[cell])
        mean_intervals = MeanIntervals(
            sample,
            sample.weights,
            estimate,
            self.options.resamples,
            lambda: WeightedMean.from_items(self.values[cell], self.design),
            lambda: self._studentized[cell],
        )
        intervals: dict[str, Callable[[], Interval]] = {
            name: partial(mean_intervals.build_interval, name)
            for name in list_interval_names(sample)
        }
        intervals["percentile"] = partial(self._build_percentile, cell)
        intervals["wilson"] = partial(self._build_wilson, cell)
        return InferenceMethods(
            estimate,
            intervals,
            {"sign-flip": partial(self.run_sign_flip, cell) if self._is_symmetric(cell) else None},
            compute_limits(sample.weights, get_value_range(sample)),
            influence=lambda: self._residuals[0][cell] / self.item_count,
        )

    def has_spread(self, cell: int) -> bool:
        """Return whether the clusters of `cell` differ by more than rounding error."""
        return any(np.abs(margin[cell]).sum() > self.tolerances[cell] for margin in self._residuals)

    def run_sign_flip(self, cell: int) -> PValue:
        """Return the p-value of flipping the signs of whole clusters of `cell`."""
        return compute_flip_p(int(self._extreme_flips[cell]), self.design.units, self.options)

    def _is_symmetric(self, cell: int) -> bool:
        """Return whether the values of `cell` can be symmetric about the null value."""
        weights, null_value = self.samples[cell].weights, self.options.null_value
        if self.design.crossed:
            return False
        if self.samples[cell].binary:
            is_balanced = sorted(weights) == sorted(-weight for weight in weights)
            return null_value == 0 and (is_balanced or len(weights) == 1)
        # If most items tie, as most differences do at 0, no other null value is their center.
        return not null_value or not is_mostly_tied(self.values[cell])

    def _build_percentile(self, cell: int) -> Interval:
        if not self.has_spread(cell):
            raise UndefinedMethodError(NO_SPREAD)
        return build_percentile(self._replicates[cell])

    def _build_wilson(self, cell: int) -> Interval:
        if not self.samples[cell].binary or self.samples[cell].weights != (1.0,):
            raise UndefinedMethodError("it requires one 0/1 measure, and no difference")
        return build_wilson(float(self.estimates[cell]), self.item_count)

    @cached_property
    def _residuals(self) -> list[Floats]:
        """For each margin, cells x clusters: the sums of the centered values."""
        return [sum_by_code(codes, self.centered) for codes in self.design.clusters]

    @cached_property
    def _studentized(self) -> list[HalfWidths | None]:
        weight = 1 / self.item_count
        return studentize_means(
            self.centered * weight,
            np.full(self.item_count, weight),
            self.tolerances * weight,
            self.design,
            self.options,
        )

    @cached_property
    def _replicates(self) -> Floats:
        sizes = np.bincount(self.design.unit)
        is_size_constant = not self.design.crossed and np.ptp(sizes) == 0
        residuals = self.design.sum_by_unit(self.centered)
        compute_sums = build_counted_sums(
            residuals if is_size_constant else np.vstack([residuals, sizes])
        )

        def compute_means(counts: Counts) -> Floats:
            totals = compute_sums(counts)
            means = totals[: len(residuals)]
            with np.errstate(invalid="ignore"):  # a crossed resample may contain no item
                means /= sizes.sum() if is_size_constant else totals[-1]
            means += self.estimates[:, None]
            return means

        return self.design.bootstrap(compute_means, self.options)

    @cached_property
    def _extreme_flips(self) -> Floats:
        sums = self.design.sum_by_unit(self.values - self.options.null_value)
        return count_extreme_flips(sums, self.tolerances, self.options)


def _combine_terms(values: Floats, weights: Sequence[float] | Floats) -> Floats:
    """Return each item's weighted sum over the terms of `values`, averaged over the levels."""
    by_term = values[:, 0] if values.shape[1] == 1 else values.mean(axis=1)
    combined: Floats = (np.asarray(weights)[:, None] * by_term).sum(axis=0)
    return combined
