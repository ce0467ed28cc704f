"""Percentile intervals of the evaluators' statistics, beside `scipy.stats.bootstrap`.

SciPy gets vectorized NumPy statistics, the same number of resamples, and its best batch size.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import scipy.stats

import prereg
from benchmarks.timing import Comparison, find_fastest_size, time_job
from stats.sample import Floats

RESAMPLES = 10_000
TARGET = 10
FPR = 0.05


def compute_f1(predicted: Floats, actual: Floats, axis: int) -> Floats:
    return 2 * (predicted * actual).sum(axis) / (predicted.sum(axis) + actual.sum(axis))


def compute_pearson(x: Floats, y: Floats, axis: int) -> Floats:
    x, y = x - x.mean(axis, keepdims=True), y - y.mean(axis, keepdims=True)
    return np.vecdot(x, y) / np.sqrt(np.vecdot(x, x) * np.vecdot(y, y))


def compute_quadratic_kappa(x: Floats, y: Floats, axis: int) -> Floats:
    chance = x.var(axis) + y.var(axis) + (x.mean(axis) - y.mean(axis)) ** 2
    return 1 - np.square(x - y).mean(axis) / chance


def compute_tpr(scores: Floats, labels: Floats, axis: int) -> Floats:
    negatives = np.sort(np.where(labels == 0, -scores, np.inf), axis)
    allowed = (FPR * (labels == 0).sum(axis, keepdims=True) + 1e-9).astype(int)
    thresholds = -np.take_along_axis(negatives, allowed, axis)
    return ((scores > thresholds) * labels).sum(axis) / labels.sum(axis)


def run_scipy(
    statistic: Callable[..., Floats], arrays: list[Floats], resamples: int, batch: int
) -> Floats:
    result = scipy.stats.bootstrap(
        arrays,
        statistic,
        n_resamples=resamples,
        batch=batch,
        paired=True,
        method="percentile",
        rng=0,
    )
    return np.array(result.confidence_interval)


def iter_comparisons(quick: bool) -> Iterator[Comparison]:
    rng = np.random.default_rng(0)
    for item_count in (1000,) if quick else (1000, 10_000):
        latent, noise = rng.normal(size=(2, item_count))
        scores, labels = latent + noise, (latent > 0) * 1.0
        classes = [(scores > 0) * 1.0, labels]
        ratings = [np.digitize(x, (-1.5, -0.5, 0.5, 1.5)) * 1.0 for x in (scores, latent)]
        for name, function, statistic, arrays in (
            ("quantile", prereg.quantile, np.median, [scores]),
            ("f1", prereg.f1, compute_f1, classes),
            ("mcc", prereg.mcc, compute_pearson, classes),
            ("tpr_at_fpr", partial(prereg.tpr_at_fpr, fpr=FPR), compute_tpr, [scores, labels]),
            ("pearson", prereg.pearson, compute_pearson, [scores, latent]),
            (
                "weighted kappa",
                partial(prereg.kappa, weights="quadratic"),
                compute_quadratic_kappa,
                ratings,
            ),
        ):
            job = partial(
                function, *arrays, interval="percentile", test="none", resamples=RESAMPLES
            )
            seconds, result = time_job(job, 5)
            batch = find_fastest_size(partial(run_scipy, statistic, arrays, 500), (10, 50, 250))
            peer_seconds, expected = time_job(
                partial(run_scipy, statistic, arrays, RESAMPLES, batch), 2
            )
            endpoints = np.array([result.ci_low, result.ci_high])
            if np.abs(endpoints - expected).max() > 0.1 * np.ptp(expected):
                raise SystemExit(f"The intervals of {name} differ: {endpoints} and {expected}.")
            yield Comparison(
                f"{name} interval, {item_count:,} items", seconds, "SciPy", peer_seconds, TARGET
            )
