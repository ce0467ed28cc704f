"""The plan's statistics on plain arrays, with one value for each item.

Every function also takes the arguments in `Keys`, and raises InputError for an invalid one.
"""

from collections.abc import Sequence
from typing import Literal, Unpack

import numpy as np
from numpy.typing import ArrayLike

from harness.errors import InputError
from prereg.api.array_inputs import (
    Keys,
    encode_categories,
    encode_labels,
    evaluate_arrays,
    require_aligned,
    to_numbers,
)
from stats.corrections import CORRECTIONS
from stats.sample import Floats, Result


def mean(values: ArrayLike, corrected_by: ArrayLike | None = None, **keys: Unpack[Keys]) -> Result:
    """Estimate the mean of `values`.

    corrected_by: reference labels for a judge's `values` on a random subset of whole clusters,
                  and NaN elsewhere. The estimate is then the labels' mean over all items.
    """
    if corrected_by is None:
        return evaluate_arrays("mean", values, keys)
    return _correct_mean(values, corrected_by, keys)


def proportion(values: ArrayLike, **keys: Unpack[Keys]) -> Result:
    """Estimate the mean of `values`, which lie from 0 to 1."""
    return evaluate_arrays("proportion", values, keys)


def quantile(values: ArrayLike, quantile: float = 0.5, **keys: Unpack[Keys]) -> Result:
    """Estimate the `quantile` of `values`, by default the median."""
    return evaluate_arrays("quantile", values, keys, {"quantile": quantile})


def ratio(values: ArrayLike, over: ArrayLike, **keys: Unpack[Keys]) -> Result:
    """Estimate the mean of `values` divided by the mean of `over`."""
    return evaluate_arrays("ratio", values, keys, over=over)


def auc(scores: ArrayLike, label: ArrayLike, **keys: Unpack[Keys]) -> Result:
    """Estimate the area under the ROC curve of `scores` for the 0/1 `label`."""
    return evaluate_arrays("auc", scores, keys, label=label)


def average_precision(scores: ArrayLike, label: ArrayLike, **keys: Unpack[Keys]) -> Result:
    """Estimate the average precision of `scores` for the 0/1 `label`."""
    return evaluate_arrays("average_precision", scores, keys, label=label)


def tpr_at_fpr(
    scores: ArrayLike, label: ArrayLike, fpr: float = 0.01, **keys: Unpack[Keys]
) -> Result:
    """Estimate the true-positive rate of `scores` for the 0/1 `label` at `fpr`."""
    return evaluate_arrays("tpr_at_fpr", scores, keys, {"fpr": fpr}, label=label)


def f1(
    values: ArrayLike,
    label: ArrayLike,
    average: Literal["macro"] | None = None,
    **keys: Unpack[Keys],
) -> Result:
    """Estimate the F1 score of the 0/1 predictions `values` for the true `label`.

    average: "macro" averages over the classes, which may then be any numbers or words
    """
    if average:
        values, label, keys = encode_categories(values, label, keys)
    return evaluate_arrays("f1", values, keys, {"average": average}, label=label)


def mcc(
    values: ArrayLike,
    label: ArrayLike,
    average: Literal["macro"] | None = None,
    **keys: Unpack[Keys],
) -> Result:
    """Estimate Matthews' correlation of the classes `values` and `label`, numbers or words.

    average: "macro" averages the correlation of each class against the rest
    """
    values, label, keys = encode_categories(values, label, keys)
    return evaluate_arrays("mcc", values, keys, {"average": average}, label=label)


def pearson(values: ArrayLike, against: ArrayLike, **keys: Unpack[Keys]) -> Result:
    """Estimate Pearson's correlation of `values` with `against`."""
    return evaluate_arrays("pearson", values, keys, against=against)


def spearman(values: ArrayLike, against: ArrayLike, **keys: Unpack[Keys]) -> Result:
    """Estimate Spearman's rank correlation of `values` with `against`."""
    return evaluate_arrays("spearman", values, keys, against=against)


def kappa(
    values: ArrayLike,
    against: ArrayLike,
    weights: Literal["linear", "quadratic"] | None = None,
    **keys: Unpack[Keys],
) -> Result:
    """Estimate Cohen's kappa of the categories `values` and `against`, numbers or words.

    weights: weigh a disagreement by the distance between its two ratings, which must be numbers
    """
    if weights is None:
        values, against, keys = encode_categories(values, against, keys)
    return evaluate_arrays("kappa", values, keys, {"weights": weights}, against=against)


def cv_r2(
    values: ArrayLike,
    predictors: Sequence[ArrayLike],
    folds_by: ArrayLike,
    baseline: Sequence[ArrayLike] = (),
    **keys: Unpack[Keys],
) -> Result:
    """Estimate the R^2 of `values` from `predictors`, leaving out each level of `folds_by`.

    predictors, baseline: lists of columns. With a `baseline`, its R^2 is subtracted.
    """
    require_aligned([values, folds_by, *predictors, *baseline])
    columns = {"predictors": np.array(predictors), "folds_by": encode_labels("folds_by", folds_by)}
    if len(baseline):
        columns["baseline"] = np.array(baseline)
    return evaluate_arrays("cv_r2", values, keys, None, **columns)


def residual_sign(
    values: ArrayLike, predictors: Sequence[ArrayLike], fit_where: ArrayLike, **keys: Unpack[Keys]
) -> Result:
    """Estimate the share of `values` above a least-squares fit on the columns `predictors`.

    fit_where: true for the items that are fitted. The other items are scored.
    """
    require_aligned([values, *predictors])
    return evaluate_arrays(
        "residual_sign", values, keys, predictors=np.array(predictors), fit_where=fit_where
    )


def adjust(
    p: ArrayLike, correction: Literal["holm", "bonferroni", "benjamini-hochberg", "none"] = "holm"
) -> Floats:
    """Return a family's p-values `p` adjusted by `correction`, in the input's order."""
    values = to_numbers("p", p)
    if values.ndim != 1 or ((values < 0) | (values > 1)).any():
        raise InputError("`p` must be a list of p-values from 0 to 1.")
    if correction not in CORRECTIONS:
        raise InputError(
            f"`correction` must be one of {', '.join(CORRECTIONS)}, got {correction!r}."
        )
    return CORRECTIONS[correction](values)


def _correct_mean(values: ArrayLike, corrected_by: ArrayLike, keys: Keys) -> Result:
    if "minus" in keys:
        raise InputError("`corrected_by` takes no `minus`. Pass the differences of both arrays.")
    require_aligned([values, corrected_by])
    labels = to_numbers("corrected_by", corrected_by, allow_missing=True)
    is_labelled = ~np.isnan(labels)
    clusters = encode_labels("clusters", keys.get("clusters", range(labels.size)))
    if (
        clusters.shape == labels.shape
        and np.isin(clusters[~is_labelled], clusters[is_labelled]).any()
    ):
        raise InputError(
            "`corrected_by` must label whole clusters, and one has a NaN among labels."
        )
    filled = np.where(is_labelled, labels, next(iter(labels[is_labelled]), 0.0))
    return evaluate_arrays(
        "corrected_mean", values, keys, corrected_by=filled, labelled=is_labelled
    )
