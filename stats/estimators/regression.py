"""Least squares from sums of products, which a resample only has to reweight."""

import numpy as np

from stats.resampling.rng import compile_kernel
from stats.sample import Floats, Ints

_COLLINEAR = 1e-11


def standardize_rows(predictors: Floats, outcome: Floats) -> Floats:
    """Return items x (1, `predictors`, `outcome`), standardized to keep the sums accurate."""
    columns = np.vstack([predictors, outcome])
    centered = columns - columns.mean(axis=1, keepdims=True)
    centered[np.ptp(columns, axis=1) == 0] = 0.0
    deviations = np.sqrt((centered**2).mean(axis=1, keepdims=True))
    rows = np.vstack([np.ones(len(outcome)), centered / np.where(deviations > 0, deviations, 1.0)])
    return np.ascontiguousarray(rows.T)


def compute_gram_matrices(rows: Floats, groups: Ints, size: int) -> Floats:
    """Return the flattened Gram matrix of the `rows` in each of the `size` `groups`."""
    sums = [np.bincount(groups, a * b, size) for a in rows.T for b in rows.T]
    return np.ascontiguousarray(np.array(sums, dtype=np.float64).T)


@compile_kernel
def solve_least_squares(gram: Floats, contrast: Floats) -> bool:
    """Fill `contrast` with the weights that map a row to its residual. Overwrites `gram`.

    A predictor that the earlier ones determine is dropped. Returns False if there are no rows.
    """
    size = len(contrast)
    rows = gram[0]
    for pivot in range(size - 1):
        diagonal = gram[pivot * size + pivot]
        is_independent = diagonal > _COLLINEAR * rows
        for row in range(pivot + 1, size - 1):
            factor = gram[pivot * size + row] / diagonal if is_independent else 0.0
            for column in range(row, size):
                gram[row * size + column] -= factor * gram[pivot * size + column]
    contrast[size - 1] = 1.0
    for pivot in range(size - 2, -1, -1):
        diagonal, remainder = gram[pivot * size + pivot], 0.0
        for column in range(pivot + 1, size):
            remainder += gram[pivot * size + column] * contrast[column]
        contrast[pivot] = -remainder / diagonal if diagonal > _COLLINEAR * rows else 0.0
    return bool(rows > 0)
