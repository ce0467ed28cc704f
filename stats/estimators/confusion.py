"""What the statistics of a confusion matrix share: kappa, F1 and Matthews' correlation."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from stats.inference import InferenceMethods, Interval, combine_intervals
from stats.resampling.clusters import ClusterDesign, Weighted
from stats.resampling.estimator import Estimator, flatten_series
from stats.resampling.rng import Counts
from stats.resampling.sum_kernels import build_counted_sums
from stats.sample import Floats, Options, Range, Sample

MAX_CATEGORIES = 200

type MatrixStatistic = Callable[[Floats, Floats, Floats], Floats]
"""Maps the row totals, column totals and agreement of each category (axis 1) to a statistic."""


@dataclass(frozen=True, eq=False)
class Confusion:
    """A statistic of the confusion matrix of a sample's values against its column `key`.

    categories: the sorted values that either of the two can take
    agreement:  categories x categories, the credit that each pair of values earns
    is_pooled:  the statistic reads only the total agreement, so one column can hold it
    """

    key: str
    categories: Floats
    agreement: Floats
    statistic: MatrixStatistic
    is_pooled: bool = False

    def encode(self, sample: Sample) -> tuple[Floats, Floats]:
        """Return the values and the column of `sample`, one-hot as series x categories x items."""
        first, second = (
            (flatten_series(ratings)[:, None] == self.categories[:, None]) * 1.0
            for ratings in (sample.values, sample.columns[self.key])
        )
        return first, second

    def build_series(self, sample: Sample, design: ClusterDesign) -> Weighted:
        """Return the statistic of each series of `sample` as a function of resample counts."""
        rows, columns, agreed = design.sum_by_unit(self._tabulate_items(sample))
        if self.is_pooled:
            agreed = agreed.sum(axis=1, keepdims=True)
        totals, size = np.hstack([rows, columns, agreed]), len(self.categories)
        compute_sums = build_counted_sums(totals.reshape(-1, design.units))

        def compute_statistic(counts: Counts) -> Floats:
            sums = compute_sums(counts).reshape(len(totals), -1, len(counts))
            with np.errstate(invalid="ignore", divide="ignore"):
                return self.statistic(*np.split(sums, [size, 2 * size], axis=1))

        return compute_statistic

    def build_intervals(self, estimator: Estimator) -> dict[str, Callable[[], Interval]]:
        """Return the intervals of `estimator`, with the default allowing for unseen pairs."""
        return estimator.intervals | {
            "bootstrap-t": lambda: combine_intervals(
                estimator.compute_bootstrap_t(), self._build_unseen_pair_interval(estimator)
            )
        }

    def build_methods(
        self, sample: Sample, options: Options, span: Range, why_undefined: str
    ) -> InferenceMethods:
        """Return the methods of a statistic with values in `span`, and no permutation test."""
        design = ClusterDesign(sample.clusters)
        estimator = Estimator(sample, design, options, self.build_series(sample, design))
        return InferenceMethods(
            estimator.estimate,
            self.build_intervals(estimator),
            limits=estimator.compute_limits(*span),
            why_undefined=why_undefined,
            influence=estimator.get_influence,
        )

    def _tabulate_items(self, sample: Sample) -> Floats:
        """Return (row, column, agreement) x series x categories x items."""
        first, second = self.encode(sample)
        return np.array([first, second, first * (self.agreement @ second)])

    def _build_unseen_pair_interval(self, estimator: Estimator) -> Interval:
        """Return how far the estimate would move with as many items as a sample can miss.

        Resampling cannot show a pair of values that never occurred, such as agreement on a rare
        category. The items are added to the two most frequent categories of each series.
        """
        totals = self._tabulate_items(estimator.sample).sum(axis=-1)
        ranked = np.argsort(-(totals[0] + totals[1]), axis=1, kind="stable")
        first, second = np.eye(len(self.categories))[ranked[:, :2].T]
        pairs = (second, second), (first, second), (second, first)
        additions = np.array([[a, b, a * (b @ self.agreement)] for a, b in pairs])
        weights = estimator.sample.weights

        def compute_bounds(tail: float) -> tuple[float, float]:
            tables = np.stack([totals, *(totals - math.log(tail) * additions)], axis=-1)
            with np.errstate(invalid="ignore", divide="ignore"):
                values = self.statistic(*tables)
            changes = (values[:, 1:] - values[:, :1]).reshape(len(weights), -1, len(pairs))
            shifts = changes.mean(axis=1).T * weights
            return estimator.estimate + shifts.min(), estimator.estimate + shifts.max()

        return Interval(compute_bounds)


def list_categories(sample: Sample, key: str) -> Floats:
    """Return the distinct numbers in the values of `sample` and in its column `key`.

    Raises:
        ValueError: there are more than MAX_CATEGORIES of them.
    """
    categories = np.union1d(sample.values, sample.columns[key])
    if len(categories) > MAX_CATEGORIES:
        raise ValueError(
            f"the statistic compares at most {MAX_CATEGORIES} categories, and found "
            f"{len(categories)} different values. Use spearman or auc for scores."
        )
    return categories


def list_classes(sample: Sample) -> Floats:
    """Return the predicted and the true classes of `sample`. Raise ValueError for a fraction."""
    classes = list_categories(sample, "label")
    if (fractions := classes[classes != np.round(classes)]).size:
        raise ValueError(
            f"classes must be whole numbers, got {fractions[0]:g}. To combine the levels of a "
            "factor, use `statistic_per` in place of `average_over`."
        )
    return classes
