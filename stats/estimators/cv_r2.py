"""The R^2 of pooled out-of-fold predictions by least squares, refitted in each resample."""

import math
from collections.abc import Sequence

import numpy as np

from stats.estimators.regression import compute_gram_matrices, solve_least_squares, standardize_rows
from stats.inference import InferenceMethods
from stats.resampling.clusters import ClusterDesign, Weighted
from stats.resampling.estimator import Estimator, flatten_series
from stats.resampling.rng import Counts, compile_kernel
from stats.sample import Floats, Ints, Options, Sample


def build_methods(samples: Sequence[Sample], options: Options) -> list[InferenceMethods]:
    """Return the inference methods of each of the `samples`."""
    return [_build_cell_methods(sample, options) for sample in samples]


def _build_cell_methods(sample: Sample, options: Options) -> InferenceMethods:
    design = ClusterDesign(sample.clusters)
    full = _build_series(sample, "predictors", design)
    if "baseline" in sample.columns:
        baseline = _build_series(sample, "baseline", design)
        r2 = Estimator(sample, design, options, lambda counts: full(counts) - baseline(counts))
        maximum = math.inf
    else:
        r2, maximum = Estimator(sample, design, options, full), 1.0
    return InferenceMethods(
        r2.estimate,
        r2.intervals,
        limits=r2.compute_limits(-math.inf, maximum),
        why_undefined="the measure is constant",
        influence=r2.get_influence,
    )


def _build_series(sample: Sample, key: str, design: ClusterDesign) -> Weighted:
    predictors, fits = flatten_series(sample.columns[key]), []
    for index, (outcome, folds_by) in enumerate(
        zip(flatten_series(sample.values), flatten_series(sample.columns["folds_by"]), strict=True)
    ):
        fold_names, folds = np.unique(folds_by, return_inverse=True)
        if len(fold_names) < 2:
            raise ValueError('"folds_by" needs at least two values among the selected items.')
        # A segment is the items of one unit in one fold.
        segments, segment = np.unique(design.unit * len(fold_names) + folds, return_inverse=True)
        rows = standardize_rows(predictors[:, index], outcome)
        grams = compute_gram_matrices(rows, segment, len(segments))
        fits.append(
            (
                grams,
                segments // len(fold_names),
                segments % len(fold_names),
                len(fold_names),
                rows.shape[1],
            )
        )

    def compute_scores(counts: Counts) -> Floats:
        out = np.empty((len(fits), len(counts)))
        for arguments, row in zip(fits, out, strict=True):
            _compute_cv_r2(counts, *arguments, row)
        return out

    return compute_scores


@compile_kernel
def _compute_cv_r2(
    counts: Counts,
    grams: Floats,
    units: Ints,
    segment_folds: Ints,
    folds: int,
    size: int,
    out: Floats,
) -> None:
    entry_count = size * size
    training, contrast = np.zeros(entry_count), np.zeros(size)
    for resample in range(len(counts)):
        fold_grams, total = np.zeros((folds, entry_count)), np.zeros(entry_count)
        for segment in range(len(grams)):
            weight, fold = float(counts[resample, units[segment]]), segment_folds[segment]
            for entry in range(entry_count):
                fold_grams[fold, entry] += weight * grams[segment, entry]
        for fold in range(folds):
            for entry in range(entry_count):
                total[entry] += fold_grams[fold, entry]
        squared_error = 0.0
        for fold in range(folds):
            for entry in range(entry_count):
                training[entry] = total[entry] - fold_grams[fold, entry]
            if not solve_least_squares(training, contrast):
                squared_error = np.nan
            for row in range(size):
                for column in range(size):
                    squared_error += (
                        contrast[row] * contrast[column] * fold_grams[fold, row * size + column]
                    )
        total_squares = total[-1] - total[size - 1] * total[size - 1] / total[0]
        out[resample] = (
            1 - squared_error / total_squares if total_squares > 1e-11 * total[0] else np.nan
        )
