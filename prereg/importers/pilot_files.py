"""Read the results that a plan is drafted from as tables of text."""

import json
from contextlib import suppress
from dataclasses import dataclass

import pandas as pd
import pyarrow as pa

from harness.errors import InputError
from prereg import readers
from prereg.readers.rows import TABLE_KIND
from prereg.study.result_identity import MAX_FINGERPRINT_ROWS

# This column of a log holds lists, which the table has as JSON text.
LIST_COLUMN = "choices"


@dataclass(frozen=True)
class PilotFile:
    """A file's opened `rows`, with their single values as the text columns of `table`."""

    rows: readers.RowSource
    table: pd.DataFrame
    numeric_columns: list[str]


def read_pilot_file(rows: readers.RowSource) -> PilotFile:
    """Read each column of `rows` that holds single values as text.

    Raises:
        InputError: The file has no rows, or too many.
    """
    texts: dict[str, list[pa.Array]] = {name: [] for name in rows.columns}
    numeric, row_count = list(rows.columns), 0
    for batch in rows.iter_batches(rows.columns):
        if (row_count := row_count + len(batch)) > MAX_FINGERPRINT_ROWS:
            raise InputError(
                f"{rows.name} has more than {MAX_FINGERPRINT_ROWS:,} rows. Draft from fewer."
            )
        for name, parts in texts.items():
            if name == LIST_COLUMN and rows.kind != TABLE_KIND:
                lists = batch.arrays[name].to_pylist()
                parts.append(pa.array([value and json.dumps(value) for value in lists], "string"))
                continue
            with suppress(InputError):
                parts.append(batch.get_texts(name))
        numeric = [name for name in numeric if _is_numeric(batch, name)]
    columns = {name: parts for name, parts in texts.items() if sum(map(len, parts)) == row_count}
    if not (row_count and columns):
        raise InputError(f"{rows.name} has no rows. Add the pilot's results.")
    table = pa.table({name: pa.chunked_array(parts) for name, parts in columns.items()}).to_pandas()
    return PilotFile(rows, table, [n for n in numeric if n in columns and table[n].notna().any()])


def _is_numeric(batch: readers.Batch, name: str) -> bool:
    with suppress(InputError):
        batch.get_numbers(name, allow_missing=True)
        return True
    return False


def serialize_items(items: pd.DataFrame, is_log: bool) -> bytes:
    """Return `items` as JSON Lines. If `is_log`, their choices become lists again."""
    lines = []
    for item in pa.Table.from_pandas(items, preserve_index=False).to_pylist():
        if is_log and item.get(LIST_COLUMN):
            item[LIST_COLUMN] = json.loads(item[LIST_COLUMN])
        present = {name: value for name, value in item.items() if value is not None}
        lines.append(json.dumps(present, ensure_ascii=False) + "\n")
    return "".join(lines).encode()
