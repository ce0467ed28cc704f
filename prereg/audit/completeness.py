"""The level `complete`: check, without a model, that an attempt's rows are the locked grid."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from harness.results.encoding import build_level_array, compute_label_codes
from harness.results.reader import AttemptResults
from harness.spec.layout import StageLayout
from ledgers.attempts import build_manifest
from ledgers.errors import RecordError
from ledgers.journal import RowRange
from ledgers.paths import MANIFEST, get_part_path


def check_complete(results: AttemptResults) -> int:
    """Return the row count of `results`. An unfinished attempt may lack rows, but has no extra row.

    Raises:
        RecordError: if a row, a label or the manifest differs from what the lock defines.
    """
    attempt, stages = results.attempt, results.design.stages
    for span in attempt.spans:
        if span.stage not in stages:
            raise RecordError(f"{results.get_part_path(span)} belongs to no locked stage.")
    part_paths = {results.get_part_path(span) for span in attempt.spans}
    for name in attempt.files.keys() - part_paths:
        if name.rpartition("/")[2].startswith("instances-"):
            raise RecordError(f"{name} has rows, but the journal gives no row range for it.")
    for stage in stages.values():
        if attempt.state == "sealed" or results.list_parts(stage):
            results.find_missing_ranges(stage)
        for span in results.list_parts(stage):
            _check_part(results, stage, span)
    if attempt.state == "sealed":
        name = f"{attempt.directory}/{MANIFEST}"
        other_files = {file: digest for file, digest in attempt.files.items() if file != name}
        if results.record.read(name) != build_manifest(attempt.lock, other_files):
            raise RecordError(f"{name} does not list the attempt's files under its lock.")
    return sum(span.stop - span.start for span in attempt.spans)


def _check_part(results: AttemptResults, stage: StageLayout, span: RowRange) -> None:
    table, name = results.read_instances(span), results.get_part_path(span)
    levels = {
        factor: build_level_array(factor_levels)
        for factor, factor_levels in stage.grid.factors.items()
    }
    levels["item"] = results.design.tables[stage.over].ids
    for column in (*levels, *stage.measures):
        if table.column_names.count(column) != 1:
            raise RecordError(f'{name} lacks the column "{column}".')
    for column, expected in compute_label_codes(
        stage, results.get_item_indices(stage), span
    ).items():
        invalid_rows = np.flatnonzero(
            _find_level_indices(table[column], levels[column]) != expected
        )
        if len(invalid_rows):
            row = invalid_rows[0]
            raise RecordError(
                f'{name}, row {row + 1}: "{column}" is {table[column][row]}, and the '
                f"locked grid has {levels[column][expected[row]]}."
            )
    tokens = get_part_path(results.attempt.directory, span, "tokens")
    if not results.attempt.imported and tokens not in results.attempt.files:
        raise RecordError(f"{tokens} is missing from its attempt.")


def _find_level_indices(column: pa.ChunkedArray, levels: pa.Array) -> np.ndarray:
    values = column.combine_chunks()
    is_dictionary = pa.types.is_dictionary(values.type)
    distinct = values.dictionary if is_dictionary else values
    if distinct.type != levels.type:
        return np.full(len(values), -1)
    indices = pc.index_in(distinct, levels)
    return np.asarray((indices.take(values.indices) if is_dictionary else indices).fill_null(-1))
