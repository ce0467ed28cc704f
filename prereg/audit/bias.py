"""Test whether replay errors have a mean that rounding cannot explain.

Honest errors are noise around a mean that is small relative to their own size. Each test allows
that much, and tests the excess over clusters: with a t-test, or for 0/1 outcomes with a sign test.
The tests of a family share its significance level, by Bonferroni's correction.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
lazy from scipy.special import bdtrc, stdtr

from harness.spec.layout import Indices
from stats.sample import Floats

# The honest bias, as a share of the mean absolute error. Rounding in a prefix that all prompts
# share is the same for every item, and cancels only between rows with the same model and tokens.
PAIRED_BIAS, UNPAIRED_BIAS = 0.05, 0.5
# A further honest bias as a share of the value itself, which is the unit roundoff of each dtype.
RELATIVE_BIAS = {"float32": 1e-5, "float16": 2.0**-11, "bfloat16": 2.0**-8}
ABSOLUTE_BIAS = 5e-5
# The largest share of honest flips of a 0/1 outcome that have the same sign.
MAX_FLIP_SHARE = 0.6
MIN_CLUSTERS = 3


@dataclass(frozen=True, eq=False)
class BiasTest:
    """Sampled errors, each stored less replayed, whose mean should be near 0.

    subject:   what the errors are of, for the failure message
    clusters:  margins x errors. Errors with the same code in a margin may be correlated.
    magnitude: the absolute value of the quantity itself
    is_paired: whether each error is a difference between rows that differ only in their edits
    """

    subject: str
    errors: Floats
    clusters: Indices
    magnitude: float
    dtype: str
    is_paired: bool

    @property
    def allowance(self) -> float:
        """The largest mean error that counts as honest."""
        share = PAIRED_BIAS if self.is_paired else UNPAIRED_BIAS
        noise_term = share * float(np.abs(self.errors).mean())
        return noise_term + RELATIVE_BIAS[self.dtype] * self.magnitude + ABSOLUTE_BIAS

    def compute_p_value(self) -> float:
        """Return the two-sided p-value of a mean error beyond `allowance`."""
        errors = self.errors * np.sign(self.errors.mean())
        excess = errors - self.allowance
        if excess.mean() <= 0:
            return 1.0
        sizes = np.abs(errors[errors != 0])
        is_discrete = 2 * len(np.unique(sizes.round(9))) <= max(len(sizes), 4)
        # Signed squares have more power against a few large errors, and need symmetric noise.
        scores = [excess, excess * np.abs(excess)] if self.is_paired else [excess]
        p_values = []
        for codes in self.clusters:
            clusters = np.unique(codes, return_inverse=True)[1]
            if is_discrete:
                p_values.append(_test_signs(np.bincount(clusters, errors)))
            else:
                p_values.append(len(scores) * min(_test_mean(s, clusters) for s in scores))
        return min(2 * max(p_values), 1.0)


def _test_mean(values: Floats, clusters: Indices) -> float:
    """Return the one-sided p-value of a positive mean, with a cluster-robust variance."""
    cluster_count = int(clusters.max()) + 1
    if cluster_count < MIN_CLUSTERS:
        return 1.0
    residuals = np.bincount(clusters, values - values.mean())
    deviation = math.sqrt((residuals**2).sum() * cluster_count / (cluster_count - 1))
    return float(stdtr(cluster_count - 1, -values.sum() / deviation)) if deviation else 1.0


def _test_signs(totals: Floats) -> float:
    """Return the one-sided p-value of more positive `totals` than an honest bias makes."""
    positive_count, count = int((totals > 1e-12).sum()), int((np.abs(totals) > 1e-12).sum())
    return float(bdtrc(positive_count - 1, count, MAX_FLIP_SHARE))


def find_biased(tests: Sequence[BiasTest], alpha: float) -> list[BiasTest]:
    """Return those of `tests` that reject at the family-wise level `alpha`, strongest first."""
    tests = [test for test in tests if test.errors.any()]
    # Measures that differ by a term which a contrast cancels have equal errors, and count once.
    count = len({(test.errors.round(9) + 0.0).tobytes() for test in tests})
    p_values = {test: test.compute_p_value() for test in tests}
    rejected = [test for test in tests if p_values[test] * count < alpha]
    return sorted(rejected, key=p_values.__getitem__)
