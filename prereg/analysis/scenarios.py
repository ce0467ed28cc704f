"""The data that a power simulation draws for a cell: from stated figures, or from a pilot."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from harness.spec.layout import Indices
from harness.spec.rng import derive_key
from prereg.analysis.samples import MEANS, compute_item_effects
from stats import power
from stats.sample import UNBOUNDED, Floats, Options, Sample, compute_limits

# A larger design is simulated at this size and its errors are rescaled. The critical values of
# continuous data converge sooner than those of 0/1 or resampled data.
MAX_NORMAL_CLUSTERS = 250
MAX_DISCRETE_CLUSTERS = 2000
MAX_ITEMS = 4000


@dataclass(frozen=True)
class SampleStream:
    """Endless `samples` whose statistic has the true value `truth`.

    `error_ratio` is the standard error of the requested design over that of the samples.
    """

    samples: Iterator[Sample]
    truth: float
    error_ratio: float = 1.0


@dataclass(frozen=True, eq=False, kw_only=True)
class Scenario(ABC):
    """The assumptions about one cell's data.

    planned:     the sample of the plan's design, whose values are placeholders
    sign:        the side of the null value that the gates claim
    effect:      the assumed distance from the null value, on that side
    spread:      the standard deviation of an item's value
    """

    statistic: str
    options: Options
    planned: Sample
    null_value: float
    sign: int
    effect: float
    spread: float

    @property
    def cluster_count(self) -> int:
        """Return the number of clusters in the first margin of the plan's design."""
        return int(self.planned.clusters[0].max()) + 1

    @property
    def is_equivalence(self) -> bool:
        """Return whether the cell tests equivalence, whose power is taken at an effect of 0."""
        return bool(self.options.equivalence_margin)

    def get_truth(self, effect: float) -> float:
        """Return the true value of the statistic for `effect`."""
        return self.null_value + self.sign * effect

    @abstractmethod
    def draw_samples(self, cluster_count: int, seed: int) -> SampleStream:
        """Return random samples at `self.effect`, for a study of `cluster_count` clusters."""

    @abstractmethod
    def get_share_improved(self) -> float:
        """Return the share of items above 0 at `self.effect`."""


@dataclass(frozen=True, eq=False, kw_only=True)
class StatedScenario(Scenario):
    """Normal values, or with `is_binary` 0/1 values, on the plan's own items."""

    icc: float
    is_binary: bool

    def draw_samples(self, cluster_count: int, seed: int) -> SampleStream:
        clusters, icc, error_ratio = self._reduce_design(cluster_count)
        truth, rng = self.get_truth(self.effect), _create_generator(seed, "stated", cluster_count)

        def iter_samples() -> Iterator[Sample]:
            # Each draw is followed by its mirror image, which reduces the Monte Carlo error.
            while True:
                if self.is_binary:
                    noise = power.draw_uniform_noise(clusters, icc, rng)
                    yield from (self._build_binary(u, clusters) for u in (noise, 1 - noise))
                else:
                    noise = power.draw_normal_noise(clusters, icc, rng) * self.spread * error_ratio
                    yield from (self._build_normal(truth + z, clusters) for z in (noise, -noise))

        return SampleStream(iter_samples(), truth, error_ratio if self.is_binary else 1.0)

    def get_share_improved(self) -> float:
        truth = self.get_truth(self.effect)
        if self.is_binary:
            return compute_binary_rates(truth, self.spread, len(self.planned.weights))[0]
        return (1 + math.erf(truth / self.spread / math.sqrt(2))) / 2

    def _build_normal(self, values: Floats, clusters: Indices) -> Sample:
        low, high = compute_limits(self.planned.weights, self.planned.value_range)
        value_range = min(low, float(values.min())), max(high, float(values.max()))
        return Sample(values[None, None], clusters, value_range=value_range)

    def _build_binary(self, noise: Floats, clusters: Indices) -> Sample:
        weights = self.planned.weights
        gain, loss = compute_binary_rates(self.get_truth(self.effect), self.spread, len(weights))
        values = np.array([noise < gain, noise > 1 - loss][: len(weights)], dtype=float)
        return Sample(values[:, None], clusters, weights, binary=True)

    def _reduce_design(self, cluster_count: int) -> tuple[Indices, float, float]:
        """Return the clusters and the icc to simulate, and the `error_ratio` that they leave."""
        codes = self.planned.clusters[0]
        if len(self.planned.clusters) > 1:
            repeated = np.resize(np.arange(self.cluster_count), cluster_count)
            return power.resample_clusters(self.planned, codes, repeated).clusters, self.icc, 1.0
        planned_sizes = np.sort(np.bincount(codes))

        def select_sizes(size_count: int) -> Indices:
            quantiles = (np.arange(size_count) + 0.5) / size_count
            return planned_sizes[(quantiles * len(planned_sizes)).astype(np.int64)]

        sizes = select_sizes(cluster_count)
        variance = power.compute_mean_variance(sizes, self.icc)
        effective_count = 1 / power.compute_mean_variance(sizes, 1.0)
        limit = MAX_DISCRETE_CLUSTERS if self.is_binary else MAX_NORMAL_CLUSTERS
        if effective_count > limit:
            sizes = select_sizes(math.ceil(cluster_count * limit / effective_count))
        # Each simulated item stands for the mean of `thinning` items of its cluster.
        thinning = max(min(int(sizes.sum()) // MAX_ITEMS, int(np.median(sizes)) // 2), 1)
        sizes = np.maximum(np.round(sizes / thinning).astype(np.int64), 1)
        icc = self.icc / (self.icc + (1 - self.icc) / thinning)
        error_ratio = math.sqrt(variance / power.compute_mean_variance(sizes, icc))
        return np.repeat(np.arange(len(sizes)), sizes)[None], icc, error_ratio


@dataclass(frozen=True, eq=False, kw_only=True)
class PilotScenario(Scenario):
    """Whole clusters, drawn with replacement from a pilot's `sample`.

    value:        the statistic of `sample`
    penalty:      how far restoring the pilot's removed rows moved that statistic
    cluster_name: cells with the same name draw the same clusters, which keeps their correlation
    codes:        each item's cluster, among the `pool` of clusters that can be drawn
    """

    sample: Sample
    value: float
    penalty: float
    cluster_name: str
    codes: Indices
    pool: Indices

    @property
    def pilot_cluster_count(self) -> int:
        """Return the number of the pilot's clusters that have rows."""
        return int(self.sample.clusters[0].max()) + 1

    def get_truth(self, effect: float) -> float:
        return super().get_truth(effect) + self.penalty

    def draw_samples(self, cluster_count: int, seed: int) -> SampleStream:
        sample, shift = self.sample, self.get_truth(self.effect) - self.value
        is_crossed, is_mean = len(sample.clusters) > 1, self.statistic in MEANS
        drawn_count = cluster_count if is_crossed else min(cluster_count, MAX_DISCRETE_CLUSTERS)
        weights, probabilities = np.array(sample.weights), np.zeros(len(self.codes))
        extreme = (weights * shift > 0).astype(float)
        if is_mean and sample.binary and sample.membership is None and not sample.random_factors:
            effects, target = compute_item_effects(sample), float(weights @ extreme)
            probabilities = power.compute_flip_probabilities(effects, target, shift)
            shift = float(np.mean(probabilities * (target - effects)))
        elif self.statistic == "mean" and not sample.binary and sample.value_range == UNBOUNDED:
            sample = power.shift_mean(sample, shift)
        else:
            shift = 0.0
        sample = replace(sample, columns={**sample.columns, "flip": probabilities})

        def draw_sample(trial: int) -> Sample:
            rng = _create_generator(seed, self.cluster_name, trial)
            drawn = power.resample_clusters(sample, self.codes, rng.choice(self.pool, drawn_count))
            columns = dict(drawn.columns)
            is_flipped = rng.random(drawn.values.shape[-1]) < columns.pop("flip")
            values = np.where(is_flipped, extreme[:, None, None], drawn.values)
            return replace(drawn, values=values, columns=columns)

        # Resampling n clusters understates their variance by the factor (n - 1) / n.
        widening = self.pilot_cluster_count / (self.pilot_cluster_count - 1)
        error_ratio = math.sqrt(widening * drawn_count / cluster_count)
        return SampleStream(map(draw_sample, count()), self.value + shift, error_ratio)

    def get_share_improved(self) -> float:
        effects = compute_item_effects(self.sample)
        shift = self.get_truth(self.effect) - self.value
        if self.sample.binary:
            return float(np.mean(effects > 0) + shift / len(self.sample.weights))
        return float(np.mean(effects + shift > 0))

    def estimate_variance_freedom(self) -> float:
        """Return the degrees of freedom with which the pilot estimates the cell's variance."""
        if self.statistic not in MEANS or self.sample.membership is not None:
            return self.pilot_cluster_count - 1.0
        residuals = compute_item_effects(self.sample) - self.value
        return power.estimate_variance_freedom(np.bincount(self.sample.clusters[0], residuals))


def compute_binary_rates(mean: float, spread: float, term_count: int) -> tuple[float, float]:
    """Return the rates of 1 and -1 in a proportion, or a paired difference of `term_count` 2.

    The rates give this `mean` and `spread`. They are valid if neither is negative, and their sum
    is at most 1.
    """
    if term_count == 1:
        return mean, 0.0
    discordance = spread**2 + mean**2
    return (discordance + mean) / 2, (discordance - mean) / 2


def _create_generator(seed: int, *name: str | int) -> np.random.Generator:
    return np.random.default_rng(int.from_bytes(derive_key(seed, "power", *name)))
