"""A quantile of a measure over items, interpolated linearly as NumPy does by default."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from stats.estimators.ranks import Lanes, to_lanes
from stats.estimators.thresholds import bound_quantile, build_threshold_intervals
from stats.inference import Bounds, HalfWidths, InferenceMethods
from stats.resampling.clusters import ClusterDesign, Weighted, sum_by_code
from stats.resampling.estimator import Estimator, combine_series, flatten_series
from stats.resampling.rng import Counts, compile_kernel
from stats.sample import Floats, Ints, Options, Sample


def build_methods(samples: Sequence[Sample], options: Options) -> list[InferenceMethods]:
    """Return the methods of each of the `samples`."""
    return [_build_cell_methods(sample, options) for sample in samples]


def _build_cell_methods(sample: Sample, options: Options) -> InferenceMethods:
    level, series = float(sample.parameters["quantile"]), flatten_series(sample.values)
    design, quantiles = ClusterDesign(sample.clusters), np.quantile(series, level, axis=1)
    estimator = Estimator(sample, design, options, _build_series(series, level, design), quantiles)

    def build_half_widths() -> list[HalfWidths]:
        return [
            partial(_compute_half_widths, bound_quantile(values, level, design), quantile, sample)
            for values, quantile in zip(series, quantiles.tolist(), strict=True)
        ]

    return InferenceMethods(
        estimator.estimate,
        build_threshold_intervals(estimator, build_half_widths),
        limits=estimator.compute_limits(*sample.value_range),
        influence=lambda: combine_series(_compute_influence(series, level, design), sample.weights),
    )


def _compute_half_widths(
    bounds: Bounds, quantile: float, sample: Sample, tail: float
) -> tuple[float, float]:
    low, high = np.clip(bounds(tail), *((0, 1) if sample.binary else sample.value_range))
    return quantile - low, high - quantile


def _compute_influence(series: Floats, level: float, design: ClusterDesign) -> Floats:
    """Return each cluster's influence on the quantile at `level` of each of `series`."""
    item_count = series.shape[1]
    bandwidth = min(level, 1 - level) * item_count ** (-1 / 5)
    levels = level - bandwidth, level, level + bandwidth
    below, quantiles, above = np.quantile(series, levels, axis=1, keepdims=True)
    is_above = series > quantiles
    deviations = (is_above - is_above.mean(axis=1, keepdims=True)) / item_count
    return sum_by_code(design.clusters[0], deviations * (above - below) / (2 * bandwidth))


def _build_series(series: Floats, level: float, design: ClusterDesign) -> Weighted:
    orders = np.argsort(series, axis=1)
    sorted_values, sorted_units = np.take_along_axis(series, orders, 1), design.unit[orders]
    unit_sizes = np.bincount(design.unit).astype(np.int32)

    def compute_quantiles(counts: Counts) -> Floats:
        weights, out = to_lanes(counts), np.empty((len(series), len(counts)))
        for values, units, row in zip(sorted_values, sorted_units, out, strict=True):
            _select_quantile(weights, unit_sizes, units, values, level, row)
        return out

    return compute_quantiles


@compile_kernel
def _select_quantile(
    weights: Lanes,
    unit_sizes: NDArray[np.int32],
    units: Ints,
    values: Floats,
    level: float,
    out: Floats,
) -> None:
    """Count the sorted items that lie before the two ranks on either side of `level`."""
    width = weights.shape[1]
    totals = np.zeros(width, np.int32)
    for unit in range(len(unit_sizes)):
        for lane in range(width):
            totals[lane] += unit_sizes[unit] * np.int32(weights[unit, lane])
    positions = (totals - 1) * level
    # The weight that is still needed to pass the lower rank. The upper rank needs one more.
    remaining = np.floor(positions).astype(np.int32)
    lower, upper = np.zeros(width, np.int32), np.zeros(width, np.int32)
    for item in range(len(units)):
        unit = units[item]
        for lane in range(width):
            weight = np.int32(remaining[lane] - weights[unit, lane])
            remaining[lane] = weight
            lower[lane] += weight >= 0
            upper[lane] += weight >= -1
        if item % 64 == 0 and remaining.max() < -1:
            break
    for lane in range(width):
        below, above = values[lower[lane]], values[min(upper[lane], len(values) - 1)]
        quantile = below + (positions[lane] % 1) * (above - below)
        out[lane] = quantile if totals[lane] else np.nan
