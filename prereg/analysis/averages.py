"""Average a source's rows within each item, with and without each level of a factor."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from harness.spec.layout import Level
from prereg.analysis.selection import SelectedRows
from stats.sample import Floats


@dataclass(frozen=True, eq=False)
class ItemSums:
    """One source's sums and row counts, as levels of `statistic_per` x items."""

    sums: Mapping[str, Floats]
    counts: Floats

    def compute_means(self) -> dict[str, Floats]:
        """Return each column's mean, which is 0 for an item without rows."""
        return {name: total / np.maximum(self.counts, 1) for name, total in self.sums.items()}

    def compute_means_without(self, by_level: ItemSums) -> dict[str, Floats]:
        """Return the means without each level of `by_level`, which has an added first axis.

        An item keeps its full mean if it has no row at another level.
        """
        remaining = self.counts - by_level.counts
        return {
            name: np.where(
                remaining > 0,
                (self.sums[name] - by_level.sums[name]) / np.maximum(remaining, 1),
                mean,
            )
            for name, mean in self.compute_means().items()
        }


@dataclass(frozen=True, eq=False)
class SourceRows:
    """One source's rows in all its runs.

    names:  the columns to average
    parts:  for each run and each level of `statistic_per`, that level's index and its rows
    shape:  the number of those levels, and of items
    """

    names: Sequence[str]
    parts: Sequence[tuple[int, SelectedRows]]
    shape: tuple[int, int]

    @classmethod
    def from_runs(
        cls,
        names: Sequence[str],
        runs: Sequence[SelectedRows],
        levels: Sequence[Mapping[str, Level]],
        item_count: int,
    ) -> SourceRows:
        """Split the rows of `runs` by the `levels` of `statistic_per`."""
        parts = [
            (index, rows.filter_rows({**level}) if level else rows)
            for (index, level), rows in product(enumerate(levels), runs)
        ]
        return cls(names, parts, (len(levels), item_count))

    def sum_rows(self, absolute: bool = False) -> ItemSums:
        """Return the sums of each item's rows, or of their `absolute` values."""
        sums, counts = {name: np.zeros(self.shape) for name in self.names}, np.zeros(self.shape)
        for index, rows in self.parts:
            counts[index, rows.indices] += rows.keep.sum(axis=1)
            for name, total in sums.items():
                values = np.abs(rows.values[name]) if absolute else rows.values[name]
                total[index, rows.indices] += values.sum(axis=1, where=rows.keep)
        return ItemSums(sums, counts)

    def list_levels(self, factor: str) -> list[Level]:
        """Return the levels of `factor` among the selected conditions."""
        levels = (level for _, rows in self.parts for level in _encode_levels(rows, factor)[0])
        return list(dict.fromkeys(levels))

    def sum_by_level(self, factor: str, levels: Sequence[Level]) -> ItemSums:
        """Return the sums of each item's rows at each of the `levels` of `factor`."""
        shape, level_indices = (len(levels), *self.shape), {v: i for i, v in enumerate(levels)}
        sums, counts = {name: np.zeros(shape) for name in self.names}, np.zeros(shape)
        for index, rows in self.parts:
            own_levels, codes = _encode_levels(rows, factor)
            if not own_levels or not level_indices.keys() >= set(own_levels):
                continue
            order = np.argsort(codes, kind="stable")
            starts = codes[order].searchsorted(np.arange(len(own_levels)))
            targets = np.array([level_indices[v] for v in own_levels])[:, None], index, rows.indices
            keep = rows.keep[:, order]
            counts[targets] += np.add.reduceat(keep, starts, axis=1, dtype=np.int64).T
            for name, total in sums.items():
                values = np.where(keep, rows.values[name][:, order], 0.0)
                total[targets] += np.add.reduceat(values, starts, axis=1).T
        return ItemSums(sums, counts)


def merge_ties(means: Floats, tolerances: Floats) -> Floats:
    """Return `means` with the values that differ by at most their `tolerances` made equal.

    Floating-point sums depend on their order, so equal averages can differ in the last digit.
    """
    order = np.argsort(means, axis=None)
    values, errors = means.ravel()[order], tolerances.ravel()[order]
    is_first = np.append(True, np.diff(values) > errors[1:] + errors[:-1])
    merged = np.empty(means.size)
    merged[order] = values[is_first][np.cumsum(is_first) - 1]
    return merged.reshape(means.shape)


def _encode_levels(
    rows: SelectedRows, factor: str
) -> tuple[list[Level], np.typing.NDArray[np.intp]]:
    """Return the levels of `factor` in `rows`, and each condition's index into them."""
    grid, zeros = rows.stage.grid, np.zeros(len(rows.conditions), np.intp)
    if factor == "run":
        return [rows.run] if len(zeros) else [], zeros
    if factor not in grid.factors:
        return [], zeros
    used, codes = np.unique(grid.codes[factor][rows.conditions], return_inverse=True)
    return [grid.factors[factor][code] for code in used], codes
