"""Sums over resampled and over flipped clusters, for many columns at once."""

from collections.abc import Callable
from functools import partial

import numpy as np

from stats.inference import count_flips, should_enumerate_flips
from stats.resampling.rng import (
    Counts,
    compile_kernel,
    derive_stream_key,
    generate_sign_bits,
    map_tiles,
)
from stats.sample import Floats, Options

_BLOCK = 6
_FLIP_TILE = 5000


def build_counted_sums(columns: Floats) -> Callable[[Counts], Floats]:
    """Return the function from counts to `columns @ counts.T`, for `columns` x units.

    Each column is first rounded to a grid, near its 12th digit, on which these sums are exact.
    They can then be added in any order, on any processor, without changing a bit.
    """
    width, unit_count = columns.shape
    _, exponents = np.frexp(np.abs(columns).max(axis=1, keepdims=True))
    shift = 50 - unit_count.bit_length() - exponents
    padded = np.zeros((width + -width % _BLOCK, unit_count))
    padded[:width] = np.ldexp(np.rint(np.ldexp(columns, shift)), -shift)

    def compute_sums(counts: Counts) -> Floats:
        out = np.empty((len(padded), len(counts)))
        _multiply(padded, np.ascontiguousarray(counts), out)
        return out[:width]

    return compute_sums


@partial(compile_kernel, fastmath=True)
def _multiply(columns: Floats, counts: Counts, out: Floats) -> None:
    """Multiply six columns by two resamples at a time, so that the sums stay in registers."""
    for j in range(0, len(columns), _BLOCK):
        for a in range(0, len(counts), 2):
            b = min(a + 1, len(counts) - 1)
            ua = va = wa = xa = ya = za = ub = vb = wb = xb = yb = zb = 0.0
            for i in range(counts.shape[1]):
                na, nb = float(np.int32(counts[a, i])), float(np.int32(counts[b, i]))
                ua, ub = ua + na * columns[j, i], ub + nb * columns[j, i]
                va, vb = va + na * columns[j + 1, i], vb + nb * columns[j + 1, i]
                wa, wb = wa + na * columns[j + 2, i], wb + nb * columns[j + 2, i]
                xa, xb = xa + na * columns[j + 3, i], xb + nb * columns[j + 3, i]
                ya, yb = ya + na * columns[j + 4, i], yb + nb * columns[j + 4, i]
                za, zb = za + na * columns[j + 5, i], zb + nb * columns[j + 5, i]
            out[j, a], out[j + 1, a], out[j + 2, a] = ua, va, wa
            out[j, b], out[j + 1, b], out[j + 2, b] = ub, vb, wb
            out[j + 3, a], out[j + 4, a], out[j + 5, a] = xa, ya, za
            out[j + 3, b], out[j + 4, b], out[j + 5, b] = xb, yb, zb


def count_extreme_flips(columns: Floats, tolerances: Floats, options: Options) -> Floats:
    """Count, for each of the `columns` of cluster sums, the sign patterns with as extreme a sum."""
    width, cluster_count = columns.shape
    enumerated = should_enumerate_flips(cluster_count, options)
    key = derive_stream_key(options.seed, "signs", cluster_count)
    rows = np.zeros((cluster_count + -cluster_count % 64, width))
    rows[:cluster_count] = columns.T

    def compute_totals(start_index: int, count: int, enumerated: bool) -> Floats:
        out = np.zeros((count, width))
        _flip(rows, key, start_index, enumerated, np.empty((8 * 256, width)), out)
        return out

    # Pattern 0 flips nothing. Summing it the same way gives it the same rounding as its ties.
    observed = compute_totals(0, 1, True)

    def count_tile(start_index: int, count: int) -> Floats:
        draws = compute_totals(start_index, count, enumerated)
        return count_extreme(draws, observed, tolerances, options)[:, None]

    extreme: Floats = map_tiles(count_tile, count_flips(cluster_count, options), _FLIP_TILE).sum(
        axis=1
    )
    return extreme


def count_extreme(
    draws: Floats, observed: Floats, tolerance: Floats | float, options: Options
) -> Floats:
    """Count, for each column, the `draws` that are at least as extreme as `observed`, or NaN."""
    up, down = {"two-sided": (1.0, -1.0), "greater": (1.0, 1.0), "less": (-1.0, -1.0)}[
        options.alternative
    ]
    bounds = np.ravel(np.maximum(up * observed, down * observed) - tolerance)
    extreme = np.zeros(len(bounds))
    _count_beyond(draws.reshape(len(draws), -1), up, down, bounds, extreme)
    return extreme


@compile_kernel
def _count_beyond(draws: Floats, up: float, down: float, bounds: Floats, extreme: Floats) -> None:
    for row in range(len(draws)):
        for i in range(len(bounds)):
            is_less_extreme = (up * draws[row, i] < bounds[i]) & (down * draws[row, i] < bounds[i])
            extreme[i] += 0.0 if is_less_extreme else 1.0


@compile_kernel
def _flip(
    rows: Floats, key: np.uint64, start_index: int, enumerated: bool, table: Floats, out: Floats
) -> None:
    """Tabulate the 256 signed sums of each 8 clusters, so that a random byte adds all 8."""
    width = rows.shape[1]
    for index in range(len(rows) // 64):
        for byte in range(8):
            for column in range(width):
                table[256 * byte, column] = 0.0
            for bit in range(8):
                row = 64 * index + 8 * byte + bit
                for pattern in range(256 * byte, 256 * byte + (1 << bit)):
                    for column in range(width):
                        table[pattern + (1 << bit), column] = (
                            table[pattern, column] - rows[row, column]
                        )
                    for column in range(width):
                        table[pattern, column] += rows[row, column]
        for flip in range(len(out)):
            s = np.int64(generate_sign_bits(key, start_index + flip, index, enumerated))
            a, b, c, d = s & 255, 256 + (s >> 8 & 255), 512 + (s >> 16 & 255), 768 + (s >> 24 & 255)
            e, f = 1024 + (s >> 32 & 255), 1280 + (s >> 40 & 255)
            g, h = 1536 + (s >> 48 & 255), 1792 + (s >> 56 & 255)
            for i in range(width):
                low = (table[a, i] + table[b, i]) + (table[c, i] + table[d, i])
                out[flip, i] += low + ((table[e, i] + table[f, i]) + (table[g, i] + table[h, i]))
