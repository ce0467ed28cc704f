"""The intervals of one group's mean, and which of them is the default for its data."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from stats.estimators.weighted_mean import WeightedMean
from stats.inference import (
    NO_SPREAD,
    HalfWidths,
    Interval,
    UndefinedMethodError,
    build_interval,
    combine_intervals,
)
from stats.resampling.bootstrap import require_clusters
from stats.sample import Range, Sample, compute_limits
lazy from stats.estimators.binomial import compute_korn_graubard
lazy from stats.estimators.bounded import build_dirichlet, compute_dirichlet, find_rating_range


def get_value_range(sample: Sample) -> Range:
    """Return the range of the values of `sample`."""
    return (0.0, 1.0) if sample.binary else sample.value_range


def list_interval_names(sample: Sample) -> list[str]:
    """Return the methods of `MeanIntervals`, starting with the default for `sample`."""
    if sample.binary:
        return ["korn-graubard", "dirichlet", "bootstrap-t"]
    if all(map(math.isfinite, sample.value_range)):
        return ["dirichlet", "bootstrap-t", "korn-graubard"]
    return ["bootstrap-t", "dirichlet", "korn-graubard"]


@dataclass(frozen=True)
class MeanIntervals:
    """The intervals of the terms of `sample` that share their items.

    weights:         the weights of those terms
    get_mean:        returns the mean of their weighted sum
    get_studentized: returns its bootstrap-t half-widths, or None if the clusters agree
    """

    sample: Sample
    weights: tuple[float, ...]
    estimate: float
    resamples: int
    get_mean: Callable[[], WeightedMean]
    get_studentized: Callable[[], HalfWidths | None]

    def build_interval(self, name: str) -> Interval:
        """Return the interval of the method `name`.

        Raises:
            UndefinedMethodError: the method does not apply to these data.
        """
        mean, limits = self.get_mean(), compute_limits(self.weights, get_value_range(self.sample))
        if name == "korn-graubard":
            if not self.sample.binary:
                raise UndefinedMethodError("it requires a 0/1 measure")
            return build_interval(self.estimate, compute_korn_graubard(mean, limits))
        if name == "dirichlet":
            if not all(map(math.isfinite, limits)):
                raise UndefinedMethodError("it requires a minimum and a maximum in `ranges`")
            return build_dirichlet(mean, limits, lambda: self._build_bootstrap_t(mean))
        interval = self._build_bootstrap_t(mean)
        membership = ... if self.sample.membership is None else self.sample.membership
        if observed := find_rating_range(self.sample.values[membership], mean.item_values):
            limits = compute_limits(self.weights, observed)
            half_widths = compute_dirichlet(mean, limits, mean.item_values)
            return combine_intervals(interval, build_interval(self.estimate, half_widths))
        return interval

    def _build_bootstrap_t(self, mean: WeightedMean) -> Interval:
        require_clusters(mean.design)
        if (half_widths := self.get_studentized()) is None:
            raise UndefinedMethodError(NO_SPREAD)
        return build_interval(self.estimate, half_widths, self.resamples)
