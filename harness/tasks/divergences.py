"""Distances between next-token distributions, and between sets of hidden states."""

import numpy as np
from numpy.typing import NDArray

from harness.spec.requests import Vectors

RIDGE = 1e-6


def compute_kl(log_p: NDArray[np.floating], log_q: NDArray[np.floating]) -> float:
    """Return the KL divergence of the log-probabilities `log_p` from `log_q`, in nats."""
    return float(np.sum(np.exp(log_p) * (log_p - log_q), dtype=np.float64))


def compute_js(log_p: Vectors, log_q: Vectors) -> float:
    """Return the Jensen-Shannon divergence between `log_p` and `log_q`, in bits."""
    log_mixture = np.logaddexp(log_p, log_q) - np.float32(np.log(2))
    return max(
        (compute_kl(log_p, log_mixture) + compute_kl(log_q, log_mixture)) / (2 * float(np.log(2))),
        0.0,
    )


def compute_cosine(a: Vectors, b: Vectors) -> float:
    """Return the mean cosine similarity between corresponding rows of `a` and `b`."""
    x, y = a.astype(np.float64), b.astype(np.float64)
    return float(np.mean((x * y).sum(axis=-1) / np.sqrt((x * x).sum(-1) * (y * y).sum(-1))))


def compute_gaussian_kl(a: Vectors, b: Vectors, dimensions: int) -> float:
    """Return the symmetrized KL between Gaussians on `dimensions` components of `a` and `b`."""
    if np.array_equal(a, b):
        return 0.0
    pooled = np.vstack([a, b]).astype(np.float64)
    left, values, _ = np.linalg.svd(pooled - pooled.mean(axis=0), full_matrices=False)
    samples = np.split((left * values)[:, :dimensions], [len(a)])
    size, mean_difference = samples[0].shape[1], samples[0].mean(axis=0) - samples[1].mean(axis=0)
    covariance_a, covariance_b = (
        np.cov(sample, rowvar=False) + RIDGE * np.eye(size) for sample in samples
    )
    # The log-determinants of the two directions cancel.
    pairs = ((covariance_a, covariance_b), (covariance_b, covariance_a))
    terms = [
        np.trace(np.linalg.solve(p, q + np.outer(mean_difference, mean_difference))) - size
        for p, q in pairs
    ]
    return float(sum(terms) / 4)
