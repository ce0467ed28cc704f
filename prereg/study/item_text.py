"""Normalize the text of an item table into hash keys, and classify its columns."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from harness.spec.items import Table
from harness.spec.layout import Indices
from prereg.study.locks import DataFile

type Keys = NDArray[np.int64]
type Mask = NDArray[np.bool_]

NO_KEY = 0
# A column that mostly repeats its values, such as a label or a topic, does not identify an item.
MIN_DISTINCT_SHARE = 0.5
# A column of questions identifies items even if each question is listed several times.
MIN_REPEATED_QUESTIONS = 20
MIN_REPEATED_SHARE = 0.25
MIN_REMAINDER_BYTES = 40
MAX_PREFIX_CUTS = 16
# The start of a value is a label, such as "Q:", if at least this many values have it.
MIN_LABEL_COUNT = 3
CLASSIFIED_VALUES = 1000

# Brackets and the operators inside a number are kept: "2-3" and "2*3" are different questions.
_IGNORED = r"(\d+(?:[-*/.:,]-?\d+)+)|[\p{Pc}\p{Pd}\p{Pi}\p{Pf}\p{Po}`]+"
_SPACING = r"[\s\p{Z}\p{Cf}]+"
NUMBER_PATTERN = r"^\s*[-+]?[\d.,]+([eE][-+]?\d+)?\s*$"
_URL_OR_CODE = (
    r"^(https?://\S+|[\w./:#-]*([A-Za-z][\w./:#-]*[\d/]|\d[\w./:#-]*[A-Za-z])[\w./:#-]*)$"
)
_ITEM_NUMBER = r"^\pL{0,8}\W{0,2}\d+[.):]\s"
_LEADING_LABEL = r"^(?P<label>[^:.\n]{1,80}[:.\n])"
_WORDS = r"\S\s+\S"
_SENTENCE = r"(\S+\s+){2}\S|[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]{6}"
_QUESTION = r"(\S+\s+){4}\S|[.?!:\x{3002}\x{ff1f}]\s*$"


@dataclass(frozen=True, eq=False)
class TextKeys:
    """The hashes of a column's normalized values, as variants x items.

    keys:        variant 0 hashes the whole value, and the others omit a common prefix or suffix
    is_complete: whether a key stands for the value. Two incomplete keys never match: "capital of
                 Chad" and "currency of Chad" have the same remainder.
    byte_counts: the length of each normalized value
    is_typical:  whether the value occurs no more often than the median value of its column
    """

    keys: Keys
    is_complete: Mask
    byte_counts: Indices
    is_typical: Mask

    def take(self, indices: Indices) -> TextKeys:
        """Return the keys of the items at `indices`."""
        return TextKeys(
            self.keys[:, indices],
            self.is_complete[:, indices],
            self.byte_counts[indices],
            self.is_typical[indices],
        )


@dataclass(frozen=True, eq=False)
class TextColumn:
    """A column of text. An identifying column tells items apart; any other holds shared text.

    `pair_indices` has the source and bystander of each item, where items are pairs of `values`.
    """

    values: pa.StringArray
    distinct_count: int
    is_identifying: bool
    has_sentences: bool
    pair_indices: tuple[Indices, Indices] | None = None

    @cached_property
    def hashed(self) -> TextKeys:
        """The keys of every item, computed on first use."""
        hashed = _hash_variants(self.values)
        if self.pair_indices is None:
            return hashed
        sources, bystanders = map(hashed.take, self.pair_indices)
        return TextKeys(
            sources.keys * 1_000_003 + bystanders.keys,
            sources.is_complete & bystanders.is_complete,
            sources.byte_counts + bystanders.byte_counts,
            sources.is_typical & bystanders.is_typical,
        )


class ItemText:
    """The ids and text columns of `table`, which was read from `file`."""

    def __init__(self, table: Table, file: DataFile) -> None:
        self.item_count = len(table)
        self._table, self._file = table, file

    @cached_property
    def columns(self) -> list[TextColumn]:
        """The columns that identify items or hold sentences."""
        file, table = self._file, self._table.columns
        names, pair_indices = table.column_names, None
        if file.sources:
            names = [name for name in names if f"source_{name}" in names]
            contexts = table["bystander"].unique()
            sides = [np.asarray(pc.index_in(table[s], contexts)) for s in ("source", "bystander")]
            table, pair_indices = table.slice(0, len(contexts)), (sides[0], sides[1])
        classified = (self._classify_column(name, _convert_to_text(table[name])) for name in names)
        columns = [replace(column, pair_indices=pair_indices) for column in classified if column]
        if any(column.is_identifying for column in columns):
            return columns
        max_count = max((column.distinct_count for column in columns), default=0)
        return [
            replace(c, is_identifying=c.distinct_count == max_count and _has_repeated_questions(c))
            for c in columns
        ]

    @cached_property
    def has_text(self) -> bool:
        """Whether any column identifies the items by their text."""
        return any(column.is_identifying for column in self.columns)

    @cached_property
    def id_keys(self) -> Keys:
        """The hash of each item's id."""
        return _hash_texts(self._table.ids)

    @cached_property
    def aliases(self) -> tuple[Keys, Keys]:
        """The hashes of the codes, such as URLs, and of the unique numbers, as columns x items.

        Each includes the ids.
        """
        code_keys, number_keys = [self.id_keys], [self.id_keys]
        for name, column in zip(self._table.columns.column_names, self._table.columns, strict=True):
            if name in self._file.cluster or pa.types.is_nested(column.type):
                continue
            values = _convert_to_text(column)
            distinct = values.unique().drop_null()
            sample = _sample_values(distinct)
            if _compute_match_share(sample, NUMBER_PATTERN) == 1:
                if len(distinct) == len(values):
                    number_keys.append(_hash_texts(values))
            elif len(distinct) > MIN_DISTINCT_SHARE * len(values) and _are_codes(sample):
                code_keys.append(_hash_texts(values.fill_null("")))
        return np.array(code_keys), np.array(number_keys)

    @cached_property
    def value_keys(self) -> dict[str, Keys]:
        """The hashes of the values of each column but the id, ignoring case and Unicode form."""
        columns = self._table.columns
        return {
            name: _hash_texts(_fold_texts(_convert_to_text(columns[name]).fill_null("")))
            for name in columns.column_names
            if name not in self._file.id
        }

    def _classify_column(self, name: str, values: pa.StringArray) -> TextColumn | None:
        distinct = values.unique().drop_null()
        sample = _sample_values(distinct)
        has_sentences = _compute_match_share(sample, _SENTENCE) >= 0.5
        if name in (self._file.content or ()):
            return TextColumn(values, len(distinct), True, has_sentences)
        # An id or a cluster is only a name, unless it has several words.
        is_name = name in (*self._file.id, *self._file.cluster)
        if is_name and not (has_sentences or _compute_match_share(sample, _WORDS)):
            return None
        if _are_codes(sample):
            return None
        is_identifying = len(distinct) > MIN_DISTINCT_SHARE * len(values)
        if is_identifying or has_sentences:
            return TextColumn(values, len(distinct), is_identifying, has_sentences)
        return None


def _are_codes(values: pa.StringArray) -> bool:
    return _compute_match_share(values, f"{NUMBER_PATTERN}|{_URL_OR_CODE}") == 1


def _has_repeated_questions(column: TextColumn) -> bool:
    min_count = max(min(MIN_REPEATED_QUESTIONS, MIN_REPEATED_SHARE * len(column.values)), 2)
    share = _compute_match_share(_sample_values(column.values), _QUESTION)
    return column.distinct_count >= min_count and share >= 0.5


def _sample_values(values: pa.StringArray) -> pa.StringArray:
    return values[:: max(len(values) // CLASSIFIED_VALUES, 1)]


def _fold_texts(texts: pa.StringArray) -> pa.StringArray:
    folded = pc.utf8_lower(pc.utf8_upper(pc.utf8_normalize(texts, "NFKD")))
    return pc.replace_substring(folded, "\N{LATIN SMALL LETTER SHARP S}", "ss")


def _remove_punctuation(texts: pa.StringArray) -> pa.StringArray:
    compact = pc.replace_substring_regex(texts, _SPACING, "")
    words = pc.replace_substring_regex(compact, _IGNORED, r"\1")
    return pc.if_else(pc.equal(words, ""), compact, words)


def _hash_variants(values: pa.StringArray) -> TextKeys:
    encoded = values.fill_null("").dictionary_encode()
    folded = _fold_texts(encoded.dictionary)
    normalized = _remove_punctuation(folded)
    keys, is_complete = [_hash_texts(normalized)], [np.ones(len(folded), dtype=np.bool_)]
    for start, stop, is_label in _find_affix_cuts(folded, normalized):
        remainders = pc.utf8_slice_codeunits(normalized, start, stop)
        keys.append(_hash_texts(remainders))
        is_complete.append(is_label | (_count_bytes(remainders) >= MIN_REMAINDER_BYTES))
    indices, remainders = _find_label_remainders(folded)
    if len(indices):
        keys.append(keys[0].copy())
        is_complete.append(is_complete[0].copy())
        keys[-1][indices] = _hash_texts(remainders)
        is_complete[-1][indices] = _count_bytes(remainders) >= MIN_REMAINDER_BYTES
    codes = np.asarray(encoded.indices)
    counts = np.bincount(codes)
    is_typical = counts <= np.median(counts)
    hashed = TextKeys(np.array(keys), np.array(is_complete), _count_bytes(normalized), is_typical)
    return hashed.take(codes)


def _find_label_remainders(folded: pa.StringArray) -> tuple[Indices, pa.StringArray]:
    """Return the indices of `folded` with an item number or a label, and their normalized rest.

    Unlike a constant prefix, a label may be on only some values, as in a file of two benchmarks.
    """
    texts = pc.replace_substring_regex(folded, _ITEM_NUMBER, "", max_replacements=1)
    labels = pc.struct_field(pc.extract_regex(texts, _LEADING_LABEL), "label").fill_null("")
    unlabelled = pc.replace_substring_regex(texts, _LEADING_LABEL, "", max_replacements=1)
    texts = pc.if_else(_count_occurrences(labels) >= MIN_LABEL_COUNT, unlabelled, texts)
    indices = np.flatnonzero(_count_bytes(texts) < _count_bytes(folded))
    remainders = _remove_punctuation(texts.take(indices))
    # A remainder that several values share, such as a template's question, identifies none.
    is_unique = _count_occurrences(remainders) == 1
    return indices[is_unique], remainders.filter(is_unique)


def _count_occurrences(texts: pa.StringArray) -> Indices:
    codes = np.asarray(texts.dictionary_encode().indices)
    return np.bincount(codes)[codes]


def _find_affix_cuts(
    folded: pa.StringArray, normalized: pa.StringArray
) -> Iterator[tuple[int, int | None, bool]]:
    """Yield the `start` and `stop` of each remainder, and whether a label such as "Q:" precedes."""
    is_filled = pc.not_equal(normalized, "")
    folded, normalized = folded.filter(is_filled), normalized.filter(is_filled)
    if len(normalized) < 2:
        return
    prefix_length = len(_find_common_prefix(normalized))
    stop = -len(_find_common_prefix(pc.utf8_reverse(normalized))) or None
    # The constant prefix may end in words that the items shared before it was added.
    prefix = _find_common_prefix(folded)
    ends = [index + 1 for index, character in enumerate(prefix) if not character.isalnum()]
    if len(ends) > MAX_PREFIX_CUTS:
        ends = ends[: MAX_PREFIX_CUTS // 2] + ends[-MAX_PREFIX_CUTS // 2 :]
    heads = _remove_punctuation(pa.array([prefix[:end] for end in ends], pa.string())).to_pylist()
    starts = {prefix_length: False}
    for end, head in zip(ends, heads, strict=True):
        starts[len(head)] = starts.get(len(head), False) or prefix[end - 1] in ":\n"
    for start, is_label in (starts | {0: False}).items():
        if 0 < start <= prefix_length:
            yield start, None, is_label
        if stop and start <= prefix_length:
            yield start, stop, False


def _find_common_prefix(texts: pa.StringArray) -> str:
    first, last = pc.min_max(texts).as_py().values()
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(first, last, strict=False))
    return "".join(character for character, _ in pairs)


def _hash_texts(texts: pa.StringArray) -> Keys:
    """Hash `texts` for use within this process. An empty text has the hash NO_KEY."""
    return np.fromiter(map(hash, texts.to_pylist()), np.int64, len(texts))


def _count_bytes(texts: pa.StringArray) -> Indices:
    return np.asarray(pc.binary_length(texts), dtype=np.int64)


def _compute_match_share(texts: pa.StringArray, pattern: str) -> float:
    return float(pc.mean(pc.match_substring_regex(texts, pattern)).as_py() or 0)


def _convert_to_text(column: pa.ChunkedArray) -> pa.StringArray:
    if pa.types.is_nested(column.type):
        return pa.array(
            [" ".join(_iter_leaves(value)) for value in column.to_pylist()], pa.string()
        )
    return column.cast(pa.string()).combine_chunks()


def _iter_leaves(value: object) -> Iterator[str]:
    if isinstance(value, dict | list | tuple):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _iter_leaves(child)
    elif value is not None:
        yield str(value)
