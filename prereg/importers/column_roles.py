"""Infer each column's role in a results table: id, factor, cluster or rating.

Every function takes the table as text, with one column for each field that holds single values.
"""

import json
import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any

import pandas as pd

from harness.errors import InputError
from prereg.study.item_tables import RESERVED_NAMES

ID_NAMES = ("item", "id", "item_id", "doc_id", "question_id", "sample_id", "example_id")
GROUP_WORDS = {"cluster", "topic", "subject", "group", "category", "relation", "source"}
# Items that share such a text are more alike than items that share a topic.
SHARED_TEXT_WORDS = {
    *("passage", "context", "article", "story", "document", "paragraph", "premise", "title"),
    *("conversation", "dialogue", "image", "repo", "repository"),
}
ANSWER_WORDS = {
    *("answer", "answers", "target", "label", "gold", "choice", "key", "solution", "reference"),
    *("expected", "truth", "option", "letter"),
}
OUTCOME_WORDS = {
    *("result", "outcome", "status", "error", "verdict", "grade", "correct", "passed", "output"),
    *("response", "completion", "prediction", "predicted", "pred", "generation", "reason"),
}
RATING_WORDS = {"rating", "likert", "stars", "score", "grade", "judge", "quality", "helpfulness"}
SCORE_WORDS = RATING_WORDS | {
    *("correct", "acc", "accuracy", "match", "em", "f1", "pass", "passed", "success", "resolved"),
    *("win", "reward"),
}
MODEL_WORDS = {"model", "system", "method", "checkpoint"}
BASELINE_WORDS = {"base", "baseline", "control", "old", "before", "original"}
# Such a column partitions the items, and each part may number its items from the start.
SUBTASK_NAMES = ("task", "subtask", "subject", "dataset", "benchmark")
RATING_MAXIMA = (5, 7, 10, 100)
# With fewer clusters, no two-sided sign-flip test can reach 0.05.
MIN_CLUSTERS = 6
# A column with two values, such as `has_image`, is a flag.
MIN_SHARED_TEXTS = 3
MIN_MEAN_CLUSTER_SIZE = 1.5
MIN_SHARED_TEXT_LENGTH = 80


def split_words(column: str) -> list[str]:
    """Return the lower-case words of the name `column`, in snake case or camel case."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", column).casefold())


def is_named(column: str, words: Collection[str]) -> bool:
    """Return whether the name `column` has one of `words`."""
    return any(word in words for word in split_words(column))


def find_model_column(columns: Iterable[str]) -> str | None:
    """Return the first of `columns` that names the model, such as `model` or `model_name`."""
    for column in columns:
        words = [word for word in split_words(column) if word not in ("id", "name")]
        if len(words) == 1 and words[0] in MODEL_WORDS:
            return column
    return None


def infer_id_column(table: pd.DataFrame, numeric_columns: Sequence[str]) -> str:
    """Select by name, or else the text column with the most values, or else the first column.

    With several models, a column whose values occur under each is preferred to a row number.
    """
    model = find_model_column(table.columns)
    by_name = {name.casefold(): name for name in table.columns if name != model}
    named = [by_name[name] for name in ID_NAMES if name in by_name]
    named += [by_name[name] for name in by_name if re.search(r"(^.?|[\W_])(id|idx|index)$", name)]
    texts = [n for n in by_name.values() if n not in numeric_columns and table[n].nunique() > 5]
    groups = [named, texts, list(table.columns[:1])]
    if model and (model_count := table[model].nunique()) > 1:
        shared = {
            name
            for name in (*named, *texts)
            if table.groupby(name)[model].nunique().median() == model_count
            and not is_named(name, GROUP_WORDS | SHARED_TEXT_WORDS | ANSWER_WORDS)
        }
        groups = [[name for name in group if name in shared] for group in groups[:2]] + groups
    return str(max(next(filter(None, groups)), key=lambda name: table[name].nunique()))


def find_subtask_column(table: pd.DataFrame, id_column: str) -> str | None:
    """Return the column that is part of the id, because its groups reuse different sets of ids."""
    for name in table.columns:
        if name.casefold() in SUBTASK_NAMES and name != id_column:
            counts = table.groupby(id_column)[name].nunique()
            if counts.max() > 1 and counts.min() < table[name].nunique():
                return str(name)
    return None


def infer_factors(
    table: pd.DataFrame, id_columns: Sequence[str], candidates: Sequence[str], location: str
) -> list[str]:
    """Return those of `candidates` that every item crosses in full.

    Raises:
        InputError: They do not distinguish all rows of an item. `location` names the file.
    """
    factors: list[str] = []
    problem = ""
    for name in candidates:
        counts = table.groupby([*id_columns, *factors])[name].nunique()
        incomplete = counts[counts < table[name].nunique()].index.to_frame()
        if incomplete.empty:
            factors.append(name)
        elif len(incomplete) < len(counts) / 2 and not problem:
            problem = f"{_format_item(incomplete, id_columns)} lacks a {name}"
    if (is_duplicate := table.duplicated([*id_columns, *factors])).any():
        item = _format_item(table[is_duplicate], id_columns)
        for name in (name for name in RESERVED_NAMES if name in table and name not in id_columns):
            if table.groupby([*id_columns, *factors])[name].nunique().max() > 1:
                raise InputError(
                    f'{location}: the column "{name}" distinguishes the rows of {item}, and a '
                    "factor cannot have that name. Rename the column."
                )
        raise InputError(
            f"{location}: {problem or f'no column distinguishes the rows of {item}'}. Give each "
            "item one row for every combination of levels, or start from a template."
        )
    return factors


def infer_levels(column: pd.Series[str], is_numeric: bool) -> list[Any]:
    """Return the sorted values of `column`, as numbers only if that is lossless, unlike for 007."""
    texts = sorted(column.dropna().unique())
    with suppress(ValueError, TypeError):
        if is_numeric and [json.dumps(json.loads(text)) for text in texts] == texts:
            return sorted(map(json.loads, texts))
    return sorted(texts, key=rank_level)


def rank_level(level: str) -> tuple[bool, list[str | int]]:
    """Return a sort key that puts a baseline first, and `step-500` before `step-1000`."""
    parts = re.split(r"([0-9]{1,18})", level)
    natural_key = [int(part) if index % 2 else part for index, part in enumerate(parts)]
    return not is_named(level, BASELINE_WORDS), natural_key


def infer_cluster(
    table: pd.DataFrame, items: pd.DataFrame, candidates: Sequence[str], measure: str
) -> str | None:
    """Return the column among `candidates` whose groups of `items` are most alike.

    An outcome or an answer is never a cluster: resampling its groups would condition on the
    result. `table` has every row, with the tested `measure`.
    """
    ranks = {
        name: _rank_cluster(name, items[name])
        for name in candidates
        if items[name].notna().all()
        and _get_min_cluster_count(name) <= items[name].nunique() < len(items)
        and not _is_answer_or_outcome(table, name, measure)
    }
    return min(ranks, key=ranks.__getitem__, default=None)


def infer_range(name: str, column: pd.Series[str]) -> list[int] | None:
    """Return the smallest usual scale that holds the rating `column`, if it is a rating."""
    values = pd.to_numeric(column, errors="coerce").dropna()
    if values.empty or not is_named(name, RATING_WORDS) or (values % 1).any():
        return None
    if values.min() < 0 or not 1 < values.max() <= RATING_MAXIMA[-1]:
        return None
    maximum = next(maximum for maximum in RATING_MAXIMA if values.max() <= maximum)
    return [0 if values.min() == 0 or maximum == RATING_MAXIMA[-1] else 1, maximum]


def _get_min_cluster_count(name: str) -> int:
    """Return a lower minimum for a shared text, whose items are dependent even in few groups."""
    words = [word for word in split_words(name) if word != "id"]
    return MIN_SHARED_TEXTS if SHARED_TEXT_WORDS.intersection(words[-1:]) else MIN_CLUSTERS


def _is_answer_or_outcome(table: pd.DataFrame, name: str, measure: str) -> bool:
    words = [word for word in split_words(name) if word != "id"]
    if words and words[-1] in GROUP_WORDS | SHARED_TEXT_WORDS:
        return is_named(name, OUTCOME_WORDS)
    is_letter = table[name].str.fullmatch(r"\(?[A-Za-z][.)]?").all()
    determines_measure = (
        table.groupby(name)[measure].nunique().max() == 1 < table[measure].nunique()
    )
    return bool(is_named(name, ANSWER_WORDS | OUTCOME_WORDS) or is_letter or determines_measure)


def _rank_cluster(name: str, values: pd.Series[str]) -> tuple[bool, int]:
    """Return a sort key: a shared text, then a named group, then any other column."""
    is_rarely_shared = len(values) < MIN_MEAN_CLUSTER_SIZE * values.nunique()
    if is_named(name, SHARED_TEXT_WORDS) or values.str.len().mean() >= MIN_SHARED_TEXT_LENGTH:
        return is_rarely_shared, 0
    return is_rarely_shared, 1 if any(word in name.casefold() for word in GROUP_WORDS) else 2


def _format_item(rows: pd.DataFrame, id_columns: Sequence[str]) -> str:
    item_id = "/".join(rows[list(id_columns)].iloc[0])
    return f'{"/".join(id_columns)} "{item_id}"'
