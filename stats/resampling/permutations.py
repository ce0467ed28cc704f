"""Tests that swap two terms, or shuffle labels, a whole cluster at a time."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from stats.inference import (
    PValue,
    compute_flip_p,
    compute_permutation_p,
    count_flips,
    should_enumerate_flips,
)
from stats.resampling.clusters import ClusterDesign, Weighted
from stats.resampling.estimator import Estimator, combine_series
from stats.resampling.rng import (
    Counts,
    Orders,
    choose_tile_size,
    compile_kernel,
    derive_stream_key,
    draw_orders,
    draw_signs,
    map_tiles,
)
from stats.resampling.sum_kernels import count_extreme
from stats.sample import Floats, Ints, Options, Sample

type Test = Callable[[], PValue]

_TIE_TOLERANCE = 1e-12  # every statistic here is at most of order 1


def build_swap_test(
    estimator: Estimator,
    series: Callable[[Sample, ClusterDesign], Weighted],
    rescale: Callable[[Floats], Floats],
) -> Test | None:
    """Return the test that swaps a paired difference's terms by cluster, or None if invalid.

    rescale: puts the terms on one scale, without which a change of units would be significant
    """
    sample, design, options = estimator.sample, estimator.design, estimator.options
    is_paired = len(sample.weights) == 2 and sample.weights[0] == -sample.weights[1]
    if not is_paired or design.crossed or options.null_value != 0:
        return None

    def run_test() -> PValue:
        cluster_count = design.units
        # Both terms become one, with twice the clusters. A side is then a choice of half of them.
        stacked = Sample(
            np.concatenate(rescale(sample.values), axis=-1)[None],
            np.hstack([sample.clusters, sample.clusters + cluster_count]),
            columns={
                key: np.concatenate(rescale(column) if key == "against" else column, axis=-1)[None]
                for key, column in sample.columns.items()
            },
        )
        compute_side = series(stacked, ClusterDesign(stacked.clusters))
        key = derive_stream_key(options.seed, "signs", cluster_count)
        enumerated = should_enumerate_flips(cluster_count, options)

        def compute_differences(
            start_index: int, count: int, enumerated: bool = enumerated
        ) -> Floats:
            swapped = np.empty((cluster_count, count), np.uint8)
            draw_signs(key, start_index, enumerated, swapped)
            unswapped: Counts = swapped ^ np.uint8(1)
            differences_by_series = compute_side(np.vstack([unswapped, swapped]).T) - compute_side(
                np.vstack([swapped, unswapped]).T
            )
            return combine_series(differences_by_series, (math.copysign(1, sample.weights[0]),))

        draws = map_tiles(
            compute_differences,
            count_flips(cluster_count, options),
            choose_tile_size(cluster_count),
        )
        (extreme,) = count_extreme(draws, compute_differences(0, 1, True), _TIE_TOLERANCE, options)
        return compute_flip_p(int(extreme), cluster_count, options)

    return run_test


def build_label_tests(
    estimator: Estimator, chance: float, test: Test | None
) -> tuple[dict[str, Test | None], dict[str, Test | None]]:
    """Return the default tests and the weaker tests, one of which has the permutation `test`.

    It tests one term against `chance`. With unequal clusters it also rejects when their size
    correlates with the label, so there it is not a default.
    """
    design = estimator.design
    is_single = estimator.sample.weights == (1.0,) and estimator.options.null_value == chance
    tests = {"label-permutation": test if is_single and not design.crossed else None}
    return (tests, {}) if np.ptp(np.bincount(design.unit)) == 0 else ({}, tests)


def build_product_test(estimator: Estimator, left: Floats, right: Floats) -> Test | None:
    """Return the permutation test of chance + sum(`left` * `right`), whose rows are centered.

    The one that is constant within each cluster is shuffled. If neither is, returns None.
    """
    design = estimator.design
    for shuffled, fixed in (right, left), (left, right):
        labels = design.get_unit_values(shuffled)
        if labels is not None:
            sums = design.sum_by_unit(fixed)
            statistic = partial(_compute_shuffled_products, sums, labels)
            return partial(run_shuffle_test, statistic, labels, estimator.options)
    return None


def run_shuffle_test(
    statistic: Callable[[Orders], Floats], labels: Floats, options: Options
) -> PValue:
    """Permute the columns of `labels` between clusters, exhaustively or by sampling."""
    cluster_count = labels.shape[1]
    observed = statistic(np.arange(cluster_count, dtype=np.uint32)[None])
    _, label_indices, repeats = np.unique(labels, axis=1, return_index=True, return_counts=True)
    log_arrangement_count = math.lgamma(cluster_count + 1) - sum(
        map(math.lgamma, (repeats + 1).tolist())
    )
    enumerated = log_arrangement_count < math.log(options.resamples + 0.5)
    if enumerated:
        by_frequency, order = np.argsort(repeats, kind="stable"), np.empty(cluster_count, np.uint32)
        arrangements = _iter_arrangements(
            np.arange(cluster_count), label_indices[by_frequency], repeats[by_frequency], order
        )
        tiles = iter(
            lambda: list(itertools.islice(arrangements, choose_tile_size(cluster_count))), []
        )
        draws = np.concatenate([statistic(np.array(tile)) for tile in tiles])
    else:
        key = derive_stream_key(options.seed, "orders", cluster_count)

        def sample_tile(start_index: int, count: int) -> Floats:
            orders = np.empty((count, cluster_count), np.uint32)
            draw_orders(key, start_index, orders)
            return statistic(orders)

        draws = map_tiles(sample_tile, options.resamples, choose_tile_size(cluster_count))
    (extreme,) = count_extreme(draws, observed, _TIE_TOLERANCE, options)
    return compute_permutation_p(int(extreme), len(draws), enumerated)


def _iter_arrangements(
    indices: Ints, label_indices: Ints, repeats: Ints, order: Orders
) -> Iterator[Orders]:
    """Yield each way to fill `order[indices]` with `label_indices`, each used `repeats` times."""
    if len(label_indices) == 1:
        order[indices] = label_indices[0]
        yield order.copy()
        return
    for selected in itertools.combinations(range(len(indices)), int(repeats[0])):
        order[indices[list(selected)]] = label_indices[0]
        yield from _iter_arrangements(
            np.delete(indices, selected), label_indices[1:], repeats[1:], order
        )


def _compute_shuffled_products(sums: Floats, labels: Floats, orders: Orders) -> Floats:
    out = np.zeros(len(orders))
    _add_products(np.ascontiguousarray(sums), np.ascontiguousarray(labels), orders, out)
    return out


@compile_kernel
def _add_products(sums: Floats, labels: Floats, orders: Orders, out: Floats) -> None:
    """Accumulate four resamples at a time, so that the additions are independent."""
    last = len(orders) - 1
    for first in range(0, len(orders), 4):
        second, third, fourth = min(first + 1, last), min(first + 2, last), min(first + 3, last)
        a = b = c = d = 0.0
        for row in range(len(sums)):
            for cluster in range(sums.shape[1]):
                a += sums[row, cluster] * labels[row, orders[first, cluster]]
                b += sums[row, cluster] * labels[row, orders[second, cluster]]
                c += sums[row, cluster] * labels[row, orders[third, cluster]]
                d += sums[row, cluster] * labels[row, orders[fourth, cluster]]
        out[first], out[second], out[third], out[fourth] = a, b, c, d
