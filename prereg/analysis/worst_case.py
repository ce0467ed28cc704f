"""Restore the rows that `missing: drop` or a `where` on an outcome removed from a cell.

A removed row that has its values is restored as it is. A missing value is replaced by the end of
its range that moves the estimate furthest down, or furthest up.
"""

from collections.abc import Mapping
from functools import partial

import numpy as np

from prereg.analysis.columns import Columns
from prereg.analysis.samples import CellRows
from prereg.analysis.selection import SelectedRows, UndefinedError
from prereg.study.locks import Cell
from stats.sample import Floats

# These do not decrease when one value of their measure increases.
MONOTONIC_STATISTICS = ("mean", "proportion", "quantile", "ratio")
# These depend only on the order of the values, so they need no range.
RANK_STATISTICS = ("auc", "average_precision", "tpr_at_fpr", "spearman")
# These are largest where a value equals its counterpart.
AGREEMENT_STATISTICS = ("f1", "mcc", "kappa")


def restore_rows(cell: Cell, runs: Mapping[str, Columns], sign: int) -> CellRows:
    """Return all rows of `cell`, imputed to minimise (`sign` -1) or maximise (1) its estimate.

    Raises:
        UndefinedError: a missing value has no worst case.
    """
    return CellRows(cell, runs, partial(_impute_values, cell, sign))


def _impute_values(
    cell: Cell, sign: int, source_index: int, rows: SelectedRows, name: str
) -> Floats | float:
    source = cell.sources[source_index]
    term_index, is_second_source = divmod(source_index, 2 if cell.terms[0].over else 1)
    is_raised = sign * cell.terms[term_index].weight > 0
    low, high = _find_value_range(cell, rows, source.measure if cell.reference else name)
    names = cell.list_columns(source)
    # A corrected mean estimates the labels' mean, so a judge and its labels get the same value.
    if cell.reference or (cell.statistic in MONOTONIC_STATISTICS and names == [name]):
        if cell.statistic == "ratio" and low < 0:
            raise UndefinedError(f'"{name}" is missing, and has no declared minimum of 0 or more')
        values: Floats | float = high if is_raised != bool(is_second_source) else low
    elif len(names) == 2 and name in names and (cell.label or source.against):
        # An association is largest when a value is high wherever its counterpart is high.
        counterpart = rows.values[names[1 - names.index(name)]]
        observed = counterpart[rows.keep & np.isfinite(counterpart)]
        is_high = counterpart > (observed.mean() if observed.size else 0.0)
        values = np.where(is_high == is_raised, high, low)
        if is_raised and cell.statistic in AGREEMENT_STATISTICS:
            values = np.where(np.isfinite(counterpart), counterpart, values)
    else:
        raise UndefinedError(f'"{name}" is missing, and has no worst value for {cell.statistic}')
    if not np.isfinite(values).all():
        raise UndefinedError(f'"{name}" is missing, and the run\'s `ranges` give it no worst value')
    return values


def _find_value_range(cell: Cell, rows: SelectedRows, name: str) -> tuple[float, float]:
    """Return the declared range of `name`, or the range that its statistic or values imply."""
    if name in rows.columns.run.ranges:
        low, high = rows.columns.run.ranges[name]
        if cell.statistic not in RANK_STATISTICS or name == cell.label:
            return -np.inf if low is None else low, np.inf if high is None else high
    observed = rows.values[name][np.isfinite(rows.values[name])]
    if cell.statistic == "proportion" or (observed.size and np.isin(observed, (0, 1)).all()):
        return 0.0, 1.0
    if cell.statistic in RANK_STATISTICS and observed.size:
        margin = float(np.ptp(observed)) or 1.0
        return float(observed.min()) - margin, float(observed.max()) + margin
    return -np.inf, np.inf
