"""The operations of `derive`: elementwise transforms, and reductions over one factor.

A missing input gives a missing result, so the test's `missing` policy decides what happens to it.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa

from harness.errors import InputError, suggest_name
from harness.spec.layout import Grid, Indices, Level, StageLayout
from prereg import readers
from prereg.study.locks import Derivation, Operation
from stats.sample import Floats

type Limits = tuple[float | None, float | None]

COUNTING_OPERATIONS: tuple[Operation, ...] = ("pass_at", "at_least")


def transform_values(derivation: Derivation, values: Floats, labels: Sequence[str] = ()) -> Floats:
    """Apply `derivation`, a `log` or a `map`, to `values`. An invalid input gives NaN.

    labels: for a measure that is stored as label indices, the label of each index
    """
    if derivation.operation == "log":
        return np.log(np.where(values > 0, values, np.nan))
    keys = range(len(labels)) if labels else parse_labels(derivation.values)
    outputs = [derivation.values.get(label, np.nan) for label in labels or derivation.values]
    result = np.full(values.shape, np.nan)
    for key, output in zip(keys, outputs, strict=True):
        result[values == key] = output
    return result


def parse_labels(labels: Iterable[str]) -> list[Level]:
    """Return `labels`, the keys of a `map`, with each number or truth value parsed."""

    def parse_label(label: str) -> Level:
        with suppress(InputError):
            return float(readers.to_numbers(pa.array([label]), str, label)[0])
        return label

    return [parse_label(label) for label in labels]


def has_text_labels(derivation: Derivation) -> bool:
    """Return whether `derivation` is a `map` with a key that is not a number."""
    return any(isinstance(label, str) for label in parse_labels(derivation.values))


def reduce_stage(derivation: Derivation, stage: StageLayout) -> StageLayout:
    """Return the layout of `stage` without the factor that `derivation` reduces over.

    Raises:
        InputError: `stage` lacks the factor, or has fewer levels of it than the operation counts.
    """
    factor, factors = str(derivation.over), stage.grid.factors
    if factor not in factors:
        raise InputError(
            f'`over` must name a factor of "{derivation.measure}", got "{factor}". '
            f"{suggest_name(factor, factors)}"
        )
    blocks: dict[tuple[tuple[str, tuple[Level, ...]], ...], None] = {}
    for block in stage.grid.blocks:
        blocks[tuple(pair for pair in block.items() if pair[0] != factor)] = None
    reduced = replace(stage, grid=Grid(tuple(map(dict, blocks))))
    if reduced.grid.get_validation_error():
        raise InputError(f'the levels of "{factor}" do not repeat the same conditions.')
    level_count = int(np.bincount(_group_conditions(stage, reduced)).min())
    if (derivation.count or 0) > level_count:
        raise InputError(
            f'{derivation.operation} is {derivation.count}, but "{factor}" has only {level_count} '
            "levels. Lower it, or add levels."
        )
    return reduced


def reduce_values(
    derivation: Derivation, values: Floats, stage: StageLayout, reduced: StageLayout
) -> Floats:
    """Reduce `values`, items x conditions of `stage`, to items x conditions of `reduced`."""
    if derivation.operation in COUNTING_OPERATIONS:
        values = np.where((values == 0) | (values == 1), values, np.nan)
    groups = _group_conditions(stage, reduced)
    order, sizes = np.argsort(groups, kind="stable"), np.bincount(groups)
    starts = np.cumsum(sizes) - sizes
    result = np.empty((len(values), len(sizes)))
    for size in np.unique(sizes):
        selected = sizes == size
        repeats = values[:, order[starts[selected, None] + np.arange(size)]]
        is_missing = np.isnan(repeats).any(axis=-1)
        reduction = _REDUCTIONS[derivation.operation](np.nan_to_num(repeats), derivation.count or 0)
        result[:, selected] = np.where(is_missing, np.nan, reduction)
    return result


def infer_range(derivation: Derivation, input_range: Limits) -> Limits:
    """Return the range of `derivation`'s result, given the declared `input_range` of its input."""
    if derivation.operation in COUNTING_OPERATIONS:
        return 0.0, 1.0
    if derivation.operation == "map":
        return min(derivation.values.values()), max(derivation.values.values())
    if derivation.operation == "log":
        low, high = (math.log(end) if end and end > 0 else None for end in input_range)
        # NumPy's logarithm of an endpoint can differ from `math.log` in the last digit.
        return low and low - 2 * math.ulp(low), high and high + 2 * math.ulp(high)
    return input_range


def _group_conditions(stage: StageLayout, reduced: StageLayout) -> Indices:
    codes = {name: stage.grid.codes[name] for name in reduced.grid.factors}
    return reduced.grid.find(codes, stage.grid.size)


def _estimate_pass_at(repeats: Floats, k: int) -> Floats:
    """Return the unbiased pass@k of Chen et al. (2021): 1 - C(n - c, k) / C(n, k)."""
    n = repeats.shape[-1]
    by_count = np.array([1 - math.comb(n - c, k) / math.comb(n, k) for c in range(n + 1)])
    return np.asarray(by_count[repeats.sum(axis=-1).astype(np.int64)])


def _compute_mean(repeats: Floats, _: int) -> Floats:
    """Return the mean, which rounding must not move outside the range of `repeats`."""
    return np.asarray(np.clip(repeats.mean(axis=-1), repeats.min(axis=-1), repeats.max(axis=-1)))


def _find_majority(repeats: Floats, _: int) -> Floats:
    """Return the most frequent value. Of tied values, the one at the earliest level is chosen."""
    counts = [(repeats == repeats[..., [index]]).sum(axis=-1) for index in range(repeats.shape[-1])]
    return np.take_along_axis(repeats, np.argmax(counts, axis=0)[..., None], axis=-1)[..., 0]


_REDUCTIONS: Mapping[str, Callable[[Floats, int], Floats]] = {
    "pass_at": _estimate_pass_at,
    "at_least": lambda repeats, k: (repeats.sum(axis=-1) >= k).astype(np.float64),
    "max": lambda repeats, _: repeats.max(axis=-1),
    "min": lambda repeats, _: repeats.min(axis=-1),
    "mean": _compute_mean,
    "median": lambda repeats, _: np.median(repeats, axis=-1),
    "majority": _find_majority,
}
