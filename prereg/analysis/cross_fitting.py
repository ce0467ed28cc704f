"""Widen the intervals of cells whose items helped to fit each other, under `fit: {folds}`.

Given its fit, each fold is an independent sample, but the folds are correlated with each other.
The factor is calibrated by simulation on the least stable fits: those in which an item's effect
is entirely its own influence on the fit. `benchmarks/cross_fitting.py` measures the result.
"""

import math

from prereg.analysis.selection import CellSelection, SelectedRows
from prereg.study.locks import RowSource, to_tuple
lazy from harness.tasks.probing.choice import DIRECT
lazy from harness.tasks.probing.exposure import LIKELIHOODS

# For a custom task that overrides `cross_fitted` and has no `fit.folds` setting.
DEFAULT_FOLDS = 5
COEFFICIENT, AVERAGED_COEFFICIENT = 1.1, 1.6
# Each pair of items in different folds is counted twice, which alone doubles the variance.
MIN_INFLATION = 1.5


def compute_inflation(selection: CellSelection) -> float:
    """Return the factor for the half-widths of the cell in `selection`: 1 without cross-fitting."""
    inflation = 1.0
    for source, parts in zip(selection.cell.sources, selection.sources, strict=True):
        for rows in parts:
            if _depends_on_cross_fit(source, rows):
                fit = rows.columns.run.settings.get("fit", {})
                factor = compute_fold_inflation(
                    fit.get("folds", DEFAULT_FOLDS), fit.get("seeds", 1)
                )
                inflation = max(inflation, factor)
    return inflation


def compute_fold_inflation(fold_count: int, seed_count: int) -> float:
    """Return the factor for `fold_count` folds, averaged over `seed_count` fold assignments.

    Averaging over assignments shrinks the naive standard error, so it needs a larger factor.
    """
    coefficient = AVERAGED_COEFFICIENT if seed_count > 1 else COEFFICIENT
    return max(coefficient * math.pow(fold_count, 0.25), MIN_INFLATION)


def _depends_on_cross_fit(source: RowSource, rows: SelectedRows) -> bool:
    run = rows.columns.run
    if not run.cross_fitted or run.task_file:
        return run.cross_fitted
    # In a built-in task, exactly the stages that apply a fit have the factor `seed`.
    predictors = to_tuple(source.where.get("predictor"))
    is_unfitted = all(name in DIRECT or name in LIKELIHOODS for name in predictors)
    return "seed" in rows.stage.grid.factors and not is_unfitted
