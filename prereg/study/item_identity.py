"""Decide when two items are the same, whatever their file, ids, order and other columns.

Where both tables have text, an item matches if any of these holds in either direction:
1. All of its identifying text occurs in the other items.
2. One long identifying value occurs there.
3. One sentence occurs there, and so does a substantial share of that column.

Where either table has no text, or both items have none, the ids decide.
"""

import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from harness.spec.items import Table
from harness.spec.layout import Indices
from prereg.study.item_text import (
    NO_KEY,
    NUMBER_PATTERN,
    ItemText,
    Keys,
    Mask,
    TextColumn,
    TextKeys,
)

MIN_LONG_VALUE_BYTES = 60
MIN_SHARED_SHARE = 0.1
MIN_SHARED_VALUES = 3


@dataclass(frozen=True, eq=False)
class ItemSet:
    """The items at `indices` of the table behind `text`."""

    text: ItemText
    indices: Indices

    @cached_property
    def columns(self) -> list[tuple[TextColumn, TextKeys]]:
        """Each text column, with the keys of these items."""
        return [(column, column.hashed.take(self.indices)) for column in self.text.columns]

    @cached_property
    def blank_id_keys(self) -> Keys:
        """The key of the id of each item that has no identifying text, and otherwise NO_KEY."""
        byte_counts = (
            hashed.byte_counts for column, hashed in self.columns if column.is_identifying
        )
        return np.where(sum(byte_counts) == 0, self.text.id_keys[self.indices], NO_KEY)

    @cached_property
    def key_index(self) -> _KeyIndex:
        """The keys of all the text of these items."""
        return _KeyIndex(self.columns)


class ItemSetIndex:
    """An inverted index over `item_sets`, so that a query compares only plausible sets."""

    def __init__(self, item_sets: Sequence[ItemSet]) -> None:
        self._item_sets = item_sets
        self._textless_sets = {items for items in item_sets if not items.text.has_text}
        self._all_keys = _Postings([items.key_index.all_keys for items in item_sets])
        self._main_keys = _Postings([_collect_main_keys(items) for items in item_sets])

    def find_candidates(self, items: ItemSet) -> set[ItemSet]:
        """Return the sets that `items` may match. No other set matches."""
        if not items.text.has_text:
            return set(self._item_sets)
        main_keys = _collect_main_keys(items)
        positions = self._all_keys.find_positions(main_keys)
        positions |= self._main_keys.find_positions(
            _collect_keys([main_keys, items.key_index.all_keys])
        )
        return {self._item_sets[position] for position in positions} | self._textless_sets


def match_items(items: ItemSet, other_sets: Iterable[ItemSet]) -> Mask:
    """Return which of `items` are the same as an item in one of `other_sets`."""
    is_matched = np.zeros(len(items.indices), dtype=np.bool_)
    for others in other_sets:
        if items.text.has_text and others.text.has_text:
            is_matched |= _match_texts(items, others)
        else:
            is_matched |= _match_ids(items, others)
    return is_matched


def match_aligned_items(items: ItemSet, others: ItemSet) -> Mask:
    """Return whether each of `items` shares identifying text with the same position of `others`."""
    is_matched = np.zeros(len(items.indices), dtype=np.bool_)
    for (column, hashed), (other_column, other) in product(items.columns, others.columns):
        if column.is_identifying or other_column.is_identifying:
            for keys, is_complete in zip(hashed.keys, hashed.is_complete, strict=True):
                is_equal = (keys == other.keys) & (keys != NO_KEY)
                is_matched |= (is_equal & (is_complete | other.is_complete)).any(axis=0)
    return is_matched


def find_duplicate_items(
    table: Table, columns: Iterable[str], indices: Indices
) -> tuple[int, int] | None:
    """Return two of `indices` in different clusters of `table` with equal text in all `columns`.

    Only case and spacing are ignored, because a duplicate makes the plan invalid.
    """
    names = [name for name in columns if not _is_numeric(table.columns[name])]
    first_indices: dict[tuple[str, ...], int] = {}
    rows = table.columns.select(list(dict.fromkeys(names))).take(indices).to_pylist()
    for index, row in zip(indices.tolist(), rows, strict=True) if names else ():
        texts = (unicodedata.normalize("NFKC", str(value)).casefold() for value in row.values())
        first = first_indices.setdefault(tuple(" ".join(text.split()) for text in texts), index)
        if table.clusters[first] != table.clusters[index]:
            return first, index
    return None


class _Postings:
    """Maps a key to the positions of the arrays in `key_arrays` that contain it."""

    def __init__(self, key_arrays: Sequence[Keys]) -> None:
        keys = _concatenate_keys(key_arrays)
        order = np.argsort(keys)
        self._keys = keys[order]
        self._positions = np.repeat(np.arange(len(key_arrays)), list(map(len, key_arrays)))[order]

    def find_positions(self, keys: Keys) -> set[int]:
        starts = np.searchsorted(self._keys, keys, "left")
        counts = np.searchsorted(self._keys, keys, "right") - starts
        indices = np.repeat(starts - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())
        return set(self._positions[indices].tolist())


class _KeyIndex:
    """The keys of `columns`. An incomplete key matches only a complete one of a sentence column."""

    def __init__(self, columns: Sequence[tuple[TextColumn, TextKeys]]) -> None:
        self.all_keys = _collect_keys(hashed.keys for _, hashed in columns)
        self._complete_keys = _collect_keys(h.keys[h.is_complete] for _, h in columns)
        self._sentence_keys = _collect_keys(
            hashed.keys[hashed.is_complete] for column, hashed in columns if column.has_sentences
        )

    def contains_values(self, column: TextColumn, hashed: TextKeys) -> Mask:
        """Return which values of `column`, whose keys are `hashed`, are in the index."""
        is_known = np.zeros(hashed.keys.shape, dtype=np.bool_)
        for is_selected, keys in (
            (hashed.is_complete, self.all_keys if column.has_sentences else self._complete_keys),
            (~hashed.is_complete, self._sentence_keys),
        ):
            is_known[is_selected] = _find_keys(hashed.keys[is_selected], keys)
        return np.asarray(is_known.any(axis=0))


def _match_texts(items: ItemSet, others: ItemSet) -> Mask:
    # The size of the whole table, so that a subset of unmatched items is also unmatched.
    comparable_count = min(items.text.item_count, len(others.indices))
    is_matched = _find_keys(items.blank_id_keys, _collect_keys([others.blank_id_keys]))
    for _, _, is_decisive in _find_decisive_values(items, others, comparable_count):
        is_matched |= is_decisive
    reverse_index = _KeyIndex(
        [
            (column, hashed.take(np.flatnonzero(is_decisive)))
            for column, hashed, is_decisive in _find_decisive_values(
                others, items, comparable_count
            )
        ]
    )
    for column, hashed in items.columns:
        is_matched |= reverse_index.contains_values(column, hashed)
    return is_matched


def _find_decisive_values(
    items: ItemSet, others: ItemSet, comparable_count: int
) -> Iterator[tuple[TextColumn, TextKeys, Mask]]:
    """Yield each identifying column, and which of its values show that `others` has the item."""
    columns = [(column, hashed) for column, hashed in items.columns if column.is_identifying]
    known_masks = np.array([others.key_index.contains_values(*pair) for pair in columns])
    byte_counts = np.array([hashed.byte_counts for _, hashed in columns])
    is_contained = (known_masks | (byte_counts == 0)).all(axis=0)
    # A common value, such as a shared answer, represents an item only if it has no other.
    typical_masks = np.array([hashed.is_typical for _, hashed in columns]) & (byte_counts > 0)
    main_columns = (byte_counts + typical_masks * byte_counts.max(initial=0)).argmax(axis=0)
    for position, (column, hashed) in enumerate(columns):
        is_known = known_masks[position]
        is_shared = is_known & hashed.is_typical
        shared_count = len(_collect_keys([hashed.keys[0, is_shared]]))
        min_count = MIN_SHARED_SHARE * min(column.distinct_count, comparable_count)
        if not (column.has_sentences and shared_count >= max(min_count, MIN_SHARED_VALUES)):
            is_shared &= hashed.byte_counts >= MIN_LONG_VALUE_BYTES
        yield column, hashed, is_shared | (is_known & is_contained & (main_columns == position))


def _match_ids(items: ItemSet, others: ItemSet) -> Mask:
    """Match ids and codes with each other. A column of numbers matches only an id."""
    codes, numbers = (keys[:, items.indices] for keys in items.text.aliases)
    other_codes, other_numbers = (keys[:, others.indices] for keys in others.text.aliases)
    is_matched = _find_keys(codes, _collect_keys([other_codes])).any(axis=0)
    is_matched |= _find_keys(numbers, other_numbers[0]).any(axis=0)
    return np.asarray(is_matched | _find_keys(numbers[0], other_numbers))


def _is_numeric(column: pa.ChunkedArray) -> bool:
    if pa.types.is_nested(column.type):
        return False
    is_number = pc.match_substring_regex(column.cast(pa.string()), NUMBER_PATTERN)
    return bool(pc.all(is_number, min_count=0).as_py())


def _collect_main_keys(items: ItemSet) -> Keys:
    """Return the keys of which any match must share one. A common answer is not among them."""
    columns = [hashed for column, hashed in items.columns if column.is_identifying]
    typical_masks = [hashed.is_typical & (hashed.byte_counts > 0) for hashed in columns]
    has_no_typical = ~np.any(typical_masks, axis=0)
    keys = (
        h.keys[:, mask | has_no_typical] for h, mask in zip(columns, typical_masks, strict=True)
    )
    return _collect_keys([items.blank_id_keys, *keys])


def _collect_keys(parts: Iterable[Keys]) -> Keys:
    """Return the distinct keys in `parts`, sorted. np.unique is many times slower on hashes."""
    keys = np.sort(_concatenate_keys(parts))
    return np.asarray(keys[(keys != NO_KEY) & (np.diff(keys, prepend=NO_KEY) != 0)])


def _find_keys(keys: Keys, known_keys: Keys) -> Mask:
    is_known = pc.is_in(pa.array(keys.ravel()), pa.array(known_keys.ravel()))
    return np.array(is_known, dtype=np.bool_).reshape(keys.shape)


def _concatenate_keys(parts: Iterable[Keys]) -> Keys:
    return np.concatenate([np.empty(0, dtype=np.int64), *(part.ravel() for part in parts)])
