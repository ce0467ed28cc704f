"""Spearman's correlation: Pearson's correlation of the ranks, which each resample recomputes."""

import math
from collections.abc import Sequence

import numpy as np

from stats.estimators.ranks import Lanes, compute_centered_ranks, to_lanes
from stats.inference import InferenceMethods
from stats.resampling.bootstrap import MAX_RESAMPLED_CLUSTERS
from stats.resampling.clusters import ClusterDesign, Weighted
from stats.resampling.estimator import Estimator, flatten_series
from stats.resampling.permutations import build_label_tests, build_product_test, build_swap_test
from stats.resampling.rng import Counts, compile_kernel
from stats.sample import Floats, Ints, Options, Sample


def build_methods(samples: Sequence[Sample], options: Options) -> list[InferenceMethods]:
    """Return the inference methods of each of the `samples`."""
    return [_build_cell_methods(sample, options) for sample in samples]


def _build_cell_methods(sample: Sample, options: Options) -> InferenceMethods:
    design = ClusterDesign(sample.clusters)
    rho = Estimator(sample, design, options, _build_series(sample, design))
    x, y = _normalize_ranks(sample.values), _normalize_ranks(sample.columns["against"])
    tests, weaker_tests = build_label_tests(rho, 0.0, build_product_test(rho, x, y))
    intervals = rho.intervals
    if min(design.sizes) > MAX_RESAMPLED_CLUSTERS:
        # The correlation is then linear in its clusters, and the percentiles would add only time.
        intervals["bootstrap-t"] = rho.compute_linear_interval
    return InferenceMethods(
        rho.estimate,
        intervals,
        {"swap": build_swap_test(rho, _build_series, compute_centered_ranks), **tests},
        rho.compute_limits(-1.0, 1.0),
        weaker_tests,
        "one of the two columns is constant",
        influence=rho.get_influence,
    )


def _normalize_ranks(column: Floats) -> Floats:
    ranks = compute_centered_ranks(flatten_series(column))
    scaled: Floats = ranks / np.sqrt(np.maximum((ranks**2).sum(axis=1, keepdims=True), 0.25))
    return scaled


def _build_series(sample: Sample, design: ClusterDesign) -> Weighted:
    xs = [_sort_items(row, design) for row in flatten_series(sample.values)]
    ys = [_sort_items(row, design) for row in flatten_series(sample.columns["against"])]

    def compute_correlations(counts: Counts) -> Floats:
        weights, out = to_lanes(counts), np.empty((len(xs), len(counts)))
        for x, y, row in zip(xs, ys, out, strict=True):
            _compute_correlations(weights, x, y, row)
        return out

    return compute_correlations


def _sort_items(values: Floats, design: ClusterDesign) -> Ints:
    """Return, in the order of `values`: each item, its unit, and whether it ends a tie group."""
    order = np.argsort(values, kind="stable")
    return np.array([order, design.unit[order], np.append(np.diff(values[order]) != 0, True)])


@compile_kernel
def _compute_correlations(weights: Lanes, x: Ints, y: Ints, out: Floats) -> None:
    """Fill `out`. A centered rank is the weight below the item's ties minus that above them."""
    item_count = x.shape[1]
    lane_count = min(len(out), 256 if item_count < 2000 else 64)  # resamples per pass
    sizes, item_groups = np.zeros(len(weights), np.int64), np.empty(item_count, np.int64)
    group_count = 0
    for index in range(item_count):
        sizes[y[1, index]] += 1
        item_groups[y[0, index]] = group_count
        group_count += y[2, index]
    y_ranks = np.empty((group_count, lane_count), np.int32)
    for start_index in range(0, len(out), lane_count):
        start, width = np.uint64(start_index), np.uint64(min(lane_count, len(out) - start_index))
        total = np.zeros(lane_count, np.int32)
        for unit in range(len(sizes)):
            for lane in range(width):
                total[lane] += sizes[unit] * weights[unit, start + lane]
        below, tied = -total, np.zeros(lane_count, np.int32)
        xy, xx, yy, products = (
            np.zeros(lane_count),
            np.zeros(lane_count),
            np.zeros(lane_count),
            np.zeros(lane_count),
        )
        for index in range(item_count):
            unit, group = y[1, index], item_groups[y[0, index]]
            if not y[2, index]:
                for lane in range(width):
                    tied[lane] += weights[unit, start + lane]
                continue
            for lane in range(width):
                weight = np.int32(tied[lane] + weights[unit, start + lane])
                rank = np.int32(below[lane] + weight)
                y_ranks[group, lane], below[lane], tied[lane] = rank, rank + weight, 0
                yy[lane] += float(weight) * float(rank) * float(rank)
        below = -total
        for index in range(item_count):
            unit, group = x[1, index], item_groups[x[0, index]]
            if not x[2, index]:
                for lane in range(width):
                    tied[lane] += weights[unit, start + lane]
                    products[lane] += float(weights[unit, start + lane]) * y_ranks[group, lane]
                continue
            for lane in range(width):
                count = np.int32(weights[unit, start + lane])
                weight = np.int32(tied[lane] + count)
                rank = np.int32(below[lane] + weight)
                xy[lane] += float(rank) * (products[lane] + float(count) * y_ranks[group, lane])
                xx[lane] += float(weight) * float(rank) * float(rank)
                below[lane], tied[lane], products[lane] = rank + weight, 0, 0.0
        for lane in range(width):
            out[start + lane] = xy[lane] / math.sqrt(xx[lane] * yy[lane])
