"""The cluster structure of a sample, and the bootstrap and jackknife over it."""

from collections.abc import Callable

import numpy as np

from stats.resampling.rng import (
    Counts,
    choose_tile_size,
    derive_stream_key,
    draw_counts,
    draw_orders,
    map_tiles,
)
from stats.sample import Floats, Ints, Options

type Weighted = Callable[[Counts], Floats]
"""A statistic of the data with each unit repeated as counted. The last axis is the resample."""

_MAX_JACKKNIFE_GROUPS = 1000


class ClusterDesign:
    """Items grouped into units: the clusters, or for crossed margins their intersections.

    sizes:   the number of clusters in each margin
    unit:    each item's unit
    units:   the number of units
    margins: margins x units, each unit's cluster
    """

    def __init__(self, clusters: Ints) -> None:
        self.clusters = clusters
        self.sizes = tuple(int(margin.max()) + 1 for margin in clusters)
        self.crossed = len(clusters) > 1
        if self.crossed:
            intersections, self.unit = np.unique(
                np.ravel_multi_index(tuple(clusters), self.sizes), return_inverse=True
            )
            self.margins = np.array(np.unravel_index(intersections, self.sizes))
        else:
            self.unit, self.margins = clusters[0], np.arange(self.sizes[0])[None]
        self.units = self.margins.shape[1]

    def sum_by_unit(self, values: Floats) -> Floats:
        """Sum the last axis of `values` within each unit."""
        return sum_by_code(self.unit, values)

    def bootstrap(
        self, statistic: Weighted, options: Options, strata: Ints | None = None
    ) -> Floats:
        """Return `statistic` in each resample. Crossed margins are drawn independently.

        strata: for one margin, a code for each cluster; clusters are then drawn within codes
        """
        keys = [
            derive_stream_key(options.seed, "counts", margin, size)
            for margin, size in enumerate(self.sizes)
        ]

        def draw_tile(start_index: int, count: int) -> Counts:
            if strata is not None:
                counts = np.empty((count, self.units), np.uint8)
                for code in np.unique(strata):
                    members = np.flatnonzero(strata == code)
                    key = derive_stream_key(options.seed, "stratum", int(code), len(members))
                    counts[:, members] = _draw_cluster_counts(key, start_index, count, len(members))
                return counts
            margin_counts = [
                _draw_cluster_counts(key, start_index, count, size)
                for key, size in zip(keys, self.sizes, strict=True)
            ]
            if not self.crossed:
                return margin_counts[0]
            unit_counts = [
                counts.take(codes, axis=1)
                for counts, codes in zip(margin_counts, self.margins, strict=True)
            ]
            product: Counts = np.prod(unit_counts, axis=0, dtype=np.uint8)
            return product

        return self._evaluate_resamples(statistic, draw_tile, options.resamples)

    def run_jackknife(
        self, statistic: Weighted, codes: Ints, options: Options
    ) -> tuple[Floats, Floats]:
        """Return `statistic` without each cluster, and each cluster's share of the items.

        codes: each unit's cluster. More than 1,000 clusters are merged into random groups.
        """
        groups = assign_groups(int(codes.max()) + 1, _MAX_JACKKNIFE_GROUPS, options.seed)[codes]
        shares = np.bincount(groups[self.unit]) / len(self.unit)

        def build_tile(start_index: int, count: int) -> Counts:
            omitted = np.arange(start_index, start_index + count)[:, None]
            counts: Counts = (groups != omitted).view(np.uint8)
            return counts

        return self._evaluate_resamples(statistic, build_tile, len(shares)), shares

    def get_unit_values(self, values: Floats) -> Floats | None:
        """Return each unit's value on the last axis of `values`, or None if its items differ."""
        by_unit = np.empty((*values.shape[:-1], self.units))
        by_unit[..., self.unit] = values
        return by_unit if np.array_equal(by_unit[..., self.unit], values) else None

    def _evaluate_resamples(
        self, statistic: Weighted, build_tile: Callable[[int, int], Counts], resample_count: int
    ) -> Floats:
        """Evaluate one tile at a time, so that memory does not grow with resamples x items."""
        return map_tiles(
            lambda start_index, count: statistic(build_tile(start_index, count)),
            resample_count,
            choose_tile_size(self.units),
        )


def assign_groups(cluster_count: int, max_groups: int, seed: int) -> Ints:
    """Return each cluster's group: its own, or one of `max_groups` random groups of equal size."""
    if cluster_count <= max_groups:
        return np.arange(cluster_count)
    order = np.zeros((1, cluster_count), np.uint32)
    draw_orders(derive_stream_key(seed, "groups", 0, cluster_count), 0, order)
    return np.asarray(order[0] % max_groups, np.int64)


def renumber_clusters(clusters: Ints) -> Ints:
    """Return `clusters` (margins x items) with each margin coded from 0 without gaps."""
    return np.array([(np.cumsum(np.bincount(codes) > 0) - 1)[codes] for codes in clusters])


def sum_by_code(codes: Ints, values: Floats) -> Floats:
    """Sum the last axis of `values` within each of the `codes`."""
    rows = [np.bincount(codes, row) for row in values.reshape(-1, len(codes))]
    return np.array(rows, dtype=np.float64).reshape(*values.shape[:-1], -1)


def _draw_cluster_counts(
    key: np.uint64, start_index: int, resample_count: int, cluster_count: int
) -> Counts:
    counts = np.empty((resample_count, cluster_count), np.uint8)
    draw_counts(key, start_index, counts)
    return counts
