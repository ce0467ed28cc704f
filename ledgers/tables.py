"""Serialize ledger parts: Parquet for rows, safetensors for arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import safetensors.numpy
from numpy.typing import NDArray
from pyarrow import parquet

from ledgers.arrow_buffers import copy_to_arrow
from ledgers.errors import RecordError
from ledgers.record import Record

type Arrays = Mapping[str, NDArray[Any]]

MAX_PART_VALUES = 2**28
MAX_PART_BYTES = 2**30


def serialize_table(table: pa.Table) -> bytes:
    """Return `table` as a Parquet file."""
    sink = pa.BufferOutputStream()
    label_columns = [field.name for field in table.schema if not pa.types.is_floating(field.type)]
    parquet.write_table(
        table, sink, compression="zstd", use_dictionary=label_columns, store_schema=False
    )
    return bytes(sink.getvalue())


def read_table(
    record: Record, name: str, columns: Sequence[str] | None = None, row_count: int | None = None
) -> pa.Table:
    """Read `columns` of the Parquet file `name` in `record`, which must have `row_count` rows.

    Text stays dictionary-encoded, so that a small file cannot decompress into a huge table.

    Raises:
        RecordError: if the file is malformed, exceeds a limit, or has other columns or rows.
    """
    reader = copy_to_arrow(record.read(name))
    try:
        metadata = parquet.read_metadata(reader)
        groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
        chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
        value_count = sum(chunk.num_values for chunk in chunks)
        byte_count = sum(chunk.total_uncompressed_size for chunk in chunks)
        if value_count > MAX_PART_VALUES or byte_count > MAX_PART_BYTES:
            raise RecordError(
                f"{name} decompresses to {value_count:,} values and {byte_count:,} bytes; the "
                f"limits are {MAX_PART_VALUES:,} and {MAX_PART_BYTES:,}."
            )
        text_columns = [
            column.path for column in metadata.schema if column.physical_type == "BYTE_ARRAY"
        ]
        file = parquet.ParquetFile(reader, metadata=metadata, read_dictionary=text_columns)
        if missing := set(columns or ()) - set(file.schema_arrow.names):
            raise RecordError(f"{name} lacks the column {min(missing)!r}.")
        table = file.read(columns)
    except (pa.ArrowException, OSError) as error:
        raise RecordError(f"{name} is not a readable Parquet file: {error}") from None
    if row_count is not None and len(table) != row_count:
        raise RecordError(f"{name} has {len(table):,} rows, and the journal lists {row_count:,}.")
    return table


def serialize_arrays(arrays: Arrays) -> bytes:
    """Return `arrays` as a safetensors file."""
    return safetensors.numpy.save({k: np.asarray(v, order="C") for k, v in arrays.items()})


def read_arrays(record: Record, name: str) -> Arrays:
    """Read the safetensors file `name` in `record`.

    Raises:
        RecordError: if the file is malformed.
    """
    try:
        return safetensors.numpy.load(record.read(name))
    except (safetensors.SafetensorError, KeyError) as error:
        raise RecordError(f"{name} is not a readable safetensors file: {error}") from None
