"""Compare the question, choices and target of each log row with the locked item of its id.

Tools number their items alike whatever the benchmark, so an id alone binds nothing. Letter case,
white space and the Unicode form are ignored. A locked column is compared by its name without the
log's prefix, so `question` and `doc.question` are alike.
"""

import json
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from string import ascii_lowercase
from typing import Any

import pyarrow as pa

from harness.errors import InputError
from harness.spec.items import Table
from harness.spec.layout import Indices
from prereg import readers
from prereg.readers.rows import TABLE_KIND
from prereg.study.locks import DataFile

TEXT_COLUMNS = ("question", "choices", "target")
FIELD_PREFIXES = ("doc.", "metadata.", "vars.")
# Such a field of a log's document is part of the question.
CONTEXT_FIELDS = ("passage", "context", "article", "story", "paragraph", "premise", "hypothesis")
MAX_QUOTED_LENGTH = 80
_ROLES = {"choices": "choices", "options": "choices", "target": "target", "answer": "target"}

type Row = Mapping[str, list[str]]


class ItemTextChecker:
    """Checks the batches of the log `rows` against `table`, the locked items of `file`."""

    def __init__(self, table: Table, file: DataFile, rows: readers.RowSource) -> None:
        self.table = table
        is_comparable = rows.kind != TABLE_KIND and not file.sources
        names = table.columns.column_names if is_comparable else []
        self.log_columns = [
            name for name in rows.columns if name in TEXT_COLUMNS or name.startswith(FIELD_PREFIXES)
        ]
        log_fields = set(map(strip_prefix, self.log_columns))
        self.comparisons: dict[str, Callable[[str, list[str], Row], bool]] = {}
        for name in names if self.log_columns else ():
            field = strip_prefix(name)
            if field == "question" or (field in CONTEXT_FIELDS and field in log_fields):
                self.comparisons[name] = _has_text
            elif _ROLES.get(field) == "choices":
                self.comparisons[name] = _has_choices
            elif _ROLES.get(field) == "target":
                self.comparisons[name] = _has_target
        # Under any other name, the question is one of the columns of mostly distinct sentences.
        self.candidates = [
            name
            for name in names
            if self.log_columns
            and "question" not in map(strip_prefix, names)
            and name not in self.comparisons
            and _has_distinct_sentences(table.columns[name])
        ]
        if not (self.comparisons or self.candidates):
            self.log_columns = []

    def check_batch(self, batch: readers.Batch, item_indices: Indices) -> None:
        """Compare each row of `batch` with the item at the same position of `item_indices`.

        Raises:
            InputError: A row has another question, other choices or another target.
        """
        if not self.log_columns:
            return
        locked = self.table.columns.select([*self.comparisons, *self.candidates])
        logged = pa.table({name: batch.arrays[name] for name in self.log_columns})
        pairs = zip(locked.take(item_indices).to_pylist(), logged.to_pylist(), strict=True)
        for index, (item, raw_row) in enumerate(pairs):
            row = {name: list(_iter_texts(value)) for name, value in raw_row.items()}
            if name := self._find_difference(item, row):
                role = _ROLES.get(strip_prefix(name), "question")
                actual = raw_row.get(name, raw_row.get(role))
                raise InputError(
                    f"{batch.locate(index)}: the log has {_quote(actual)}, expected the "
                    f'"{name}" of the item "{self.table.ids[item_indices[index]]}" in '
                    f"{self.table.file}, {_quote(item[name])}. Import a log of the locked items, "
                    "in which they have the locked ids."
                )

    def _find_difference(self, item: Mapping[str, Any], row: Row) -> str | None:
        """Return the name of a column of `item` that `row` contradicts."""
        for name, is_match in self.comparisons.items():
            if (texts := list(_iter_texts(item[name]))) and not is_match(name, texts, row):
                return name
        candidates = {name: list(_iter_texts(item[name])) for name in self.candidates}
        matches = {name: _has_text(name, texts, row) for name, texts in candidates.items() if texts}
        return None if any(matches.values()) else next(iter(matches), None)


def strip_prefix(column: str) -> str:
    """Return the lower-case name of `column` without a log's prefix, such as `doc.`."""
    prefix = next((prefix for prefix in FIELD_PREFIXES if column.startswith(prefix)), "")
    return column.removeprefix(prefix).casefold()


def _has_text(name: str, texts: list[str], row: Row) -> bool:
    """Accept a prompt template around the text, except in a field that was locked by its name."""
    if name.startswith(FIELD_PREFIXES) and row.get(name):
        return texts == row[name]
    logged = [text for values in row.values() for text in values]
    return not logged or all(any(_contains(other, text) for other in logged) for text in texts)


def _has_choices(name: str, texts: list[str], row: Row) -> bool:
    """Accept any order, since a tool may shuffle the choices."""
    lists = _select_fields(row, (strip_prefix(name), "choices"))
    if len(texts) == 1:  # A CSV cell holds all choices, with a separator of the user's own.
        return not lists or any(all(choice in texts[0] for choice in other) for other in lists)
    return not lists or sorted(texts) in map(sorted, lists)


def _has_target(name: str, texts: list[str], row: Row) -> bool:
    """Accept a choice's text, its index and its letter as the same target."""
    if name.startswith(FIELD_PREFIXES) and row.get(name):
        return texts == row[name]
    if not row.get("target"):
        return texts in (fields := _select_fields(row, [strip_prefix(name)])) or not fields
    if texts in _select_fields(row, (strip_prefix(name), "target")):
        return True
    target = " ".join(row["target"])
    for index, choice in enumerate(row.get("choices", ())):
        letter = ascii_lowercase[index : index + 1]
        forms = {choice, str(index), letter, f"({letter})"}
        if target in forms and texts[0] in forms:
            return True
    # A free-form target may hold a worked solution, or several accepted answers.
    is_free_form = not row.get("choices") and (" " in target or len(texts) > 1)
    return is_free_form and any(_contains(target, text) for text in texts)


def _select_fields(row: Row, fields: Sequence[str]) -> list[list[str]]:
    return [texts for name, texts in row.items() if texts and strip_prefix(name) in fields]


def _contains(text: str, part: str) -> bool:
    """Return whether `part` is in `text`, and neither starts nor ends within a word."""
    start = text.find(part)
    while start >= 0:
        end = start + len(part)
        edges = (text[max(start - 1, 0) : start + 1], text[end - 1 : end + 1])
        if not any(len(edge) == 2 and edge.isascii() and edge.isalnum() for edge in edges):
            return True
        start = text.find(part, start + 1)
    return False


def _iter_texts(value: Any) -> Iterator[str]:
    """Yield the normalized scalars of `value`. A column of mixed types holds lists as JSON."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if isinstance(value, dict):
        value = [value["text"]] if value.get("text") else [value[key] for key in sorted(value)]
    if isinstance(value, list):
        for element in value:
            yield from _iter_texts(element)
    elif value is not None:
        value = int(value) if isinstance(value, float) and value.is_integer() else value
        if text := " ".join(unicodedata.normalize("NFKC", str(value)).casefold().split()):
            yield text


def _has_distinct_sentences(column: pa.ChunkedArray) -> bool:
    if not (pa.types.is_string(column.type) or pa.types.is_large_string(column.type)):
        return False
    texts = column.unique().drop_null().to_pylist()
    sentence_count = sum(bool(re.search(r"\S\s+\S|[^\x00-\x7f]{4}", text)) for text in texts)
    return sentence_count > len(column) / 2


def _quote(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= MAX_QUOTED_LENGTH else f"{text[:MAX_QUOTED_LENGTH]}..."
