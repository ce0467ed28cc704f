"""The estimate of a mean at each level of the factor `seed`, without building a sample for each."""

from collections.abc import Sequence

import numpy as np

from harness.spec.layout import Level
from prereg.analysis.averages import SourceRows
from prereg.analysis.samples import MEANS, SEED, CellRows, CellSample
from stats.inference import ROUNDING
from stats.sample import Floats


def estimate_seed_means(rows: CellRows, data: CellSample, seeds: Sequence[Level]) -> Floats | None:
    """Return the estimate of `data`, the sample of `rows`, at each of `seeds`.

    Returns None unless the cell is a paired mean in which every item has rows at every seed.
    """
    cell = rows.cell
    if cell.statistic not in MEANS or data.grouped or cell.statistic_per:
        return None
    terms = []
    for term, runs in zip(cell.terms, rows.sources, strict=True):
        source = SourceRows.from_runs([term.source.measure], runs, [{}], len(rows.items))
        by_seed = source.sum_by_level(SEED, seeds)
        if not by_seed.counts.all():
            return None
        terms.append(term.weight * by_seed.compute_means()[term.source.measure][:, 0])
    estimates = np.sum(terms, axis=0).mean(axis=1)
    tolerances = ROUNDING * np.abs(terms).sum(axis=0).mean(axis=1)
    return np.where(np.abs(estimates - cell.null_value) > tolerances, estimates, cell.null_value)
