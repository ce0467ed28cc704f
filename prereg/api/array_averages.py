"""Average the arrays of the array statistics over a factor, as a plan's `average_over` does."""

from collections.abc import Mapping

import numpy as np

from harness.errors import InputError
from prereg.analysis.averages import merge_ties
from prereg.analysis.samples import REPEAT_FACTORS
from stats.sample import Floats, RandomFactor


def average_levels(
    terms: Mapping[str, Floats], factor: str, is_ranked: bool
) -> tuple[dict[str, Floats], tuple[RandomFactor, ...]]:
    """Return each term's mean over its levels of `factor`, and the random factors of `terms`.

    terms:     levels x items, or only items for a term that does not depend on `factor`
    is_ranked: the statistic compares the means, so equal ones must be tied

    Raises:
        InputError: `values` is not two-dimensional.
    """
    if terms["values"].ndim != 2 or not all(term.size for term in terms.values()):
        raise InputError(
            f"With `average_over`, values must be levels x items, got {terms['values'].shape}."
        )
    by_level = {name: np.atleast_2d(term) for name, term in terms.items()}
    means = {name: term.mean(axis=0) for name, term in by_level.items()}
    if len({mean.shape for mean in means.values()}) > 1:
        return means, ()  # the caller reports the shapes
    if is_ranked:
        tolerances = [np.finfo(float).eps * np.abs(term).sum(axis=0) for term in by_level.values()]
        merged = merge_ties(np.array(list(means.values())), np.array(tolerances))
        means = dict(zip(means, merged, strict=True))
    arrays, factors = list(by_level.values()), []
    for count in sorted({len(array) for array in arrays} - {1}):
        indices = tuple(index for index, array in enumerate(arrays) if len(array) == count)
        levels = np.stack([arrays[index] for index in indices], axis=1)
        omitted = (levels.sum(axis=0) - levels)[:, :, None] / (count - 1)
        factors.append(RandomFactor(factor, indices, omitted, is_repeat=factor in REPEAT_FACTORS))
    return means, tuple(factors)
