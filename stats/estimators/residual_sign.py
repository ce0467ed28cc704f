"""The share of scored items with a positive least-squares residual. A zero counts as half."""

from collections.abc import Sequence
from functools import partial

import numpy as np
lazy from scipy.special import bdtr, bdtrc

from stats.estimators.regression import compute_gram_matrices, solve_least_squares, standardize_rows
from stats.inference import InferenceMethods, PValue
from stats.resampling.clusters import ClusterDesign
from stats.resampling.estimator import Estimator, flatten_series
from stats.resampling.rng import Counts, compile_kernel
from stats.sample import Floats, Ints, Options, Sample

_FIT_ONLY, _SCORED_ONLY, _BOTH = 1, 0, 2
_RESIDUAL_TOLERANCE = 1e-9  # in standard deviations of the measure


def build_methods(samples: Sequence[Sample], options: Options) -> list[InferenceMethods]:
    """Return the inference methods of each of the `samples`."""
    return [_build_cell_methods(sample, options) for sample in samples]


def _build_cell_methods(sample: Sample, options: Options) -> InferenceMethods:
    design = ClusterDesign(sample.clusters)
    predictors, fits = flatten_series(sample.columns["predictors"]), []
    for index, (outcome, role) in enumerate(
        zip(flatten_series(sample.values), flatten_series(sample.columns["fit_where"]), strict=True)
    ):
        if not np.isin(role, (_FIT_ONLY, _SCORED_ONLY, _BOTH)).all():
            raise ValueError('"fit_where" must be 1 (fitted), 0 (scored) or 2 (both).')
        fitted, scored = role != _SCORED_ONLY, role != _FIT_ONLY
        if not fitted.any() or not scored.any():
            raise ValueError('"fit_where" must leave some items to fit and some to score.')
        rows = standardize_rows(predictors[:, index], outcome)
        grams = compute_gram_matrices(rows[fitted], design.unit[fitted], design.units)
        fits.append((grams, rows[scored], design.unit[scored]))

    def count_sides(counts: Counts) -> Floats:
        """Return series x (negative, zero, positive) x resamples."""
        out = np.zeros((len(fits), 3, len(counts)))
        for arguments, row in zip(fits, out, strict=True):
            _count_sides(counts, *arguments, row)
        return out

    def compute_shares(counts: Counts) -> Floats:
        side_counts = count_sides(counts)
        with np.errstate(invalid="ignore"):
            share: Floats = (side_counts[:, 2] + side_counts[:, 1] / 2) / side_counts.sum(axis=1)
        return share

    above = Estimator(sample, design, options, compute_shares)
    below_count, _, above_count = count_sides(np.ones((1, design.units), np.uint8))[0, :, 0]
    is_single = len(fits) == 1 and sample.weights == (1.0,) and 0 < options.null_value < 1
    sign = (
        partial(_run_sign_test, int(above_count), int(below_count), options) if is_single else None
    )
    return InferenceMethods(
        above.estimate,
        above.intervals,
        limits=above.compute_limits(0.0, 1.0),
        weaker_tests={"sign": sign},
        influence=above.get_influence,
    )


def _run_sign_test(above: int, below: int, options: Options) -> PValue:
    """Run the exact binomial test, which assumes a known fit and independent items."""
    item_count, null_value = above + below, options.null_value
    greater = float(bdtrc(above - 1, item_count, null_value)) if above else 1.0
    less = float(bdtr(above, item_count, null_value)) if below else 1.0
    tails = {"greater": greater, "less": less, "two-sided": min(2 * min(greater, less), 1.0)}
    return PValue(tails[options.alternative])


@compile_kernel
def _count_sides(counts: Counts, grams: Floats, scored: Floats, units: Ints, out: Floats) -> None:
    contrast = np.zeros(scored.shape[1])
    for resample in range(len(counts)):
        gram = np.zeros(grams.shape[1])
        for unit in range(len(grams)):
            weight = float(counts[resample, unit])
            for entry in range(len(gram)):
                gram[entry] += weight * grams[unit, entry]
        if not solve_least_squares(gram, contrast):
            continue
        for item in range(len(scored)):
            residual = 0.0
            for column in range(len(contrast)):
                residual += scored[item, column] * contrast[column]
            side = 1 + (residual > _RESIDUAL_TOLERANCE) - (residual < -_RESIDUAL_TOLERANCE)
            out[side, resample] += counts[resample, units[item]]
