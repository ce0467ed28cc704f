"""Random samples for power simulations, and the search for a power of 80%."""

from collections.abc import Callable
from dataclasses import replace
from statistics import NormalDist

import numpy as np
lazy from scipy.special import chdtri, ndtri

from stats.sample import Floats, Ints, Sample

TARGET_POWER = 0.8
STEP = 2 ** (1 / 3)
MAX_STEPS = 24
_QUADRATURE_POINTS = 200


def resample_clusters(sample: Sample, codes: Ints, drawn_codes: Ints) -> Sample:
    """Return the items of `sample` whose `codes` are in `drawn_codes`, once for each draw.

    Each draw becomes a separate cluster. A second margin keeps its labels.
    """
    order = np.argsort(codes, kind="stable")
    starts, ends = (codes[order].searchsorted(drawn_codes, side) for side in ("left", "right"))
    sizes = (ends - starts)[ends > starts]
    items = order[np.repeat(ends[ends > starts] - np.cumsum(sizes), sizes) + np.arange(sizes.sum())]
    margins = [np.repeat(np.arange(len(sizes)), sizes)]
    margins += [np.unique(margin[items], return_inverse=True)[1] for margin in sample.clusters[1:]]
    return sample.select_items(items, np.array(margins))


def draw_normal_noise(clusters: Ints, icc: float, rng: np.random.Generator) -> Floats:
    """Return a standard normal value for each item, with the intraclass correlation `icc`."""
    effects = [rng.standard_normal(margin.max() + 1)[margin] for margin in clusters]
    between = np.sqrt(icc / len(effects)) * np.sum(effects, axis=0)
    return np.asarray(between + np.sqrt(1 - icc) * rng.standard_normal(clusters.shape[1]))


def draw_uniform_noise(clusters: Ints, icc: float, rng: np.random.Generator) -> Floats:
    """Return a uniform value for each item. Any function of it has the correlation `icc`.

    An item copies its cluster's value with a probability whose square is that margin's `icc`.
    """
    noise, selector = rng.random((2, clusters.shape[1]))
    probability = min(np.sqrt(icc / len(clusters)), 1 / len(clusters))
    for index, margin in enumerate(clusters):
        is_copied = (index * probability <= selector) & (selector < (index + 1) * probability)
        noise = np.where(is_copied, rng.random(margin.max() + 1)[margin], noise)
    return np.asarray(noise)


def compute_mean_variance(cluster_sizes: Ints, icc: float) -> float:
    """Return the variance of the mean of unit-variance items in clusters of `cluster_sizes`."""
    item_count = cluster_sizes.sum()
    return float(icc * np.sum((cluster_sizes / item_count) ** 2) + (1 - icc) / item_count)


def shift_mean(sample: Sample, shift: float) -> Sample:
    """Return `sample` with its first term moved, so that its mean increases by `shift`."""
    offsets = np.zeros((len(sample.weights), 1, 1))
    offsets[0] = shift / sample.weights[0]
    # The random factors need no shift, because only the variance between their levels is used.
    return replace(sample, values=sample.values + offsets)


def compute_flip_probabilities(effects: Floats, extreme: float, shift: float) -> Floats:
    """Return each item's probability of taking the value `extreme`, to move the mean by `shift`.

    Where they suffice, only the `effects` of the opposite sign change. That keeps the share of
    discordant pairs in a difference of 0/1 measures, and so its spread.
    """
    is_eligible = effects * extreme < 0
    if abs(np.mean((extreme - effects) * is_eligible)) < abs(shift):
        is_eligible = effects != extreme
    capacity = abs(float(np.mean((extreme - effects) * is_eligible)))
    return np.asarray(is_eligible * (min(abs(shift) / capacity, 1.0) if capacity else 0.0))


def estimate_variance_freedom(cluster_sums: Floats) -> float:
    """Return the degrees of freedom of the variance of `cluster_sums`: few, for heavy tails."""
    squares, count = (cluster_sums - cluster_sums.mean()) ** 2, len(cluster_sums)
    if not squares.var():
        return count - 1.0
    return float(np.clip(2 * count * squares.mean() ** 2 / squares.var(), 1, count - 1))


def compute_spread_ratio(degrees_of_freedom: float, probability: float) -> float:
    """Return the ratio of true to estimated standard deviation exceeded with `probability`."""
    return float(np.sqrt(degrees_of_freedom / chdtri(degrees_of_freedom, 1 - probability)))


def compute_noncentrality_quantile(
    t: float, degrees_of_freedom: float, probability: float
) -> float:
    """Return the confidence bound at `probability` for the noncentrality of an observed `t`."""
    grid = (np.arange(_QUADRATURE_POINTS) + 0.5) / _QUADRATURE_POINTS
    scales = np.sqrt(chdtri(degrees_of_freedom, grid) / degrees_of_freedom)
    return float(np.quantile(t * scales[:, None] + ndtri(grid), probability))


def find_power_threshold(
    compute_power: Callable[[float], float], start: float, minimum: float, maximum: float
) -> float | None:
    """Return where the increasing `compute_power` reaches TARGET_POWER, or None above `maximum`.

    The search begins at `start`, and stops at `minimum`. It evaluates only powers of STEP, so that
    several searches can share cached evaluations.
    """
    exponent = round(np.log(np.clip(start, minimum, maximum)) / np.log(STEP))
    direction = -1 if compute_power(STEP**exponent) >= TARGET_POWER else 1
    for _ in range(MAX_STEPS):
        if STEP**exponent < minimum:
            return minimum
        if STEP**exponent > maximum:
            return None
        low, high = sorted((STEP**exponent, STEP ** (exponent + direction)))
        if compute_power(low) < TARGET_POWER <= compute_power(high):
            # Power is close to linear on the probit scale.
            powers = compute_power(low), compute_power(high), TARGET_POWER
            below, above, target = map(_compute_probit, powers)
            return float(low + (high - low) * (target - below) / (above - below))
        exponent += direction
    return None if direction > 0 else float(STEP**exponent)


def _compute_probit(probability: float) -> float:
    return NormalDist().inv_cdf(min(max(probability, 0.005), 0.995))
