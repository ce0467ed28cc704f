"""Combine sources of error: crossed margins, and the correlated parts of a sum."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
lazy from scipy.special import stdtrit

from stats.inference import HalfWidths
from stats.resampling.clusters import ClusterDesign
from stats.sample import Floats

_MIN_RESIDUAL_SHARE = 0.25


def compute_t_quantile(degrees_of_freedom: float, tail: float) -> float:
    """Return the value that Student's t exceeds with probability `tail`."""
    return abs(float(stdtrit(degrees_of_freedom, min(tail, 0.5))))


def compute_norm(values: Floats) -> float:
    """Return the Euclidean norm of `values` without overflow or underflow."""
    scale = float(np.abs(values).max())
    return scale * math.sqrt(float(((values / scale) ** 2).sum())) if scale else 0.0


@dataclass(frozen=True)
class CrossedVariance:
    """The variance of an estimate, split into one part per margin and a residual.

    Each margin's variance contains the residual of the intersections, so their plain sum would
    count it twice.

    retained_shares: the share of each margin's variance that is not the residual
    residual_error:  the standard error from the residual, 0 for a single margin
    """

    retained_shares: tuple[float, ...]
    residual_error: float
    residual_degrees_of_freedom: float

    def join_half_widths(self, margins: Sequence[HalfWidths]) -> HalfWidths:
        """Return the half-widths of the estimate, given those of its `margins`."""
        if len(margins) == 1:
            return margins[0]

        def compute_half_widths(tail: float) -> tuple[float, float]:
            quantile = compute_t_quantile(self.residual_degrees_of_freedom, tail)
            lower = upper = quantile * self.residual_error
            for margin, share in zip(margins, self.retained_shares, strict=True):
                if share:
                    margin_lower, margin_upper = margin(tail)
                    lower = math.hypot(lower, math.sqrt(share) * margin_lower)
                    upper = math.hypot(upper, math.sqrt(share) * margin_upper)
            return lower, upper

        return compute_half_widths


SINGLE_MARGIN = CrossedVariance((1.0,), 0.0, 1.0)


def split_crossed_variance(
    design: ClusterDesign, margin_influence: Sequence[Floats], unit_influence: Floats
) -> CrossedVariance:
    """Split the variance as in a two-way analysis of variance.

    margin_influence: for each margin of the crossed `design`, its clusters' influence values
    unit_influence:   the influence values of the intersections
    """
    errors = [compute_norm(influence) for influence in margin_influence]
    unit_error = compute_norm(unit_influence)
    # The share of a margin's variance that also appears between the intersections.
    unit_squares = float((np.bincount(design.unit) ** 2).sum())
    overlaps = [unit_squares / float((np.bincount(codes) ** 2).sum()) for codes in design.clusters]
    degrees_of_freedom = design.units - sum(design.sizes) + 1
    if not unit_error or degrees_of_freedom < 1 or 1 - sum(overlaps) < _MIN_RESIDUAL_SHARE:
        return CrossedVariance((1.0,) * len(errors), 0.0, 1.0)
    explained = sum(o * (e / unit_error) ** 2 for o, e in zip(overlaps, errors, strict=True))
    residual_share = max(1 - explained, 0.0) / math.prod(1 - overlap for overlap in overlaps)
    residual_error = unit_error * math.sqrt(residual_share)
    retained_shares = tuple(
        max(1 - (1 - 1 / size) * (residual_error / error) ** 2, 0.0) if error else 0.0
        for error, size in zip(errors, design.sizes, strict=True)
    )
    return CrossedVariance(retained_shares, residual_error, degrees_of_freedom)


def compute_correlations(influence: Floats) -> Floats:
    """Return the correlation matrix of the rows of `influence`; 0 for a row without spread."""
    unit_rows = np.array([row / (compute_norm(row) or 1.0) for row in influence])
    correlations: Floats = np.einsum("ig,jg->ij", unit_rows, unit_rows)
    np.fill_diagonal(correlations, 1.0)
    return correlations


def join_correlated(parts: Sequence[HalfWidths], correlations: Floats) -> HalfWidths:
    """Return the half-widths of a sum of `parts`, by Zou and Donner's method (MOVER)."""
    if len(parts) == 1:
        return parts[0]
    matrix = correlations.tolist()

    def join_side(half_widths: Sequence[float]) -> float:
        scale = max(map(abs, half_widths))
        if not 0 < scale < math.inf:
            return scale
        scaled = [half_width / scale for half_width in half_widths]
        square = sum(
            a * b * correlation
            for a, row in zip(scaled, matrix, strict=True)
            for b, correlation in zip(scaled, row, strict=True)
        )
        return math.copysign(scale * math.sqrt(max(square, 0.0)), sum(scaled))

    def compute_half_widths(tail: float) -> tuple[float, float]:
        lower, upper = zip(*(part(tail) for part in parts), strict=True)
        return join_side(lower), join_side(upper)

    return compute_half_widths
