"""Counter-based random draws: each is a function of a key and of its resample's number.

So resamples can be drawn in any order, on any number of threads, and give the same digits.
The generator is SplitMix64, with a stream for each resample.
"""

import hashlib
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import cast

import numba
import numpy as np
from numpy.typing import NDArray

from stats.sample import Floats

type Counts = NDArray[np.uint8]
"""Resamples x units: how often each resample holds each unit."""

type Orders = NDArray[np.uint32]
"""Resamples x clusters: the index of the cluster whose labels each cluster receives."""

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_HALF = np.uint64(32)


def compile_kernel[Function](function: Function, fastmath: bool = False) -> Function:
    """Compile `function` on first use. Without `fastmath`, every processor rounds identically."""
    compile_function = partial(numba.njit, nogil=True, error_model="numpy", fastmath=fastmath)
    try:
        return cast(Function, compile_function(cache=True)(function))
    except RuntimeError:  # there is no writable cache directory
        return cast(Function, compile_function()(function))


def derive_stream_key(*parts: int | str) -> np.uint64:
    """Return the key of the random stream that `parts` identify."""
    digest = hashlib.sha256("/".join(map(str, parts)).encode()).digest()
    return np.uint64(int.from_bytes(digest[:8], "little"))


def map_tiles(compute: Callable[[int, int], Floats], resamples: int, tile_size: int) -> Floats:
    """Concatenate `compute(start_index, count)` over tiles of resamples, along the last axis."""
    start_indices = range(0, resamples, tile_size)
    tiles: list[Floats] = [np.empty(0)] * len(start_indices)
    # Threads share one iterator, so each takes the next tile as soon as it is free.
    pending = enumerate(start_indices)

    def process_tiles() -> None:
        for index, start_index in pending:
            tiles[index] = compute(start_index, min(tile_size, resamples - start_index))

    futures = [
        _get_thread_pool(os.getpid()).submit(process_tiles)
        for _ in start_indices[1 : get_thread_count()]
    ]
    process_tiles()
    for future in futures:
        if not future.cancel():
            future.result()
    return np.concatenate(tiles, axis=-1)


@cache
def _get_thread_pool(process_id: int) -> ThreadPoolExecutor:
    """Return the pool of `process_id`: starting threads is slow, and a fork needs its own."""
    return ThreadPoolExecutor()


def choose_tile_size(units: int) -> int:
    """Return the resamples per tile of `units`: enough to vectorize, few enough for the cache."""
    return 64 * min(max(2**13 // units, 1), 20)


def get_thread_count() -> int:
    """Return the number of threads that numba is configured to use."""
    return int(numba.config.NUMBA_NUM_THREADS)


@compile_kernel
def generate_uint64(key: np.uint64, counter: int) -> np.uint64:
    """Return the 64 random bits at `counter` in the stream `key`."""
    z = key + np.uint64(counter + 1) * _GOLDEN
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@compile_kernel
def generate_sign_bits(key: np.uint64, resample: int, index: int, enumerated: bool) -> np.uint64:
    """Return one bit for each of 64 clusters. If `enumerated`, the bits are `resample` itself."""
    return (
        np.uint64(resample)
        if enumerated
        else generate_uint64(generate_uint64(key, resample), index)
    )


@compile_kernel
def draw_signs(
    key: np.uint64, start_index: int, enumerated: bool, signs: NDArray[np.uint8]
) -> None:
    """Fill clusters x resamples with 0 and 1."""
    clusters, resamples = signs.shape
    words, octets = np.empty(resamples, np.uint64), np.empty(resamples, np.uint8)
    for cluster in range(clusters):
        if cluster % 64 == 0:
            for resample in range(resamples):
                words[resample] = generate_sign_bits(
                    key, start_index + resample, cluster // 64, enumerated
                )
        if cluster % 8 == 0:
            for resample in range(resamples):
                octets[resample] = np.uint8(words[resample] >> np.uint64(cluster % 64))
        mask = np.uint8(1 << cluster % 8)
        for resample in range(resamples):
            signs[cluster, resample] = np.uint8(octets[resample] & mask) != 0


@compile_kernel
def draw_counts(key: np.uint64, start_index: int, counts: Counts) -> None:
    """Fill each row with the counts of as many draws, with replacement, as there are clusters."""
    resamples, clusters = counts.shape
    # Scattered increments are faster in 32 bits than in the bytes of `counts`.
    fractions, totals = np.empty(clusters + 1, np.uint32), np.empty(clusters, np.uint32)
    for resample in range(resamples):
        _fill(fractions, generate_uint64(key, start_index + resample))
        for draw in range(clusters):
            fractions[draw], totals[draw] = _scale_to_index(clusters, fractions[draw]), 0
        for draw in range(clusters):
            totals[fractions[draw]] += np.uint32(1)
        row = counts[resample]
        for cluster in range(clusters):
            row[cluster] = totals[cluster]


@compile_kernel
def draw_orders(key: np.uint64, start_index: int, orders: Orders) -> None:
    """Fill each row with a permutation, by the inside-out Fisher-Yates shuffle."""
    resamples, clusters = orders.shape
    fractions = np.empty(clusters + 1, np.uint32)
    for resample in range(resamples):
        _fill(fractions, generate_uint64(key, start_index + resample))
        for position in range(clusters):
            fractions[position] = _scale_to_index(position + 1, fractions[position])
        row = orders[resample]
        for position in range(clusters):
            other_index = fractions[position]
            row[position] = row[other_index]
            row[other_index] = position


@compile_kernel
def _fill(fractions: NDArray[np.uint32], stream: np.uint64) -> None:
    """Draw a whole row before using any of it, so that the draws fill vector registers."""
    for pair in range(len(fractions) // 2):
        bits = generate_uint64(stream, pair)
        fractions[2 * pair] = np.uint32(bits)
        fractions[2 * pair + 1] = np.uint32(bits >> _HALF)


@compile_kernel
def _scale_to_index(size: int, fraction: np.uint32) -> np.uint64:
    return np.uint64(fraction) * np.uint64(np.uint32(size)) >> _HALF
