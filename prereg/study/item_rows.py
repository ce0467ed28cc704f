"""Recognize items by their whole rows, where no single column identifies them.

The operands of an arithmetic benchmark and the slots of a prompt template are such items.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prereg.study.item_identity import ItemSet
from prereg.study.item_text import Keys, Mask

HASH_MULTIPLIER = 1_000_003


def match_rows(items: ItemSet, others: ItemSet, reference: ItemSet) -> Mask:
    """Return which of `items` equal one of `others` in every column of `reference` but the id.

    `reference` is `items` or `others`, and its columns must hold the whole content of an item.
    Columns are paired by name, or else by position if both tables have the same number.
    """
    key_columns, other_key_columns = items.text.value_keys, others.text.value_keys
    names = other_names = list(reference.text.value_keys)
    if not set(names) <= key_columns.keys() & other_key_columns.keys():
        names, other_names = list(key_columns), list(other_key_columns)
    if not names or len(names) != len(other_names):
        return np.zeros(len(items.indices), dtype=np.bool_)
    is_matched = pc.is_in(
        pa.array(_hash_rows(items, names)), pa.array(_hash_rows(others, other_names))
    )
    return np.array(is_matched, dtype=np.bool_)


def _hash_rows(items: ItemSet, names: list[str]) -> Keys:
    keys = np.zeros(len(items.indices), dtype=np.int64)
    for name in names:
        keys = keys * HASH_MULTIPLIER + items.text.value_keys[name][items.indices]
    return keys
