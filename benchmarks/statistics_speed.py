"""The statistics kernels against vectorised NumPy and SciPy, with 10,000 resamples.

Every side uses the same method on the same data. Each draws its own random numbers, so interval
ends and p-values are checked to agree within Monte Carlo error. The baselines reduce to cluster
sums, sort once and work in tiles. SciPy drives the same vectorised statistics.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import scipy.stats

from benchmarks.timing import Comparison, time_job
from stats.catalog import evaluate
from stats.sample import Floats, Ints, Options, Result, Sample

RESAMPLES = 10_000
SCIPY_TARGET = 10
INTERVAL, TEST = Options(interval="percentile", test="none"), Options(interval="none")

Numbers = Callable[[], Floats]
"""Returns the lower endpoints, then the upper endpoints, then the p-values."""


@dataclass(frozen=True)
class Workload:
    name: str
    target: int
    run_prereg: Callable[[], list[Result]]
    numpy: Numbers
    scipy: Numbers


def choose_batch_size(width: int) -> int:
    return max(2**19 // width, 50)


def iter_tile_sizes(width: int) -> Iterator[int]:
    batch = choose_batch_size(width)
    return (min(batch, RESAMPLES - first) for first in range(0, RESAMPLES, batch))


def count_draws(draws_by_resample: Ints, clusters: int) -> Floats:
    """Return resamples x `clusters`: how often each cluster was drawn."""
    draws_by_resample = np.atleast_2d(draws_by_resample)
    flat = (draws_by_resample + clusters * np.arange(len(draws_by_resample))[:, None]).ravel()
    return (
        np.bincount(flat, minlength=len(draws_by_resample) * clusters)
        .reshape(-1, clusters)
        .astype(float)
    )


def compute_numpy_interval(
    statistic: Callable[[Floats], Floats], clusters: int, width: int
) -> Floats:
    rng = np.random.default_rng(1)
    parts = [
        statistic(count_draws(rng.integers(clusters, size=(n, clusters)), clusters))
        for n in iter_tile_sizes(width)
    ]
    return np.quantile(np.concatenate(parts, axis=-1), [0.025, 0.975], axis=-1).ravel()


def compute_scipy_interval(
    statistic: Callable[[Floats], Floats], clusters: int, width: int
) -> Floats:
    result = scipy.stats.bootstrap(
        (np.arange(clusters),),
        lambda draws_by_resample, axis: statistic(count_draws(draws_by_resample, clusters)),
        n_resamples=RESAMPLES,
        batch=choose_batch_size(width),
        method="percentile",
        rng=np.random.default_rng(1),
    )
    return np.ravel(result.confidence_interval)


def draw_bits(rng: np.random.Generator, rows: int, width: int) -> Floats:
    packed = rng.integers(256, size=(rows, -(-width // 8)), dtype=np.uint8)
    return np.unpackbits(packed, axis=1, count=width).astype(float)


def compute_numpy_p(draws: list[Floats], observed: Floats) -> Floats:
    extreme = np.abs(np.concatenate(draws)) >= np.abs(observed) - 1e-12
    return np.atleast_1d((extreme.sum(axis=0) + 1) / (RESAMPLES + 1))


def compute_scipy_p(
    data: tuple[Floats, ...], statistic: Callable[..., Floats], kind: str
) -> Floats:
    result = scipy.stats.permutation_test(
        data,
        lambda *arrays, axis: np.abs(statistic(*arrays)),
        permutation_type=kind,
        alternative="greater",
        n_resamples=RESAMPLES,
        batch=choose_batch_size(data[0].size),
        rng=np.random.default_rng(2),
    )
    return np.atleast_1d(result.pvalue)


def build_contrasts(items: int, clusters: int, target: int) -> Workload:
    codes = np.arange(items) % clusters
    values = np.random.default_rng(0).normal(size=(24, 2, 1, items))
    samples = [Sample(cell, codes[None], (1.0, -1.0)) for cell in values]

    def run_baseline(interval: Callable[..., Floats], test: Callable[[Floats], Floats]) -> Floats:
        sums = np.array([np.bincount(codes, cell[0, 0] - cell[1, 0]) for cell in values])
        columns = np.vstack([sums, np.bincount(codes)])

        def compute_means(counts: Floats) -> Floats:
            totals = columns @ counts.T
            return totals[:-1] / totals[-1]

        return np.concatenate([interval(compute_means, clusters, clusters), test(sums)])

    def run_numpy_flips(sums: Floats) -> Floats:
        rng, total = np.random.default_rng(2), sums.sum(axis=1)
        draws = [
            total - 2 * (draw_bits(rng, n, clusters) @ sums.T) for n in iter_tile_sizes(clusters)
        ]
        return compute_numpy_p(draws, total)

    def run_scipy_flips(sums: Floats) -> Floats:
        return compute_scipy_p((np.ones(clusters),), lambda signs: signs @ sums.T, "samples")

    return Workload(
        f"24 contrasts, {items:,} items, {clusters:,} clusters",
        target,
        partial(evaluate, "mean", samples, Options(interval="percentile")),
        partial(run_baseline, compute_numpy_interval, run_numpy_flips),
        partial(run_baseline, compute_scipy_interval, run_scipy_flips),
    )


def compute_area_and_precision(weights: Floats, positive: Floats) -> Floats:
    """Return AUC and AP from `weights`, items x resamples in descending order of score."""
    hits = weights[positive == 1]
    positive_count, ranked_count = hits.cumsum(axis=0), weights.cumsum(axis=0)
    ranked_count, total = ranked_count[positive == 1], ranked_count[-1]
    area = 1 - (hits * (ranked_count - positive_count)).sum(axis=0) / (
        positive_count[-1] * (total - positive_count[-1])
    )
    return np.array(
        [
            area,
            (hits * positive_count / np.maximum(ranked_count, 1)).sum(axis=0) / positive_count[-1],
        ]
    )


def build_rankings(items: int, clusters: int, prevalence: float) -> Workload:
    rng, codes = np.random.default_rng(0), np.arange(items) % clusters
    label = np.where(rng.random(items) < prevalence, 1.0, 0.0)
    scores = rng.normal(size=(1, 20, items)) + label
    sample = Sample(scores, codes[None], columns={"label": np.broadcast_to(label, scores.shape)})

    def run_baseline(interval: Callable[..., Floats]) -> Floats:
        orders = np.argsort(-scores[0])

        def compute_both(counts: Floats) -> Floats:
            weights = np.ascontiguousarray(counts.T, np.float32)
            return np.mean(
                [compute_area_and_precision(weights[codes[o]], label[o]) for o in orders], 0
            )

        return interval(compute_both, clusters, items)

    return Workload(
        f"AUC and AP intervals, 20 seeds, {items:,} items",
        20,
        lambda: [evaluate(name, [sample], INTERVAL)[0] for name in ("auc", "average_precision")],
        partial(run_baseline, compute_numpy_interval),
        partial(run_baseline, compute_scipy_interval),
    )


def build_precision_swap(items: int = 777) -> Workload:
    rng = np.random.default_rng(0)
    label = np.where(rng.random(items) < 0.055, 1.0, 0.0)
    scores = rng.normal(size=(2, 1, items)) + label
    columns = {"label": np.broadcast_to(label, scores.shape)}
    sample = Sample(scores, np.arange(items)[None], (1.0, -1.0), columns)

    ranks = scipy.stats.rankdata(scores[:, 0], axis=1).ravel()
    order = np.argsort(-ranks)
    hit_at = np.flatnonzero(np.tile(label, 2)[order])
    tie_end = hit_at | 1  # each rank occurs twice, once in each term
    last_hit = np.searchsorted(hit_at, tie_end, side="right") - 1

    def compute_difference(swapped: Floats) -> Floats:
        bits = np.ascontiguousarray(np.atleast_2d(swapped).T, np.float32)
        first = np.vstack([1 - bits, bits])[order]
        hits, ranked_count = first[hit_at], first.cumsum(axis=0)[tie_end]
        positive_count = hits.cumsum(axis=0)[last_hit]
        # The second side holds whatever the first does not.
        rest = (last_hit[:, None] + 1 - positive_count) / np.maximum(
            tie_end[:, None] + 1 - ranked_count, 1
        )
        differences = (hits * positive_count / np.maximum(ranked_count, 1) - (1 - hits) * rest).sum(
            axis=0
        ) / label.sum()
        return differences if swapped.ndim > 1 else differences[0]

    def run_numpy() -> Floats:
        draws = [compute_difference(draw_bits(rng, n, items)) for n in iter_tile_sizes(2 * items)]
        return compute_numpy_p(draws, compute_difference(np.zeros(items)))

    return Workload(
        "paired AP swap test, 777 items",
        8,
        partial(evaluate, "average_precision", [sample], TEST),
        run_numpy,
        lambda: compute_scipy_p(
            (np.ones(items),), lambda signs: compute_difference(signs < 0), "samples"
        ),
    )


def build_correlations(cells: int = 416, sources: int = 16) -> list[Workload]:
    rng, codes = np.random.default_rng(0), np.arange(cells) % sources
    x, y = rng.normal(size=(2, cells))
    columns = {"against": y[None, None]}
    orders = np.argsort(x), np.argsort(y)
    x_rank, y_rank = (np.argsort(order) - (cells - 1) / 2 for order in orders)

    def compute_rho(counts: Floats) -> Floats:
        weights = np.ascontiguousarray(counts.T, np.float32)[codes]
        ranks = np.empty((2, *weights.shape), np.float32)
        for rank, order in zip(ranks, orders, strict=True):
            ordered = weights[order]
            rank[order] = ordered.cumsum(axis=0) - (ordered + cells) / 2
        a, b = ranks
        xy, xx, yy = (np.einsum("ir,ir,ir->r", weights, *pair) for pair in ((a, b), (a, a), (b, b)))
        return xy / np.sqrt(xx * yy)

    def run_numpy_test() -> Floats:
        draws = [
            rng.permuted(np.tile(y_rank, (n, 1)), axis=1) @ x_rank for n in iter_tile_sizes(cells)
        ]
        return compute_numpy_p(draws, y_rank @ x_rank)

    by_source = Sample(x[None, None], codes[None], columns=columns)
    by_cell = Sample(x[None, None], np.arange(cells)[None], columns=columns)
    return [
        Workload(
            "Spearman interval, 416 cells, 16 clusters",
            15,
            partial(evaluate, "spearman", [by_source], INTERVAL),
            partial(compute_numpy_interval, compute_rho, sources, cells),
            partial(compute_scipy_interval, compute_rho, sources, cells),
        ),
        Workload(
            "Spearman test, 416 cells",
            15,
            partial(evaluate, "spearman", [by_cell], TEST),
            run_numpy_test,
            partial(compute_scipy_p, (y_rank,), lambda shuffled: shuffled @ x_rank, "pairings"),
        ),
    ]


def check_equal(results: list[Result], numbers: Floats) -> None:
    """Exit unless `results` and the peer's `numbers` agree within Monte Carlo error."""
    ends = [(r.ci_low, r.ci_high) for r in results if r.ci_low is not None]
    widths = np.diff(np.array(ends, float).reshape(-1, 2)).ravel()
    p = np.array([r.p for r in results if r.p is not None])
    actual = np.concatenate([np.array(ends, float).T.ravel(), p])
    tolerances = np.concatenate([np.tile(0.05 * widths, 2), 7 * np.sqrt(p * (1 - p) / RESAMPLES)])
    if actual.shape != numbers.shape or not (np.abs(actual - numbers) <= tolerances).all():
        raise SystemExit(f"Results differ:\n{actual}\n{numbers}")


def measure_min_times(*jobs: Callable[[], object]) -> Floats:
    """Return the minimum time of each of the `jobs`, interleaved so that load affects all."""
    first_times = np.array([time_job(job)[0] for job in jobs])
    repeats = np.ceil(0.2 / first_times).astype(int)
    rounds = [
        [time_job(job, count)[0] for job, count in zip(jobs, repeats, strict=True)]
        for _ in range(np.clip(int(10 / first_times.sum()), 1, 10))
    ]
    return np.min([first_times, *rounds], axis=0)


def iter_comparisons(quick: bool) -> Iterator[Comparison]:
    small = [build_contrasts(777, 50, target=3), build_rankings(777, 50, prevalence=0.055)]
    large = [] if quick else [build_contrasts(14_000, 14_000, 8), build_rankings(3994, 1997, 0.5)]
    for workload in (*small, *large, build_precision_swap(), *build_correlations()):
        results = workload.run_prereg()
        check_equal(results, workload.numpy())
        check_equal(results, workload.scipy())
        seconds, numpy, scipy = measure_min_times(
            workload.run_prereg, workload.numpy, workload.scipy
        ).tolist()
        note = f"{scipy / seconds:.0f}x SciPy" + ", a miss" * (scipy < SCIPY_TARGET * seconds)
        yield Comparison(workload.name, seconds, "NumPy", numpy, workload.target, note)
    if not quick:
        yield from iter_large_samples()


def iter_large_samples() -> Iterator[Comparison]:
    """Yield the times of the default interval and test on many independent items."""
    rng = np.random.default_rng(0)
    sizes = ("mean", 100_000), ("mean", 1_000_000), ("spearman", 10_000), ("spearman", 100_000)
    for statistic, item_count in sizes:
        values, against = rng.normal(size=(2, 1, 1, item_count))
        sample = Sample(values, np.arange(item_count)[None], columns={"against": against})
        evaluate(statistic, [sample.select_items(np.arange(50), np.arange(50)[None])], Options())
        start = time.process_time()
        seconds, _ = time_job(partial(evaluate, statistic, [sample], Options()))
        note = f"{time.process_time() - start:.1f} CPU seconds"
        yield Comparison(f"default {statistic}, {item_count:,} items", seconds, note=note)
