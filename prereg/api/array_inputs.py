"""Validate the arguments of the array statistics, and convert them to a sample and options."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from itertools import product
from typing import Any, TypedDict

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
lazy from jsonschema import Draft202012Validator

from harness.errors import InputError
from prereg.analysis.samples import MEANS
from prereg.api.array_averages import average_levels
from stats import catalog
from stats.sample import (
    UNBOUNDED,
    Alternative,
    Floats,
    Ints,
    Options,
    RandomFactor,
    Range,
    Result,
    Sample,
)

_COLUMN_LISTS = ("predictors", "baseline")


class Keys(TypedDict, total=False):
    """The arguments that every statistic takes. They mean what a plan's keys of that name do.

    minus:        a second set of values, whose statistic is subtracted, paired on the item
    group:        0 or 1 for each item: a mean or proportion of group 1 minus that of group 0
    clusters:     each item's cluster; by default every item is its own
    crossed:      a second clustering, crossed with the first
    average_over: the name of a factor, such as "seed". The values are then levels x items.
    fixed:        the levels of that factor are not a random sample
    value_range:  the minimum and maximum that a value can take, as in a plan's `ranges`
    """

    minus: ArrayLike
    group: ArrayLike
    clusters: ArrayLike
    crossed: ArrayLike
    average_over: str
    fixed: bool
    value_range: tuple[float | None, float | None]
    null_value: float
    equivalence_margin: float
    alternative: Alternative
    alpha: float
    resamples: int
    seed: int
    interval: str
    test: str


def evaluate_arrays(
    statistic: str,
    values: ArrayLike,
    keys: Keys,
    parameters: Mapping[str, Any] | None = None,
    **columns: ArrayLike,
) -> Result:
    """Return the result of `statistic` for `values`, with its `parameters` and `columns`.

    Raises:
        InputError: an array or a setting is invalid.
        TypeError: `keys` has an unknown argument.
    """
    if unknown := keys.keys() - Keys.__annotations__:
        raise TypeError(f"{statistic}() takes no argument {min(unknown)!r}")
    sample = _build_sample(statistic, values, keys, columns)
    if "group" in keys:
        require_aligned([values, keys["group"]])
        sample = _split_groups(statistic, sample, to_numbers("group", keys["group"]))
    sample = replace(sample, parameters=_validate_parameters(statistic, parameters or {}))
    try:
        return catalog.evaluate(statistic, [sample], _build_options(statistic, keys))[0]
    except ValueError as error:
        raise InputError(str(error)) from None


def require_aligned(arrays: Iterable[object]) -> None:
    """Raise InputError if two Series in `arrays` have the same labels in different orders.

    Values pair by position, where a reader of pandas code would expect them to pair by label.
    """
    indexes = [array.index for array in arrays if isinstance(array, pd.Series)]
    for first, index in product(indexes[:1], indexes[1:]):
        if len(index) == len(first) and not index.equals(first) and index.isin(first).all():
            raise InputError(
                "The Series have the same labels in different orders. Align them first."
            )


def to_numbers(name: str, values: ArrayLike, allow_missing: bool = False) -> Floats:
    """Return `values`, the argument `name`, as finite numbers or, with `allow_missing`, NaN."""
    try:
        numbers = np.ma.filled(np.ma.asarray(values).astype(np.float64), np.nan)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be numbers: {error}.") from None
    is_invalid = np.isinf(numbers) if allow_missing else ~np.isfinite(numbers)
    if is_invalid.any():
        index = np.argwhere(np.atleast_1d(is_invalid))[0, -1]
        raise InputError(f"{name} has no finite value at position {index}. Drop or fill that item.")
    return np.asarray(numbers)


def encode_labels(name: str, labels: ArrayLike) -> Ints:
    """Code `labels`, the argument `name`, by the rank of their text, as a plan does."""
    codes, distinct = pd.factorize(np.asarray(labels, dtype=object).ravel())
    if (codes < 0).any():
        raise InputError(f"{name} has no value at position {codes.argmin()}. Fill it in.")
    ranks = np.argsort(np.argsort(np.asarray(distinct, dtype=str)))
    return np.asarray(ranks[codes], dtype=np.int64)


def encode_categories(values: ArrayLike, other: ArrayLike, keys: Keys) -> tuple[Ints, Ints, Keys]:
    """Return `values`, `other` and `keys`, with the categories in them coded on one scale."""
    if "average_over" in keys:
        raise InputError(
            "`average_over` averages each item's values, and categories have no average. Pass one "
            "category for each item, or use a plan with `statistic_per`."
        )
    arrays = [values, other, *([keys["minus"]] if "minus" in keys else [])]
    require_aligned([*arrays, keys.get("clusters"), keys.get("crossed")])
    joined = np.concatenate([np.asarray(array, dtype=object).ravel() for array in arrays])
    ends = np.cumsum([np.size(array) for array in arrays])
    first, second, *minus = np.split(encode_labels("a category", joined), ends[:-1])
    return first, second, {**keys, "minus": minus[0]} if minus else keys


def _build_sample(
    statistic: str, values: ArrayLike, keys: Keys, columns: Mapping[str, ArrayLike]
) -> Sample:
    terms = {"values": values} | ({"minus": keys["minus"]} if "minus" in keys else {})
    require_aligned([*terms.values(), *columns.values(), keys.get("clusters"), keys.get("crossed")])
    arrays = {name: to_numbers(name, array) for name, array in (terms | dict(columns)).items()}
    names = (*terms, "over", "corrected_by")
    measured = np.concatenate([arrays[name].ravel() for name in names if name in arrays])
    factors: tuple[RandomFactor, ...] = ()
    if "average_over" in keys:
        is_ranked = statistic not in (*MEANS, "ratio")
        by_level = {name: arrays[name] for name in terms}
        means, factors = average_levels(by_level, keys["average_over"], is_ranked)
        arrays |= means
    item_count = arrays["values"].size
    margins = {"clusters": encode_labels("clusters", keys.get("clusters", range(item_count)))}
    if "crossed" in keys:
        margins["crossed"] = encode_labels("crossed", keys["crossed"])
    for name, array in (arrays | margins).items():
        if array.shape[name in _COLUMN_LISTS :] != (item_count,):
            raise InputError(
                f"{name} has the shape {array.shape}, expected ({item_count},). Give one value for "
                "each item, and predictors as a list of such columns."
            )
    stacked = np.array([arrays.pop(name) for name in terms])[:, None]
    low, high = value_range = _validate_range(keys, measured)
    is_unit_range = all(0 <= end <= 1 for end in (low, high) if math.isfinite(end))
    return Sample(
        stacked,
        np.array(list(margins.values())),
        (1.0, -1.0)[: len(terms)],
        {
            name: np.broadcast_to(array[..., None, None, :], array.shape[:-1] + stacked.shape)
            for name, array in arrays.items()
        },
        binary=is_unit_range and bool(np.isin(measured, (0, 1)).all()),
        value_range=value_range,
        random_factors=() if keys.get("fixed") else factors,
    )


def _split_groups(statistic: str, sample: Sample, group: Floats) -> Sample:
    """Return `sample` for the items whose `group` is 1, minus the same for the other items."""
    if statistic not in MEANS:
        raise InputError(f"`group` applies only to mean and proportion, got {statistic}.")
    if group.shape != sample.values.shape[-1:] or np.unique(group).tolist() != [0, 1]:
        raise InputError("`group` must be 0 or 1 for each item, and contain both.")
    term_count = len(sample.weights)
    factors = tuple(
        replace(
            factor,
            terms=(*factor.terms, *(term + term_count for term in factor.terms)),
            values=np.tile(np.asarray(factor.values), (1, 2, 1, 1)),
        )
        for factor in sample.random_factors
    )
    return replace(
        sample,
        values=np.tile(sample.values, (2, 1, 1)),
        weights=(*sample.weights, *(-weight for weight in sample.weights)),
        membership=np.repeat([group == 1, group == 0], term_count, axis=0)[:, None],
        random_factors=factors,
    )


def _validate_range(keys: Keys, values: Floats) -> Range:
    if "value_range" not in keys:
        return UNBOUNDED
    minimum, maximum = keys["value_range"]
    low = -math.inf if minimum is None else float(minimum)
    high = math.inf if maximum is None else float(maximum)
    if not low < high:
        raise InputError(f"`value_range` must be (minimum, maximum), got ({low:g}, {high:g}).")
    if (outside := values[(values < low) | (values > high)]).size:
        raise InputError(f"A value is {outside[0]:g}, outside `value_range` ({low:g}, {high:g}).")
    return low, high


def _validate_parameters(statistic: str, arguments: Mapping[str, Any]) -> dict[str, float | str]:
    entry = catalog.STATISTICS[statistic]
    parameters = entry.select_parameters(arguments)
    for name, value in parameters.items():
        for error in Draft202012Validator(entry.parameters[name]).iter_errors(value):
            raise InputError(f"`{name}` is invalid: {error.message}.")
    return parameters


def _build_options(statistic: str, keys: Keys) -> Options:
    names = {field.name for field in fields(Options)}
    settings: dict[str, Any] = {name: value for name, value in keys.items() if name in names}
    settings.setdefault("null_value", catalog.STATISTICS[statistic].get_null_value("minus" in keys))
    options = Options(**settings)
    margin = options.equivalence_margin
    for name, is_valid, expected in (
        (
            "alternative",
            options.alternative in ("two-sided", "greater", "less"),
            "two-sided, greater or less",
        ),
        ("alpha", 0 < options.alpha <= 0.5, "above 0 and at most 0.5"),
        ("resamples", 100 <= options.resamples <= 1_000_000, "from 100 to 1,000,000"),
        ("seed", options.seed >= 0, "at least 0"),
        ("null_value", math.isfinite(options.null_value), "a finite number"),
        ("equivalence_margin", margin is None or 0 < margin < math.inf, "above 0"),
    ):
        if not is_valid:
            raise InputError(f"`{name}` must be {expected}, got {getattr(options, name)!r}.")
    return options
