"""The items and clusters of one simulated study, and the random draws on them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np

from stats.sample import Floats, Ints, Mask, Sample

INTRACLASS_CORRELATION = 0.3


def draw_clusters(layout: str, cluster_count: int, rng: np.random.Generator) -> Ints:
    """Return the cluster codes of `cluster_count` clusters in `layout`."""
    if layout == "crossed":
        return np.indices((cluster_count, 10)).reshape(2, -1)
    sizes = {
        "single": 1,
        "equal": 10,
        "large": 25,
        "unequal": np.ceil(rng.lognormal(1.9, 0.8, cluster_count)).astype(int),
        "dominant": [10 * cluster_count] + [10] * (cluster_count - 1),
    }[layout]
    return np.repeat(np.arange(cluster_count), sizes)[None]


@dataclass(frozen=True)
class Study:
    """A design with these `clusters`, and the generator of its data."""

    clusters: Ints
    rng: np.random.Generator

    @property
    def item_count(self) -> int:
        return int(self.clusters.shape[1])

    def draw_cluster_effects(self, draw: Callable[..., Floats]) -> Floats:
        """Return one `draw(size=...)` per cluster, summed over margins with unchanged variance."""
        effects = [draw(size=codes.max() + 1)[codes] for codes in self.clusters]
        return np.asarray(np.sum(effects, axis=0) / math.sqrt(len(effects)))

    def draw_noise(self) -> Floats:
        """Return independent standard normal values."""
        return self.rng.normal(size=self.item_count)

    def draw_normal(self) -> Floats:
        """Return clustered values that are standard normal in every layout."""
        shared = math.sqrt(INTRACLASS_CORRELATION) * self.draw_cluster_effects(self.rng.normal)
        return shared + math.sqrt(1 - INTRACLASS_CORRELATION) * self.draw_noise()

    def draw_correlated(self, base: Floats, correlation: float) -> Floats:
        """Return standard normal values with this `correlation` to `base`."""
        return correlation * base + math.sqrt(1 - correlation**2) * self.draw_normal()

    def draw_bernoulli(self, rates: Floats | float) -> Floats:
        """Return independent 0/1 values with these `rates`."""
        return np.where(self.rng.random(self.item_count) < rates, 1.0, 0.0)

    def build_sample(self, *terms: Floats, binary: bool = False, **columns: Floats) -> Sample:
        """Return the sample of one term, or of the difference of two `terms`."""
        values = np.array(terms, dtype=float)[:, None]
        shaped = {
            key: np.broadcast_to(column[..., None, None, :], column.shape[:-1] + values.shape) * 1.0
            for key, column in columns.items()
        }
        return Sample(values, self.clusters, (1.0, -1.0)[: len(terms)], shaped, binary)

    def build_unpaired(self, values: Floats, in_first: Mask, binary: bool = False) -> Sample:
        """Return the mean of the `values` that are `in_first`, minus the mean of the others."""
        membership = np.array([in_first, ~in_first])[:, None]
        return replace(self.build_sample(values, values, binary=binary), membership=membership)


def binarize(latent: Floats, rate: float) -> Floats:
    """Return 1 where the standard normal `latent` is below its quantile at `rate`, else 0."""
    return np.where(latent < NormalDist().inv_cdf(rate), 1.0, 0.0)
