"""Measure the false passes and the power of a gate on fitted directions and probes.

    python -m benchmarks.cross_fitting [TRIALS]

Steering: each item has a paired difference and a sensitivity vector, whose product with the edit
is its effect. Sensitivities have mean zero, so the true effect of any frozen direction is zero.
`tie` is the correlation of an item's sensitivity with its own difference, through which
cross-fitting makes items dependent. Probes: the labels are independent of the features.
"""

import sys
from collections.abc import Callable
from functools import partial

import numpy as np

from harness.spec.rng import assign_folds
from harness.tasks.directions import fit_directions
from harness.tasks.probing.probes import fit_logistic_probe
from harness.tasks.splits import Split
from prereg.analysis.cross_fitting import compute_fold_inflation
from stats import catalog
from stats.sample import Options, Sample

type Scorer = Callable[[np.ndarray], np.ndarray]
"""Fits on the items in a training mask, and returns a value for every item."""

type Study = tuple[Scorer, np.ndarray, np.ndarray | None]
"""A scorer, each item's cluster, and for a probe each item's label."""

FOLDS = 5
SCHEMES = ("folds, not widened", "folds", "forward", "share")


def draw_steering(direction: str, tie: float, rng: np.random.Generator, signal: float) -> Study:
    """Draw 25 clusters of 4 items. `signal` is the mean difference and sensitivity along PC1."""
    clusters, width = np.repeat(np.arange(25), 4), 16
    latent, noise = rng.normal(size=(2, 100, width)) + rng.normal(size=(2, 25, width))[:, clusters]
    scales, mean = np.append(3, np.ones(width - 1)), signal * np.eye(width)[0]
    differences = latent * scales + 2 * mean
    sensitivities = (tie * latent + np.sqrt(1 - tie**2) * noise) * scales + mean

    def compute_effects(training: np.ndarray) -> np.ndarray:
        fit = fit_directions(differences[training, None].astype(np.float32))
        return fit["scale"][0] * sensitivities @ fit[direction][0]

    return compute_effects, clusters, None


def draw_probe(feature_count: int, rng: np.random.Generator, signal: float) -> Study:
    """Draw 300 items. `signal` separates the classes along the first feature."""
    labels, features = rng.random(300) < 0.5, rng.normal(size=(300, feature_count))
    features[:, 0] += signal * labels

    def compute_scores(training: np.ndarray) -> np.ndarray:
        split = Split("", 0, training, np.ones(len(labels), dtype=bool))
        return fit_logistic_probe(features, labels, split)[0]

    return compute_scores, np.arange(300), labels


def evaluate_schemes(study: Study, seed_count: int, trial: int) -> list[int]:
    """Return, for each of SCHEMES, the side on which the gate passes: 1, -1, or 0 for neither."""
    score_items, clusters, labels = study
    folds = [
        np.array(assign_folds([*map(str, clusters)], FOLDS, trial, s)) for s in range(seed_count)
    ]
    crossed, forward = np.zeros((seed_count, len(clusters))), np.zeros((1, len(clusters)))
    for fold in range(FOLDS):
        for seed, assigned in enumerate(folds):
            crossed[seed, assigned == fold] = score_items(assigned != fold)[assigned == fold]
        if fold:
            forward[0, folds[0] == fold] = score_items(folds[0] < fold)[folds[0] == fold]

    def find_side(values: np.ndarray, is_tested: np.ndarray, inflation: float = 1.0) -> int:
        statistic, null = ("mean", 0.0) if labels is None else ("auc", 0.5)
        values = values[None, :, is_tested]
        columns = {}
        if labels is not None:
            columns["label"] = np.broadcast_to(labels[is_tested].astype(float), values.shape)
        codes = np.unique(clusters[is_tested], return_inverse=True)[1][None]
        test = "default" if inflation == 1 else "inverted-interval"
        options = Options(trial, 999, null_value=null, test=test, inflation=inflation)
        (result,) = catalog.evaluate(statistic, [Sample(values, codes, columns=columns)], options)
        if result.p is None or result.ci_low is None or result.p >= 0.05:
            return 0
        return int(result.ci_low > null) - int(result.ci_high < null)

    return [
        find_side(crossed, folds[0] >= 0),
        find_side(crossed, folds[0] >= 0, compute_fold_inflation(FOLDS, seed_count)),
        find_side(forward, folds[0] > 0),
        find_side(score_items(folds[0] < 2)[None], folds[0] >= 2),
    ]


def main(trial_count: int) -> None:
    """Print, in percent, the false passes upward and downward, then the power, of each scheme."""
    processes = [
        ("PC1, tie 0", partial(draw_steering, "pc1", 0.0), 1, 2.3),
        ("PC1, tie 0.9", partial(draw_steering, "pc1", 0.9), 1, 2.3),
        ("PC1, tie 0.9", partial(draw_steering, "pc1", 0.9), 20, 2.3),
        ("mean difference, tie 0.9", partial(draw_steering, "mean_difference", 0.9), 20, 2.3),
        ("probe, 30 features", partial(draw_probe, 30), 1, 0.9),
        ("probe, 1 feature", partial(draw_probe, 1), 1, 0.5),
    ]
    print(f"| fit | seeds | {' | '.join(SCHEMES)} |\n{'| --- ' * (len(SCHEMES) + 2)}|")
    for name, draw_study, seed_count, signal in processes:
        null, shifted = (
            np.array(
                [
                    evaluate_schemes(draw_study(np.random.default_rng(t), size), seed_count, t)
                    for t in range(count)
                ]
            )
            for size, count in ((0.0, trial_count), (signal, max(trial_count // 4, 1)))
        )
        rates = 100 * np.array([m.mean(axis=0) for m in (null > 0, null < 0, shifted > 0)]).T
        cells = (f"{up:.1f} / {down:.1f} / {power:.0f}" for up, down, power in rates)
        print(f"| {name} | {seed_count} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000)
