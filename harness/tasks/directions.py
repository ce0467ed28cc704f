"""Directions fitted on paired states: a unit vector for each layer."""

import numpy as np
from numpy.typing import NDArray
lazy from scipy.sparse.linalg import svds

from harness.spec.requests import Vectors

# Up to this many items, a full SVD is as fast as an iterative one.
MAX_FULL_SVD_ITEMS = 64
POLARITY_STANDARD_ERRORS = 2


def fit_directions(differences: Vectors) -> dict[str, Vectors]:
    """Fit directions on `differences`, items x layers x width (equations 2, 3 and 6 to 8).

    scale:    the length of a unit dose
    polarity: 1 where the mean projection on PC1 differs from 0, so that its sign is determined
    """
    layers = [_fit_layer(layer.astype(np.float64)) for layer in differences.transpose(1, 0, 2)]
    names = ("pc1", "pc2", "mean_difference", "scale", "polarity")
    columns = zip(names, zip(*layers, strict=True), strict=True)
    return {name: np.array(column, dtype=np.float32) for name, column in columns}


def normalize_vectors(vectors: NDArray[np.floating]) -> Vectors:
    """Return `vectors` scaled to unit length. A zero vector is unchanged."""
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.asarray(vectors / np.where(lengths > 0, lengths, 1), dtype=np.float32)


def project_out(vectors: Vectors, directions: Vectors) -> Vectors:
    """Return `vectors` orthogonalized against the unit `directions`, and normalized."""
    return normalize_vectors(
        vectors - (vectors * directions).sum(axis=-1, keepdims=True) * directions
    )


def _fit_layer(differences: NDArray[np.float64]) -> tuple[object, ...]:
    mean = differences.mean(axis=0)
    components = _compute_leading_components(differences - mean)
    pc1, pc2 = components * np.where(components @ mean < 0, -1, 1)[:, None]
    scores = differences @ pc1
    error = scores.std(ddof=1) / np.sqrt(len(scores))
    polarity = scores.mean() > POLARITY_STANDARD_ERRORS * error
    return pc1, pc2, normalize_vectors(mean), np.median(np.abs(scores)), polarity


def _compute_leading_components(centered: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the first two components. One with no variance is arbitrary, and is set to zero."""
    if min(centered.shape) <= MAX_FULL_SVD_ITEMS or not centered.any():
        _, values, components = np.linalg.svd(centered, full_matrices=False)
    else:
        start = np.random.RandomState(0).standard_normal(min(centered.shape))
        _, values, components = (array[::-1] for array in svds(centered, k=2, v0=start))
    return np.asarray(components[:2] * (values[:2] > 1e-9 * values[0])[:, None])
