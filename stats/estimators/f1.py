"""The F1 score of predicted classes against a label: of class 1, or averaged over the classes."""

from collections.abc import Sequence

import numpy as np

from stats.estimators.confusion import Confusion, list_classes
from stats.inference import InferenceMethods
from stats.sample import Floats, Options, Sample

_WHY_UNDEFINED = "no item is predicted or labelled as class 1"


def build_methods(samples: Sequence[Sample], options: Options) -> list[InferenceMethods]:
    """Return the methods of each of the `samples`."""
    return [
        _define_confusion(sample).build_methods(sample, options, (0.0, 1.0), _WHY_UNDEFINED)
        for sample in samples
    ]


def _define_confusion(sample: Sample) -> Confusion:
    classes = list_classes(sample)
    if sample.parameters.get("average") == "macro":
        return Confusion("label", classes, np.eye(len(classes)), _compute_macro_f1)
    if others := np.setdiff1d(classes, (0, 1)).tolist():
        raise ValueError(
            f"f1 expects the classes 0 and 1, got {others[0]:g}. For several classes, add "
            "`average: macro`."
        )
    return Confusion("label", np.array([0.0, 1.0]), np.eye(2), _compute_binary_f1)


def _compute_binary_f1(predicted: Floats, actual: Floats, correct: Floats) -> Floats:
    return 2 * correct[:, 1] / (predicted[:, 1] + actual[:, 1])


def _compute_macro_f1(predicted: Floats, actual: Floats, correct: Floats) -> Floats:
    """Average over the classes that are predicted or labelled at least once."""
    sizes = predicted + actual
    return np.asarray(np.nansum(2 * correct / sizes, axis=1) / (sizes > 0).sum(axis=1))
