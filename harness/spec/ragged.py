"""Lists of variable-length integer lists, stored as two arrays."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

type IntArray = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Ragged:
    """List `i` is `values[offsets[i] : offsets[i + 1]]`."""

    values: IntArray
    offsets: IntArray

    @classmethod
    def from_lists(cls, lists: Iterable[Sequence[int] | NDArray[Any]]) -> Ragged:
        """Return the concatenation of `lists`, with their boundaries."""
        arrays = [np.asarray(values, np.int64) for values in lists]
        offsets = compute_offsets([len(array) for array in arrays])
        return cls(np.concatenate([np.empty(0, np.int64), *arrays]), offsets)

    @classmethod
    def from_ranges(cls, starts: IntArray, stops: IntArray) -> Ragged:
        """Return `range(starts[i], stops[i])` as list `i`."""
        offsets = compute_offsets(stops - starts)
        values = np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], stops - starts)
        return cls(values, offsets)

    @property
    def lengths(self) -> IntArray:
        return np.diff(self.offsets)

    @property
    def list_indices(self) -> IntArray:
        """Return the index of the list that holds each value."""
        return np.repeat(np.arange(len(self.offsets) - 1), self.lengths)

    def select_lists(self, indices: IntArray) -> Ragged:
        """Return the lists at `indices`, which may repeat."""
        ranges = select_ranges(self.offsets, indices)
        return Ragged(self.values[ranges.values], ranges.offsets)


def compute_offsets(lengths: ArrayLike) -> IntArray:
    """Return 0 and the cumulative sums of `lengths`."""
    return np.append(0, np.cumsum(lengths, dtype=np.int64))


def select_ranges(offsets: IntArray, indices: IntArray) -> Ragged:
    """Return `range(offsets[i], offsets[i + 1])` for each `i` of `indices`."""
    return Ragged.from_ranges(offsets[indices], offsets[indices + 1])
