"""Ranks and resample layout for rank statistics, which sort once and vectorize over resamples."""

import numpy as np
from numpy.typing import NDArray

from stats.resampling.rng import Counts, compile_kernel
from stats.sample import Floats

type Lanes = NDArray[np.uint8]
"""Units x resamples: counts laid out so that one instruction serves many resamples."""


def compute_centered_ranks(values: Floats) -> Floats:
    """Return the ranks of `values` along the last axis, minus their mean. Ties are averaged."""
    rows = []
    for row in values.reshape(-1, values.shape[-1]):
        _, group, tie_counts = np.unique(row, return_inverse=True, return_counts=True)
        rows.append((np.cumsum(tie_counts) - (tie_counts + len(row)) / 2)[group])
    return np.array(rows).reshape(values.shape)


def to_lanes(counts: Counts) -> Lanes:
    """Return the transpose of `counts`, contiguous along the resamples."""
    if counts.T.flags.c_contiguous:
        return counts.T
    out = np.empty(counts.shape[::-1], np.uint8)
    _transpose(counts, out)
    return out


@compile_kernel
def _transpose(counts: Counts, out: Lanes) -> None:
    resample_count, unit_count = counts.shape
    blocked_count = resample_count - resample_count % 8
    for start_index in range(0, blocked_count, 8):
        for unit in range(unit_count):
            for offset in range(8):
                out[unit, np.uint64(start_index + offset)] = counts[
                    np.uint64(start_index + offset), unit
                ]
    for resample in range(blocked_count, resample_count):
        for unit in range(unit_count):
            out[unit, resample] = counts[resample, unit]
