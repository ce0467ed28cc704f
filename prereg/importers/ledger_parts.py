"""The ledger files of imported rows: the sealed parts, and the output of each invocation."""

import os
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from harness.results.encoding import build_instance_table
from harness.results.reader import AttemptResults
from harness.spec.items import RunDesign
from harness.spec.layout import ITEMS
from ledgers.attempts import Attempt
from ledgers.errors import RecordError
from ledgers.journal import Entry, RowRange
from ledgers.paths import get_part_path
from ledgers.record import Record
from ledgers.tables import read_table, serialize_table

MAX_PART_VALUES = 2**23
MAX_WRITER_THREADS = 4
ROW = "row"

type Values = dict[str, NDArray[np.float64]]


def split_rows(design: RunDesign) -> tuple[RowRange, ...]:
    """Return the row range of each part of the imported run `design`."""
    (stage,) = design.stages.values()
    row_count = len(design.roles["all"]) * stage.grid.size
    step = max(MAX_PART_VALUES // (1 + len(stage.grid.factors) + len(stage.measures)), 1)
    starts = range(0, row_count, step)
    return tuple(RowRange(stage.name, start, min(start + step, row_count)) for start in starts)


def serialize_parts(
    design: RunDesign, directory: str, values: Values
) -> Iterator[tuple[str, bytes]]:
    """Yield the path below the attempt's `directory`, and the content, of each part of `values`."""
    (stage,) = design.stages.values()
    ids, item_indices = design.tables[ITEMS].ids, design.roles["all"]

    def serialize_part(span: RowRange) -> tuple[str, bytes]:
        measures = {name: column[span.start : span.stop] for name, column in values.items()}
        table = build_instance_table(stage, ids, item_indices, span, measures)
        return get_part_path(directory, span, "instances"), serialize_table(table)

    thread_count = min(os.process_cpu_count() or 1, MAX_WRITER_THREADS)
    with ThreadPoolExecutor(thread_count) as pool:
        yield from pool.map(serialize_part, split_rows(design), buffersize=thread_count)


def find_missing_rows(columns: Iterable[NDArray[np.float64]]) -> NDArray[np.bool_]:
    """Return which rows lack a value in at least one of `columns`."""
    first, *others = columns
    is_missing = np.isnan(first)
    for column in others:
        is_missing |= np.isnan(column)
    return is_missing


def serialize_output(values: Mapping[str, NDArray[np.float64]]) -> bytes:
    """Return a Parquet table of the rows of `values` that have a value, with their indices."""
    indices = np.flatnonzero(np.any([~np.isnan(column) for column in values.values()], axis=0))
    columns = {name: column[indices] for name, column in values.items()}
    return serialize_table(pa.table({ROW: indices, **columns}))


def list_invocation_entries(record: Record, attempt: Attempt) -> list[Entry]:
    """Return the `invoke` and `output` entries of `attempt`, in order."""
    return [
        entry
        for entry in record.entries[attempt.first.index :]
        if entry.event.attempt == attempt.number and entry.event.kind in ("invoke", "output")
    ]


def merge_outputs(record: Record, attempt: Attempt, design: RunDesign) -> Values:
    """Return, for each row and measure, the first value that an invocation of `attempt` wrote.

    Raises:
        RecordError: An output file is malformed.
    """
    (stage,) = design.stages.values()
    row_count = len(design.roles["all"]) * stage.grid.size
    merged = {measure: np.full(row_count, np.nan) for measure in stage.measures}
    entries = list_invocation_entries(record, attempt)
    for name in (name for entry in entries if entry.event.kind == "output" for name in entry.files):
        table = read_table(record, name, [ROW, *merged])
        indices = table[ROW].to_numpy()
        has_types = table.schema.types == [pa.int64(), *(pa.float64() for _ in merged)]
        if not has_types or table[ROW].null_count or ((indices < 0) | (indices >= row_count)).any():
            raise RecordError(f"{name} has a row outside the locked grid, or a non-numeric value.")
        for measure, values in merged.items():
            previous = values[indices]
            values[indices] = np.where(np.isnan(previous), table[measure].to_numpy(), previous)
    return merged


def verify_merged_outputs(results: AttemptResults) -> None:
    """Check that the sealed `results` of a command are the first values that it wrote.

    Raises:
        RecordError: An invocation has no output entry, or a sealed value is another one.
    """
    record, attempt = results.record, results.attempt
    kinds = [entry.event.kind for entry in list_invocation_entries(record, attempt)]
    if kinds != ["invoke", "output"] * (len(kinds) // 2):
        raise RecordError(f"{attempt.directory} has an invocation without exactly one output.")
    for measure, expected in merge_outputs(record, attempt, results.design).items():
        if not np.array_equal(results.read_values(measure).ravel(), expected, equal_nan=True):
            raise RecordError(
                f'{attempt.directory} seals other values of "{measure}" than the first that its '
                "command wrote."
            )
