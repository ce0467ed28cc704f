"""How far a cell's figures can move through errors that the mean of a sample does not show."""

from collections.abc import Iterator, Sequence

import numpy as np

from harness.spec.layout import Indices
from prereg.analysis.samples import compute_item_effects
from prereg.analysis.seeds import estimate_seed_means
from prereg.audit.contrasts import CellContrast, StageReplay
from replay.sampling import Stratum
from stats.sample import Floats

# How many single rows are tried, where the most influential ones need not be the most extreme.
PROBE_COUNT = 8


def bound_missed_rows(contrast: CellContrast, missable: Sequence[int]) -> float:
    """Return the shift of the estimate if the `missable` rows of each stratum were altered.

    Their true values are assumed to lie within the range of the stratum's stored values.
    """
    pairs = zip(contrast.strata, missable, strict=False)
    return sum(max(_iter_shifts(contrast, *pair), default=0.0) for pair in pairs if pair[1])


def measure_fragile_share(contrast: CellContrast, error: float) -> float:
    """Return the share of the cell's items whose effect is within `error` of 0."""
    effects = compute_item_effects(contrast.select_rows().build_sample().sample)
    return float(np.mean(np.abs(effects) <= error)) if error else 0.0


def count_fragile_seeds(contrast: CellContrast, error: float) -> int:
    """Return how many seeds have an estimate that may be within `error` of the null value."""
    rows = contrast.select_rows()
    means = estimate_seed_means(rows, rows.build_sample(), seeds := rows.list_seeds())
    if means is None:
        return len(seeds) if error else 0
    return int(np.count_nonzero(np.abs(means - contrast.cell.null_value) < error))


def _iter_shifts(contrast: CellContrast, stratum: Stratum, count: int) -> Iterator[float]:
    """Yield the absolute shift from moving `count` rows to each end of each measure's range."""
    rows, (values, measure_indices) = stratum.list_rows(), contrast.read_stage_values(stratum)

    def measure_shift(selected: Indices, measure_index: int, value: float) -> float:
        selected = np.sort(selected)
        replaced: Floats = values[selected]
        replaced[:, measure_index] = value
        stage = StageReplay(rows[selected], replaced, selected)
        substitution = [(stratum, stage.rows)]
        return abs(contrast.measure_shift(substitution, {(stratum.attempt, stratum.stage): stage}))

    for index in measure_indices:
        column = values[:, index]
        order = np.argsort(column)[: np.isfinite(column).sum()]
        if not len(order):
            continue
        low, high = (0, 1) if np.isin(column[order], (0, 1)).all() else column[order[[0, -1]]]
        for end, extremes in ((high, order[:count]), (low, order[-count:])):
            yield measure_shift(extremes, index, end)
            if not contrast.is_linear:
                probes = order[np.linspace(0, len(order) - 1, PROBE_COUNT, dtype=np.int64)]
                yield count * max(measure_shift(np.array([row]), index, end) for row in probes)
