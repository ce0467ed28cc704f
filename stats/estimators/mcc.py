"""Matthews' correlation of predicted classes with a label, for any number of classes."""

from collections.abc import Sequence

import numpy as np

from stats.estimators.confusion import Confusion, list_classes
from stats.inference import InferenceMethods
from stats.sample import Floats, Options, Sample

_WHY_UNDEFINED = "the predictions or the labels have only one class"


def build_methods(samples: Sequence[Sample], options: Options) -> list[InferenceMethods]:
    """Return the methods of each of the `samples`."""
    return [
        _define_confusion(sample).build_methods(sample, options, (-1.0, 1.0), _WHY_UNDEFINED)
        for sample in samples
    ]


def _define_confusion(sample: Sample) -> Confusion:
    classes, is_macro = list_classes(sample), sample.parameters.get("average") == "macro"
    statistic = _compute_macro_mcc if is_macro else _compute_mcc
    return Confusion("label", classes, np.eye(len(classes)), statistic)


def _compute_mcc(predicted: Floats, actual: Floats, correct: Floats) -> Floats:
    covariances, predicted_variances, actual_variances = (
        moment.sum(axis=1) for moment in _compute_moments(predicted, actual, correct)
    )
    return np.asarray(covariances / np.sqrt(predicted_variances * actual_variances))


def _compute_macro_mcc(predicted: Floats, actual: Floats, correct: Floats) -> Floats:
    """Average each class against the rest. One that is only predicted or only labelled gives 0."""
    covariances, predicted_variances, actual_variances = _compute_moments(
        predicted, actual, correct
    )
    correlations = covariances / np.sqrt(predicted_variances * actual_variances)
    means = np.nansum(correlations, axis=1) / (predicted + actual > 0).sum(axis=1)
    return np.where(np.isnan(correlations).all(axis=1), np.nan, means)


def _compute_moments(
    predicted: Floats, actual: Floats, correct: Floats
) -> tuple[Floats, Floats, Floats]:
    """Return the covariance and the variances of each class's indicators, times items squared."""
    item_count = predicted.sum(axis=1, keepdims=True)
    return (
        item_count * correct - predicted * actual,
        predicted * (item_count - predicted),
        actual * (item_count - actual),
    )
