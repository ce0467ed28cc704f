"""The input and output types of every statistic."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.float64]
type Ints = NDArray[np.int64]
type Mask = NDArray[np.bool_]
type Alternative = Literal["two-sided", "greater", "less"]
type Range = tuple[float, float]

UNBOUNDED: Range = (-math.inf, math.inf)


@dataclass(frozen=True, eq=False)
class RandomFactor:
    """A factor whose levels are a random sample, such as training seeds.

    terms:       the indices of the terms that are averaged over these levels
    values:      those terms of `Sample.values` without each level, which is an added first axis
    columns:     the same for the entries of `Sample.columns` that depend on the level
    level_codes: instead of `values`, if the statistic is computed per level: this factor's level
                 at each index of the sample's level axis
    is_repeat:   the levels are presumed to be independent draws within each item
    """

    name: str
    terms: tuple[int, ...]
    values: Floats | None = None
    columns: Mapping[str, Floats] = field(default_factory=dict)
    level_codes: Ints | None = None
    is_repeat: bool = False

    @property
    def level_count(self) -> int:
        if self.values is not None:
            return len(self.values)
        return int(np.max(np.asarray(self.level_codes))) + 1


@dataclass(frozen=True, eq=False)
class Sample:
    """The data of one cell. Every value is finite.

    The estimate is the sum over terms of `weights[t]` times the statistic of `values[t]`, which
    is itself the mean of the statistic over levels. So one term of weight 1 is a plain estimate,
    and weights (1, -1) are a difference paired on the item.

    values:         terms x levels x items
    clusters:       margins x items, each coded from 0 without gaps. Two margins are crossed.
    columns:        the statistic's further keys. `label`, `against`, `over`, `folds_by` and
                    `fit_where` have the shape of `values`; `predictors` and `baseline` have one
                    more axis in front.
    binary:         each value is a 0/1 measure, or an average of such within an item
    value_range:    the declared minimum and maximum of `values`, and of a ratio's `over`
    membership:     for means of unpaired groups, which items each term and level contains
    random_factors: the averaged factors that add their own variance
    parameters:     the statistic's settings, such as the level of a quantile
    """

    values: Floats
    clusters: Ints
    weights: tuple[float, ...] = (1.0,)
    columns: Mapping[str, Floats] = field(default_factory=dict)
    binary: bool = False
    value_range: Range = UNBOUNDED
    membership: Mask | None = None
    random_factors: tuple[RandomFactor, ...] = ()
    parameters: Mapping[str, float | str] = field(default_factory=dict)

    def select_items(self, indices: Ints, clusters: Ints) -> Sample:
        """Return the sample of the items at `indices`, whose cluster codes are `clusters`."""

        def select_columns(columns: Mapping[str, Floats]) -> dict[str, Floats]:
            return {name: column[..., indices] for name, column in columns.items()}

        factors = tuple(
            f
            if f.values is None
            else replace(f, values=f.values[..., indices], columns=select_columns(f.columns))
            for f in self.random_factors
        )
        return replace(
            self,
            values=self.values[..., indices],
            clusters=clusters,
            columns=select_columns(self.columns),
            membership=None if self.membership is None else self.membership[..., indices],
            random_factors=factors,
        )

    @property
    def nbytes(self) -> int:
        """The memory that the values and their leave-one-level-out copies use."""
        copies = (f.values.nbytes for f in self.random_factors if f.values is not None)
        return self.values.nbytes + sum(copies)


@dataclass(frozen=True)
class Options:
    """The inference settings. The interval is always two-sided, at level 1 - alpha.

    thresholds: the values for which to compute `Result.threshold_p`
    inflation:  multiplies both half-widths of every interval
    equivalence_margin: if set, p tests that the statistic lies within this of `null_value`
    """

    seed: int = 0
    resamples: int = 10_000
    alpha: float = 0.05
    alternative: Alternative = "two-sided"
    null_value: float = 0.0
    interval: str = "default"
    test: str = "default"
    thresholds: tuple[float, ...] = ()
    inflation: float = 1.0
    equivalence_margin: float | None = None


@dataclass(frozen=True)
class Result:
    """An estimate with its interval and p-value. What is undefined is None, and `reason` says why.

    interval, test:    the methods that were used
    ci_error, p_error: Monte Carlo standard errors, 0 for an exact method
    least_p:           the smallest p that any data could give with these clusters
    dropped_resamples: the number of resamples in which the statistic is undefined
    null_value:        set where the data determine it, as for average precision
    threshold_p:       for each of `Options.thresholds`, the smallest alpha at which the interval
                       excludes it, or 1 if that is above both 0.2 and `Options.alpha`; empty
                       if there is no interval
    least_threshold_p: the smallest `threshold_p` that the number of resamples allows
    """

    estimate: float | None
    ci_low: float | None = None
    ci_high: float | None = None
    p: float | None = None
    interval: str = "none"
    test: str = "none"
    ci_error: float = 0.0
    p_error: float = 0.0
    least_p: float = 0.0
    reason: str | None = None
    dropped_resamples: int = 0
    null_value: float | None = None
    threshold_p: tuple[float, ...] = field(default=(), repr=False)
    least_threshold_p: float = field(default=0.0, repr=False)


def compute_limits(weights: Sequence[float], term_range: Range) -> Range:
    """Return the range of a sum with these `weights`, of terms that each lie in `term_range`."""
    ends = [sorted(weight * end for end in term_range) for weight in weights if weight]
    return sum(low for low, _ in ends), sum(high for _, high in ends)
