"""Fingerprint a results file, so that `seen_results` recognizes it in any order and format."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from harness.errors import InputError
from prereg import readers
from prereg.study.item_tables import join_ids
from prereg.study.result_identity import (
    MAX_FINGERPRINT_ROWS,
    Floats,
    fingerprint_rows,
    fingerprint_values,
)


def compute_fingerprints(
    rows: readers.RowSource, id_columns: Sequence[str], measures: Sequence[str]
) -> tuple[str, ...]:
    """Return the fingerprints of each of `measures` in `rows`, with and without `id_columns`.

    A file of more than MAX_FINGERPRINT_ROWS rows has none, and nor does a non-numeric column.
    """
    ids: list[str] = []
    parts: dict[str, list[Floats]] = {measure: [] for measure in measures}
    for batch in rows.iter_batches([*id_columns, *measures]):
        if len(ids) + len(batch) > MAX_FINGERPRINT_ROWS:
            return ()
        ids += join_ids([batch.get_texts(column) for column in id_columns]).to_pylist()
        for measure in list(parts):
            try:
                parts[measure].append(batch.get_numbers(measure, allow_missing=True))
            except InputError:
                del parts[measure]
    if not ids:
        return ()
    # Items are numbered by their first row.
    item_indices = np.asarray(pa.array(ids).dictionary_encode(null_encoding="encode").indices)
    row_counts, order = np.bincount(item_indices), np.argsort(item_indices, kind="stable")
    row_count = row_counts[0] if np.ptp(row_counts) == 0 else 1
    fingerprints = []
    for values in map(np.concatenate, parts.values()):
        fingerprints.append(fingerprint_rows(ids, values))
        fingerprints += fingerprint_values(values[order].reshape(-1, row_count))
    return tuple(dict.fromkeys(fingerprints))
