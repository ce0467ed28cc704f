"""Encode rows and readings as the tables of a ledger part."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from harness.spec.layout import Indices, Level, StageLayout
from harness.spec.ragged import Ragged, compute_offsets
from harness.spec.requests import TOKEN_COLUMNS, Ids, Reading, Request, Vectors
from harness.spec.sweeps import SweepReadings, SweepRequests
from ledgers.canonical_json import hash_bytes
from ledgers.journal import RowRange

RESERVED_COLUMNS = ("item", "row", "requests", "prompt_sha256")
KEY_COLUMNS = ("row", "request", "sequence")
ID_COLUMNS = ("token", "top_token")


@dataclass(frozen=True, eq=False)
class Part:
    """The contents of the ledger files for the rows `row_range`."""

    row_range: RowRange
    instances: pa.Table
    tokens: pa.Table
    arrays: dict[str, Vectors]


def compute_label_codes(
    stage: StageLayout, items: Indices, row_range: RowRange
) -> dict[str, NDArray[np.int32]]:
    """Return, for each row of `row_range`, the index of its item and of each of its levels."""
    offsets, conditions = np.divmod(np.arange(row_range.start, row_range.stop), stage.grid.size)
    levels = {name: codes[conditions] for name, codes in stage.grid.codes.items()}
    return {"item": items[offsets].astype(np.int32), **levels}


def build_level_array(levels: Sequence[Level]) -> pa.Array:
    """Return `levels` as an array. Levels of mixed types become text."""
    types = set(map(type, levels))
    return pa.array(levels if len(types) == 1 or types == {int, float} else map(str, levels))


def build_instance_table(
    stage: StageLayout,
    ids: pa.StringArray,
    items: Indices,
    row_range: RowRange,
    measures: Mapping[str, NDArray[np.float64]],
) -> pa.Table:
    """Return the item, levels and `measures` of each row of `row_range`.

    `items` are the stage's indices into `ids`. A measure that is not finite becomes null.
    """
    codes = compute_label_codes(stage, items, row_range)
    first, last = int(codes["item"][0]), int(codes["item"][-1])
    columns = {"item": pa.DictionaryArray.from_arrays(codes["item"] - first, ids[first : last + 1])}
    for name, levels in stage.grid.factors.items():
        columns[name] = pa.DictionaryArray.from_arrays(codes[name], build_level_array(levels))
    for name in stage.measures:
        columns[name] = pa.array(measures[name], mask=~np.isfinite(measures[name]))
    return pa.table(columns)


def hash_prompts(requests: Sequence[Request]) -> str:
    """Return the SHA-256 of the JSON list of the prompts of `requests`."""
    return _hash_prompt_ids(tuple(request.prompt for request in requests))


def encode_row_part(
    row_range: RowRange,
    instances: pa.Table,
    requests: Sequence[Sequence[Request]],
    readings: Sequence[Sequence[Reading]],
    keep_arrays: bool,
) -> Part:
    """Return the part of `instances`, with the `requests` and `readings` of each of its rows."""
    by_request = {
        (row, request_index): reading
        for row, row_readings in enumerate(readings, row_range.start)
        for request_index, reading in enumerate(row_readings)
    }
    by_sequence = {
        (*key, sequence_index): tokens
        for key, reading in by_request.items()
        for sequence_index, tokens in enumerate(reading.sequences)
    }
    sequences = by_sequence.values()
    token_table = _build_token_table(
        np.array(list(by_sequence), dtype=np.int64).reshape(-1, len(KEY_COLUMNS)),
        np.array([tokens.table.shape for tokens in sequences], dtype=np.int64).reshape(-1, 2),
        np.concatenate([np.empty(0, np.float32), *(tokens.table.ravel() for tokens in sequences)]),
        pa.array([tokens.stop for tokens in sequences], pa.string()),
        pa.array([tokens.text for tokens in sequences], pa.string()),
    )
    arrays = {
        f"{row}/{request_index}/{name}": array
        for (row, request_index), reading in (by_request.items() if keep_arrays else ())
        for name, array in reading.arrays.items()
    }
    request_counts = pa.array(map(len, requests), pa.int32())
    digests = pa.array(map(hash_prompts, requests), pa.string())
    instances = _add_request_columns(instances, row_range, request_counts, digests)
    return Part(row_range, instances, token_table, arrays)


def encode_sweep_part(
    row_range: RowRange,
    instances: pa.Table,
    requests: Sequence[SweepRequests],
    readings: Sequence[SweepReadings],
) -> Part:
    """Return the part of `instances`, with the `requests` and `readings` of each of its items."""
    starts = accumulate((len(item.mask) for item in readings[:-1]), initial=row_range.start)
    flattened = map(_flatten_sweep_readings, starts, readings, strict=True)
    keys, shapes, values = map(np.concatenate, zip(*flattened, strict=True))
    nulls = pa.nulls(len(keys), pa.string())
    token_table = _build_token_table(keys, shapes, values, nulls, nulls)

    # Group 0 holds the rows without requests, and group i the other rows of item i - 1.
    prompts = [[], *([sweep.request for sweep in item.sweeps] for item in requests)]
    groups = np.concatenate([item.mask * index for index, item in enumerate(requests, 1)])
    request_counts = pa.array(map(len, prompts), pa.int32()).take(groups)
    encoded = pa.array(map(hash_prompts, prompts), pa.string()).dictionary_encode()
    instances = _add_request_columns(instances, row_range, request_counts, encoded.take(groups))
    return Part(row_range, instances, token_table, {})


@lru_cache(maxsize=1024)
def _hash_prompt_ids(prompts: tuple[Ids, ...]) -> str:
    return hash_bytes(json.dumps(prompts, separators=(",", ":")).encode())


def _add_request_columns(
    instances: pa.Table, row_range: RowRange, request_counts: pa.Array, digests: pa.Array
) -> pa.Table:
    return (
        instances.add_column(0, "row", pa.array(np.arange(row_range.start, row_range.stop)))
        .append_column("requests", request_counts)
        .append_column("prompt_sha256", digests)
    )


def _flatten_sweep_readings(
    start: int, readings: SweepReadings
) -> tuple[Indices, Indices, Vectors]:
    """Return the first three arguments of `_build_token_table`, for rows from `start` on."""
    rows = start + np.flatnonzero(readings.mask)
    tables = {
        (request_index, sequence_index): table
        for request_index, request_tables in enumerate(readings.tables)
        for sequence_index, table in enumerate(request_tables)
    }
    row_keys = np.array(list(tables), dtype=np.int64).reshape(-1, 2)
    row_shapes = np.array([t.shape[1:] for t in tables.values()], dtype=np.int64).reshape(-1, 2)
    keys = np.column_stack([rows.repeat(len(tables)), np.tile(row_keys, (len(rows), 1))])
    row_values = (table.reshape(len(rows), -1) for table in tables.values())
    values = np.hstack([np.empty((len(rows), 0), np.float32), *row_values])
    return keys, np.tile(row_shapes, (len(rows), 1)), values.ravel()


def _build_token_table(
    keys: Indices, shapes: Indices, values: Vectors, stops: pa.Array, texts: pa.Array
) -> pa.Table:
    """Return a table row for each token. The arguments have an entry for each sequence.

    `keys` holds KEY_COLUMNS, `shapes` the shape of each `Tokens.table`, and `values` the
    concatenation of those tables.
    """
    lengths = shapes[:, 0]
    positions = Ragged.from_ranges(np.zeros_like(lengths), lengths)
    sequence_indices = positions.list_indices
    value_offsets = compute_offsets(shapes[sequence_indices, 1])
    columns = {name: keys[sequence_indices, index] for index, name in enumerate(KEY_COLUMNS)}
    columns["position"] = positions.values
    for index, name in enumerate(TOKEN_COLUMNS):
        column = values[value_offsets[:-1] + index]
        columns[name] = column.astype(np.int32) if name in ID_COLUMNS else column
    watched = Ragged.from_ranges(value_offsets[:-1] + len(TOKEN_COLUMNS), value_offsets[1:])
    columns["watched"] = pa.ListArray.from_arrays(
        watched.offsets.astype(np.int32), values[watched.values]
    )
    # Only the last token of a sequence holds its stop reason and text.
    last_only = pa.array(sequence_indices, mask=positions.values < lengths[sequence_indices] - 1)
    return pa.table(columns | {"stop": stops.take(last_only), "text": texts.take(last_only)})
