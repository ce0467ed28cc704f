"""The estimator and intervals of statistics that compare a score with a 0/1 label."""

from collections.abc import Callable

import numpy as np
from scipy.special import expit, logit

from stats.inference import Interval, UndefinedMethodError, combine_intervals
from stats.resampling.clusters import ClusterDesign, Weighted, sum_by_code
from stats.resampling.estimator import Estimator, flatten_series
from stats.resampling.variance import compute_t_quantile
from stats.sample import Ints, Mask, Options, Sample

MIN_CLASS_CLUSTERS = 5
_DIFFERENCE_INFLATION = 0.75
ONE_CLASS = "the items hold only one class of the label"


def build_classifier_estimator(
    sample: Sample, options: Options, series: Callable[[Sample, ClusterDesign], Weighted]
) -> Estimator:
    """Return the estimator of `series`. Single-class clusters are resampled within their class."""
    labels = flatten_series(sample.columns["label"])
    invalid = labels[(labels != 0) & (labels != 1)]
    if invalid.size:
        raise ValueError(f'"label" must be 0 or 1, and holds {invalid[0]:g}.')
    design = ClusterDesign(sample.clusters)
    cluster_labels = (
        design.get_unit_values(labels)
        if not design.crossed and (labels == labels[0]).all()
        else None
    )
    strata = None if cluster_labels is None else cluster_labels[0].astype(np.int64)
    return Estimator(sample, design, options, series(sample, design), strata=strata)


def sort_by_score(sample: Sample, design: ClusterDesign) -> list[tuple[Ints, Mask, Mask]]:
    """Return each series' units and labels from the top score down, and where each tie ends."""
    sweeps = []
    series = map(flatten_series, (sample.values, sample.columns["label"]))
    for scores, labels in zip(*series, strict=True):
        # Positives come last among ties, so that the last of them has seen the whole tie.
        order = np.lexsort((labels, -scores))
        ends_tie = np.append(np.diff(scores[order]) != 0, True)
        sweeps.append((design.unit[order], labels[order] == 1, ends_tie))
    return sweeps


def build_classifier_intervals(estimator: Estimator) -> dict[str, Callable[[], Interval]]:
    def build_bootstrap_t() -> Interval:
        labels = flatten_series(estimator.sample.columns["label"])
        both = np.vstack([labels, 1 - labels])
        min_clusters = min(
            np.count_nonzero(sum_by_code(codes, both), axis=1).min()
            for codes in estimator.design.clusters
        )
        if min_clusters < MIN_CLASS_CLUSTERS:
            raise UndefinedMethodError(
                f"it needs each class in {MIN_CLASS_CLUSTERS} clusters, not {min_clusters}"
            )
        return combine_intervals(
            estimator.compute_bootstrap_t(),
            _build_student_interval(estimator, int(min_clusters) - 1),
        )

    return {**estimator.intervals, "bootstrap-t": build_bootstrap_t}


def _build_student_interval(estimator: Estimator, degrees_of_freedom: int) -> Interval:
    """Return Student's interval with the jackknife standard error.

    A single score uses the logit scale: near 1, an overestimate also has too small a variance.
    """
    estimate, error = estimator.estimate, estimator.standard_error

    def compute_bounds(tail: float) -> tuple[float, float]:
        half_width = compute_t_quantile(degrees_of_freedom, tail) * error
        if estimator.sample.weights != (1.0,):
            # A difference has no scale that removes its skew, which the rarer class determines.
            half_width *= 1 + _DIFFERENCE_INFLATION / degrees_of_freedom
            return estimate - half_width, estimate + half_width
        center, half_width = logit(estimate), half_width / (estimate * (1 - estimate))
        return float(expit(center - half_width)), float(expit(center + half_width))

    return Interval(compute_bounds)
