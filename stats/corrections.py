"""Corrections for testing a family of cells. Each keeps the order of its input."""

from collections.abc import Callable, Mapping

import numpy as np

from stats.sample import Floats


def adjust_holm(p: Floats) -> Floats:
    """Return Holm-adjusted `p`, which controls the familywise error under any dependence."""
    order = np.argsort(p, kind="stable")
    adjusted = np.empty(len(p))
    # The running maximum keeps the adjusted values monotonic in the raw ones.
    adjusted[order] = np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1))
    return np.minimum(adjusted, 1.0)


def adjust_bonferroni(p: Floats) -> Floats:
    """Return Bonferroni-adjusted `p`, which has Holm's guarantee and less power."""
    return np.minimum(p * len(p), 1.0)


def adjust_benjamini_hochberg(p: Floats) -> Floats:
    """Return `p` adjusted to control the false discovery rate under positive dependence."""
    order = np.argsort(-p, kind="stable")
    adjusted = np.empty(len(p))
    adjusted[order] = np.minimum.accumulate(p[order] * len(p) / np.arange(len(p), 0, -1))
    return np.minimum(adjusted, 1.0)


CORRECTIONS: Mapping[str, Callable[[Floats], Floats]] = {
    "holm": adjust_holm,
    "bonferroni": adjust_bonferroni,
    "benjamini-hochberg": adjust_benjamini_hochberg,
    "none": np.copy,
}
