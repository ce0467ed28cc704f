"""The catalog of statistics, and `evaluate`. Importing it loads neither numba nor scipy."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from itertools import batched
from typing import Any

import numpy as np

from stats.inference import (
    INVERSION,
    MIN_CLUSTERS,
    InferenceMethods,
    compute_min_flip_p,
    count_sides,
    run_inference,
)
from stats.sample import Options, Result, Sample
lazy from stats.estimators.rare_events import widen_near_limits
lazy from stats.random_factors import MethodBuilder, add_random_factors

VERSION = "2"
"""Names the methods and the random generator. Whatever changes a digit changes this."""

_BATCH_SIZE = 32  # cells resampled together, which bounds memory


@dataclass(frozen=True)
class Statistic:
    """A statistic's implementation and its plan keys.

    module:             has `build_methods(samples, options)`, for samples with equal clusters
    required, optional: its further plan keys, which are the keys of `Sample.columns`
    intervals, tests:   the methods that it accepts by name
    no_effect:          its value under the null hypothesis of no effect
    span:               the values that it can take
    parameters:         the JSON Schema of each plan key that goes to `Sample.parameters`
    """

    module: str
    intervals: tuple[str, ...]
    tests: tuple[str, ...]
    required: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    no_effect: float = 0.0
    span: tuple[float, float] = (-math.inf, math.inf)
    parameters: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    def select_parameters(self, keys: Mapping[str, Any]) -> dict[str, float | str]:
        """Return the values of `parameters` in `keys`, with the defaults of the others."""
        values = {key: keys.get(key, rule.get("default")) for key, rule in self.parameters.items()}
        return {key: value for key, value in values.items() if value is not None}

    def get_null_value(self, terms_sum_to_zero: bool) -> float:
        """Return the default null value: 0 if `terms_sum_to_zero`, else `no_effect`."""
        return 0.0 if terms_sum_to_zero else self.no_effect


_SHARE = (0, 1)
_BOOTSTRAP = ("default", "none", "bootstrap-t", "percentile")
_BINOMIAL = (*_BOOTSTRAP, "korn-graubard", "wilson", "dirichlet")
_INVERT = ("default", "none", INVERSION)
_FLIP = (*_INVERT, "sign-flip")
_PERMUTE = (*_INVERT, "swap", "label-permutation")
_ORDER = ("default", "none", "order-statistic", "percentile")
_PROBABILITY = {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1}
_AVERAGE = {"average": {"enum": ["macro"]}}

STATISTICS: Mapping[str, Statistic] = {
    "mean": Statistic("stats.estimators.mean", _BINOMIAL, _FLIP),
    "proportion": Statistic("stats.estimators.proportion", _BINOMIAL, _FLIP, span=_SHARE),
    "ratio": Statistic("stats.estimators.ratio", _BOOTSTRAP, _FLIP, ("over",), no_effect=1.0),
    "auc": Statistic(
        "stats.estimators.auc", _BOOTSTRAP, _PERMUTE, ("label",), no_effect=0.5, span=_SHARE
    ),
    "average_precision": Statistic(
        "stats.estimators.average_precision", _BOOTSTRAP, _PERMUTE, ("label",), span=_SHARE
    ),
    "spearman": Statistic(
        "stats.estimators.spearman", _BOOTSTRAP, _PERMUTE, ("against",), span=(-1, 1)
    ),
    "pearson": Statistic(
        "stats.estimators.pearson", _BOOTSTRAP, _INVERT, ("against",), span=(-1, 1)
    ),
    "kappa": Statistic(
        "stats.estimators.kappa",
        _BOOTSTRAP,
        _PERMUTE,
        ("against",),
        span=(-1, 1),
        parameters={"weights": {"enum": ["linear", "quadratic"]}},
    ),
    "quantile": Statistic(
        "stats.estimators.quantile",
        _ORDER,
        _INVERT,
        parameters={"quantile": _PROBABILITY | {"default": 0.5}},
    ),
    "f1": Statistic(
        "stats.estimators.f1", _BOOTSTRAP, _INVERT, ("label",), span=_SHARE, parameters=_AVERAGE
    ),
    "mcc": Statistic(
        "stats.estimators.mcc", _BOOTSTRAP, _INVERT, ("label",), span=(-1, 1), parameters=_AVERAGE
    ),
    "tpr_at_fpr": Statistic(
        "stats.estimators.tpr_at_fpr",
        _ORDER,
        _INVERT,
        ("label",),
        span=_SHARE,
        parameters={"fpr": _PROBABILITY | {"default": 0.01}},
    ),
    "corrected_mean": Statistic(
        "stats.estimators.corrected_mean",
        ("default", "none", "regression"),
        _INVERT,
        ("corrected_by",),
    ),
    "cv_r2": Statistic(
        "stats.estimators.cv_r2",
        _BOOTSTRAP,
        _INVERT,
        ("predictors", "folds_by"),
        optional=("baseline",),
    ),
    "residual_sign": Statistic(
        "stats.estimators.residual_sign",
        _BOOTSTRAP,
        (*_INVERT, "sign"),
        ("predictors", "fit_where"),
        no_effect=0.5,
        span=_SHARE,
    ),
}


def evaluate(statistic: str, samples: Sequence[Sample], options: Options) -> list[Result]:
    """Return the result of `statistic` for each of the `samples`, independently of the others.

    Raises:
        ValueError: `statistic` does not accept the data or a method in `options`.
    """
    entry = STATISTICS[statistic]
    _check_method(statistic, "interval", options.interval, entry.intervals)
    _check_method(statistic, "test", options.test, entry.tests)
    if options.equivalence_margin and (
        options.alternative != "two-sided" or options.test not in ("default", "none")
    ):
        raise ValueError("equivalence_margin takes neither `alternative` nor `test`.")
    indices_by_clusters: dict[tuple[int, bytes], list[int]] = defaultdict(list)
    for index, sample in enumerate(samples):
        _check_sample(statistic, sample)
        indices_by_clusters[len(sample.clusters), sample.clusters.tobytes()].append(index)

    build_methods = partial(import_module(entry.module).build_methods, options=options)
    is_estimate_only = options.interval == options.test == "none" and not options.thresholds
    results: dict[int, Result] = {}
    for indices in indices_by_clusters.values():
        for batch in batched(indices, _BATCH_SIZE, strict=False):
            cells = build_methods([samples[index] for index in batch])
            for index, methods in zip(batch, cells, strict=True):
                widened = (
                    methods
                    if is_estimate_only
                    else _widen_intervals(methods, entry, samples[index], build_methods)
                )
                results[index] = run_inference(widened, options)
    return [results[index] for index in range(len(samples))]


def _widen_intervals(
    methods: InferenceMethods, entry: Statistic, sample: Sample, build_methods: MethodBuilder
) -> InferenceMethods:
    """Apply to `methods` the allowances that every statistic needs."""
    if not math.isfinite(methods.estimate):
        return methods
    # A mean allows for rare events in its own intervals.
    is_bounded = math.isfinite(entry.span[1]) and "korn-graubard" not in entry.intervals
    if is_bounded and sample.weights == (1.0,):
        cluster_count, estimate = int(sample.clusters.max(axis=1).min()) + 1, methods.estimate
        methods = methods.map_default_interval(
            lambda interval: widen_near_limits(
                interval, estimate, entry.span, entry.no_effect, cluster_count
            )
        )
    return add_random_factors(methods, sample, build_methods) if sample.random_factors else methods


def compute_min_p(statistic: str, clusters: tuple[int, ...], terms: int, options: Options) -> float:
    """Return the smallest p that `statistic` can give with these counts of `clusters`."""
    entry, crossed = STATISTICS[statistic], len(clusters) > 1
    test = (
        _select_finest_default(entry, crossed, terms, options)
        if options.test == "default"
        else options.test
    )
    if test == "sign" or (test == INVERSION and "korn-graubard" in entry.intervals):
        return 0.0  # analytic
    if test == INVERSION:
        has_enough_clusters = min(clusters) >= MIN_CLUSTERS
        return (
            min(count_sides(options) / (options.resamples + 1), 1.0) if has_enough_clusters else 1.0
        )
    if test == "none" or crossed:
        return 1.0
    if test == "label-permutation":
        orders = math.factorial(min(clusters[0], 20))
        return 1 / min(orders, options.resamples + 1)
    return compute_min_flip_p(clusters[0], options)


def _select_finest_default(entry: Statistic, crossed: bool, terms: int, options: Options) -> str:
    """Return the test with the smallest minimum p among the possible default tests."""
    if (
        options.equivalence_margin
        or crossed
        or options.null_value != entry.get_null_value(terms_sum_to_zero=terms > 1)
    ):
        return INVERSION
    if "sign-flip" in entry.tests and (terms == 1 or "korn-graubard" in entry.intervals):
        return "sign-flip"
    candidate = {1: "label-permutation", 2: "swap"}.get(terms, INVERSION)
    return candidate if candidate in entry.tests else INVERSION


def _check_method(statistic: str, kind: str, name: str, accepted: tuple[str, ...]) -> None:
    if name not in accepted:
        raise ValueError(f'{statistic} has no {kind} "{name}". Choose from: {", ".join(accepted)}.')


def _check_sample(statistic: str, sample: Sample) -> None:
    if not sample.values.size:
        raise ValueError(f"{statistic} needs at least one item.")
    for key in STATISTICS[statistic].required:
        if key not in sample.columns:
            raise ValueError(f'{statistic} needs "{key}".')
    for name, column in {"measure": sample.values, **sample.columns}.items():
        if not np.isfinite(column).all():
            raise ValueError(f'"{name}" holds a value that is not a finite number.')
