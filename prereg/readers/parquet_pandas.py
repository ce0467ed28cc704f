"""Parquet files and pandas data frames, whose columns are typed."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
lazy import pandas as pd
lazy import pyarrow.parquet as pq

from prereg.readers.input_file import InputFile
from prereg.readers.json_objects import to_array
from prereg.readers.rows import Batch, RowSource, build_locator, index_columns

_BATCH_ROWS = 1 << 19


def read_parquet(file: InputFile, batch_rows: int = _BATCH_ROWS) -> RowSource:
    """Open `file` for streaming, in batches of `batch_rows`."""
    with pq.ParquetFile(file.path) as parquet_file:
        headers = parquet_file.schema_arrow.names
    indices = index_columns(headers, file.name)

    def read_batches(columns: Sequence[str]) -> Iterator[Batch]:
        selected = {column: headers[indices[column]] for column in columns}
        start_number = 1
        with pq.ParquetFile(
            file.path, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        ) as parquet_file:
            for block in parquet_file.iter_batches(batch_rows, columns=list(selected.values())):
                arrays = {column: block[header] for column, header in selected.items()}
                row_numbers = range(start_number, start_number + len(block))
                yield Batch(arrays, len(block), build_locator(f"{file.name}, row", row_numbers))
                start_number = row_numbers.stop

    return RowSource(file.name, tuple(indices), read_batches)


def read_frame(frame: pd.DataFrame, name: str) -> RowSource:
    """Open `frame`. A named index is a column, and messages identify rows by index label."""
    index_names = [level for level in frame.index.names if level and level not in frame.columns]
    flat_frame = frame.reset_index(index_names) if index_names else frame
    indices = index_columns([str(header) for header in flat_frame.columns], name)

    def read_batches(columns: Sequence[str]) -> Iterator[Batch]:
        for start in range(0, len(flat_frame), _BATCH_ROWS):
            block = flat_frame.iloc[start : start + _BATCH_ROWS]
            arrays = {
                column: _convert_series(block.iloc[:, indices[column]], f'{name}, "{column}"')
                for column in columns
            }
            labels: Any = frame.index[start : start + _BATCH_ROWS]
            yield Batch(arrays, len(block), build_locator(f"{name}, row", labels))

    return RowSource(name, tuple(indices), read_batches)


def _convert_series(series: pd.Series[Any], location: str) -> pa.Array:
    if series.dtype != np.dtype(object):
        return pa.array(series, from_pandas=True)
    return to_array(series.where(series.notna(), None).tolist(), location)
