"""Read the reference labels that correct a judge, for the rows of the judge's measure."""

import numpy as np
import pyarrow.compute as pc

from harness.spec.layout import Indices, StageLayout
from prereg.analysis.columns import Columns, Mask
from stats.sample import Floats


def read_reference_values(
    reference: Columns,
    name: str,
    judge: Columns,
    stage: StageLayout,
    items: Indices,
    conditions: Indices,
) -> Floats:
    """Return the labels `name` of `reference` for `items` x `conditions` of `judge`'s `stage`.

    An item outside the labelled clusters gets a copy of a real label, which no estimate uses.
    """
    aligned = _align_items(reference, judge, items)
    is_labelled = reference.build_labelled_mask([name])[aligned]
    has_rows = np.isin(aligned, reference.find_items(reference.find_stages([name])))
    values = np.full((len(items), len(conditions)), np.nan)
    selected = is_labelled & has_rows
    values[selected] = reference.read_values(name, stage, aligned[selected], conditions)
    values[~is_labelled] = next(iter(values[np.isfinite(values)]), 0.0)
    return values


def build_reference_mask(reference: Columns, name: str, judge: Columns, items: Indices) -> Mask:
    """Return which `items` of `judge` are in the clusters where `reference` has labels `name`."""
    return reference.build_labelled_mask([name])[_align_items(reference, judge, items)]


def _align_items(reference: Columns, judge: Columns, items: Indices) -> Indices:
    return np.asarray(pc.index_in(judge.table.ids.take(items), reference.table.ids), np.int64)
