"""Add the variance of random factors, such as training seeds, to any statistic's intervals.

The variance between a factor's levels contains item noise that the interval already counts. That
residual is estimated from the levels' influence values, and subtracted.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
from scipy.special import fdtrc

from stats.inference import InferenceMethods, Interval, UndefinedMethodError
from stats.resampling.variance import compute_norm, compute_t_quantile
from stats.sample import Floats, RandomFactor, Sample

type MethodBuilder = Callable[[Sequence[Sample]], list[InferenceMethods]]

_REPEAT_ALPHA = 0.001  # repeats count as random only if their levels differ at this level
_MAX_UNPAIRED_LEVELS = 5
_UNPAIRED_VARIANCE_RATIOS = (0.1, 1.5)


@dataclass(frozen=True)
class _Component:
    """The standard error between the levels of a factor, and the part that is item noise."""

    error: float
    residual_error: float
    degrees_of_freedom: float
    cluster_count: int

    def is_significant(self) -> bool:
        """Return whether the levels differ by more than item noise, in an F test."""
        if not self.residual_error:
            return self.error > 0
        residual_degrees = self.degrees_of_freedom * (self.cluster_count - 1)
        f_ratio = (self.error / self.residual_error) ** 2
        return bool(fdtrc(self.degrees_of_freedom, residual_degrees, f_ratio) < _REPEAT_ALPHA)

    def compute_half_width(self, tail: float) -> float:
        """Return the half-width to add in quadrature at `tail`.

        Subtracting the whole residual would pass too often when few levels agree by chance.
        Subtracting z / t of it keeps the error rate for any number of levels.
        """
        t = compute_t_quantile(self.degrees_of_freedom, tail)
        if not self.error or not t:
            return 0.0
        noise = compute_t_quantile(math.inf, tail) / t * (self.residual_error / self.error) ** 2
        return t * self.error * math.sqrt(max(1 - noise, 0.0))


def add_random_factors(
    methods: InferenceMethods, sample: Sample, build_methods: MethodBuilder
) -> InferenceMethods:
    """Return `methods` with the variance of the random factors of `sample` in every interval.

    A permutation of clusters ignores that variance, so such tests remain available only by name.

    build_methods: returns the statistic's methods for samples with equal clusters
    """
    factors_by_name = defaultdict(list)
    for factor in sample.random_factors:
        if not factor.is_repeat or _has_level_effect(sample, factor, build_methods):
            factors_by_name[factor.name].append(factor)
    if not factors_by_name:
        return methods

    @cache
    def get_components() -> list[_Component]:
        return [
            _pool([part for f in factors for part in _split_terms(sample, f, build_methods)])
            for factors in factors_by_name.values()
        ]

    def widen(build_interval: Callable[[], Interval]) -> Interval:
        interval, components = build_interval(), get_components()
        return interval.map_half_widths(
            methods.estimate,
            lambda width, tail: math.hypot(
                max(width, 0.0), *(component.compute_half_width(tail) for component in components)
            ),
        )

    return replace(
        methods,
        intervals={name: partial(widen, build) for name, build in methods.intervals.items()},
        tests={},
        weaker_tests={**methods.tests, **methods.weaker_tests},
    )


def _has_level_effect(sample: Sample, factor: RandomFactor, build_methods: MethodBuilder) -> bool:
    try:
        return _estimate_component(sample, factor, factor.terms, build_methods).is_significant()
    except UndefinedMethodError:
        return False


def _split_terms(
    sample: Sample, factor: RandomFactor, build_methods: MethodBuilder
) -> list[_Component]:
    """Return one component for all the terms of `factor`, or one for each term.

    Pairing the terms by level is always valid. With few levels, estimating each term's variance
    separately has more degrees of freedom, and is used if the two agree, as for unrelated seeds.
    """
    paired = _estimate_component(sample, factor, factor.terms, build_methods)
    if len(factor.terms) == 1 or factor.level_count > _MAX_UNPAIRED_LEVELS:
        return [paired]
    parts = [_estimate_component(sample, factor, (term,), build_methods) for term in factor.terms]
    low, high = (_pool(parts).error * math.sqrt(ratio) for ratio in _UNPAIRED_VARIANCE_RATIOS)
    return parts if low <= paired.error <= high else [paired]


def _pool(parts: Sequence[_Component]) -> _Component:
    """Return the sum of independent `parts`, with Satterthwaite's degrees of freedom."""
    error = math.hypot(*(part.error for part in parts))
    if not error:
        return parts[0]
    return _Component(
        error,
        math.hypot(*(part.residual_error for part in parts)),
        1 / sum((part.error / error) ** 4 / part.degrees_of_freedom for part in parts),
        parts[0].cluster_count,
    )


def _estimate_component(
    sample: Sample, factor: RandomFactor, terms: tuple[int, ...], build_methods: MethodBuilder
) -> _Component:
    level_count = factor.level_count
    replicates = build_methods(
        [_build_replicate(sample, factor, terms, level) for level in range(level_count)]
    )
    estimates = np.array([replicate.estimate for replicate in replicates])
    if not np.isfinite(estimates).all():
        raise UndefinedMethodError(f'the statistic is undefined for a level of "{factor.name}"')
    # The standard error of a jackknife, or else of a mean of the levels' own estimates.
    scale = math.sqrt(1 - 1 / level_count) / (level_count - 1 if factor.values is None else 1)
    error = scale * compute_norm(estimates - estimates.mean())
    if error <= 1e-12 * np.abs(estimates).max():
        error = 0.0
    influence = np.array([replicate.influence() for replicate in replicates if replicate.influence])
    if not influence.size or (cluster_count := influence.shape[1]) < 2:
        return _Component(error, 0.0, level_count - 1, 1)
    residual = compute_norm(influence - influence.mean(axis=0)) / math.sqrt(1 - 1 / cluster_count)
    return _Component(error, scale * residual, level_count - 1, cluster_count)


def _build_replicate(
    sample: Sample, factor: RandomFactor, terms: tuple[int, ...], level: int
) -> Sample:
    """Return the `terms` of `sample` without `level`, or at `level` alone for `level_codes`."""
    levels = slice(None) if factor.level_codes is None else factor.level_codes == level

    def select[T: np.generic](array: np.typing.NDArray[T]) -> np.typing.NDArray[T]:
        return array.take(terms, axis=-3)[..., levels, :]

    def select_replicate(array: Floats) -> Floats:
        return np.asarray(array[level].take([factor.terms.index(t) for t in terms], axis=-3))

    columns = {
        name: select_replicate(factor.columns[name]) if name in factor.columns else select(column)
        for name, column in sample.columns.items()
    }
    return replace(
        sample,
        values=select(sample.values) if factor.values is None else select_replicate(factor.values),
        weights=tuple(sample.weights[term] for term in terms),
        columns=columns,
        membership=None if sample.membership is None else select(sample.membership),
        random_factors=(),
    )
