"""Build items that are pairs: each source in a file of contexts, with each bystander."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from harness.errors import InputError
from harness.spec.items import Table

SIDES = ("source", "bystander")
MAX_PAIRS = 1_000_000


def build_pairs(contexts: Table, source_column: str) -> pa.Table:
    """Pair each row of `contexts` that `source_column` flags with every row, as its bystander.

    A pair has its bystander's columns, and its source's as `source_COLUMN`.

    Raises:
        InputError: if that gives no pair, or more than MAX_PAIRS.
    """
    source_indices = [item.index for item in contexts.items if item.flag(source_column)]
    if not 0 < len(source_indices) * len(contexts) <= MAX_PAIRS:
        raise InputError(
            f'"{source_column}" marks {len(source_indices):,} sources in {contexts.file}. They '
            f"must make 1 to {MAX_PAIRS:,} pairs with its {len(contexts):,} contexts."
        )
    sources = np.repeat(source_indices, len(contexts))
    bystanders = np.tile(np.arange(len(contexts)), len(source_indices))
    columns = {}
    for name in contexts.columns.column_names:
        columns[name] = contexts.columns[name].take(bystanders)
        columns[f"source_{name}"] = contexts.columns[name].take(sources)
    columns |= {"source": contexts.ids.take(sources), "bystander": contexts.ids.take(bystanders)}
    columns["is_self"] = pa.array(sources == bystanders).cast(pa.int64())
    if "class" in columns:
        columns["same_class"] = pc.equal(columns["class"], columns["source_class"]).cast(pa.int64())
    return pa.table(columns)
