"""ContextCite (Cohen-Wang et al., 2024): attribute a response to the parts of its passage."""

import math
from collections.abc import Sequence

import numpy as np
lazy from sklearn.linear_model import Lasso

from harness.spec.requests import Reading
from harness.tasks.splits import Mask

LASSO_PENALTY = 0.01


def draw_ablations(rng: np.random.RandomState, ablation_count: int, source_count: int) -> Mask:
    """Return an `ablation_count` x `source_count` mask of the sources that are retained."""
    return rng.random_sample((ablation_count, source_count)) < 0.5


def compute_reliance(source_masks: Mask, readings: Sequence[Reading]) -> float:
    """Return the largest Lasso weight of `source_masks` on the response's log-odds per token."""
    log_odds = [
        _compute_log_odds(r.sequences[0].log_prob) / len(r.sequences[0].table) for r in readings
    ]
    return float(
        Lasso(LASSO_PENALTY, tol=1e-9, max_iter=100_000).fit(source_masks, log_odds).coef_.max()
    )


def _compute_log_odds(log_prob: float) -> float:
    return log_prob - math.log(-math.expm1(min(log_prob, -1e-7)))
