"""Infer the id, factors, measures and items of the results that a plan is drafted from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from harness.errors import InputError
from prereg import readers
from prereg.importers import column_roles as roles
from prereg.importers.expectations import MODEL
from prereg.importers.item_texts import FIELD_PREFIXES, TEXT_COLUMNS
from prereg.importers.pilot_files import LIST_COLUMN, PilotFile
from prereg.importers.suite_inference import list_common_measures
from prereg.readers.rows import TABLE_KIND
from prereg.study.command_arguments import SUBTASK
from prereg.study.item_tables import RESERVED_NAMES


@dataclass(frozen=True)
class InferredGrid:
    """The structure of the results. `items` has one row for each item, with its attributes."""

    id_columns: list[str]
    factors: dict[str, list[Any]]
    measures: list[str]
    items: pd.DataFrame
    cluster: str | None
    is_suite: bool


def infer_grid(
    files: Sequence[PilotFile], table: pd.DataFrame, file_factors: list[str], binds_task: bool
) -> InferredGrid:
    """Infer the structure of `table`, which has the rows of `files` and their `file_factors`.

    A log's subtask is part of the id if there are several, or if `binds_task`.

    Raises:
        InputError: There is no measure, or the rows are not one grid of items and levels.
    """
    first = files[0].rows
    is_log = first.kind != TABLE_KIND
    numeric = [n for n in files[0].numeric_columns if all(n in f.numeric_columns for f in files)]
    id_columns = [first.id_column or roles.infer_id_column(table, numeric)]
    if is_log and SUBTASK in table and (binds_task or table[SUBTASK].nunique() > 1):
        id_columns.insert(0, SUBTASK)
    elif not is_log and (subtask := roles.find_subtask_column(table, id_columns[0])):
        id_columns.insert(0, subtask)
    for name in id_columns:
        if table[name].isna().any():
            raise InputError(f'{first.name}: the id column "{name}" has an empty cell. Fill it in.')
    others = [name for name in table.columns if name not in (*id_columns, *RESERVED_NAMES)]
    level_counts = table.groupby(id_columns)[others].nunique().max()
    varying = [name for name in others if level_counts[name] > 1]

    candidates = sorted(varying, key=lambda name: (name not in file_factors, name in numeric))
    if is_log:
        candidates = [n for n in candidates if not _is_item_field(n) and n not in first.measures]
    numeric_factors = {*numeric, *file_factors} - {MODEL}.intersection(file_factors)
    factors = {
        name: roles.infer_levels(table[name], name in numeric_factors)
        for name in roles.infer_factors(table, id_columns, candidates, first.name)
    }
    others = [name for name in others if name not in (*factors, *first.implicit_factors)]
    measures = _infer_measures(files, [name for name in numeric if name in others], varying)
    attributes = _select_attributes(
        table, [n for n in others if n not in (*varying, *measures)], is_log
    )

    items = table.drop_duplicates(id_columns)[[*id_columns, *attributes]]
    is_suite = id_columns[0] == SUBTASK and len(id_columns) > 1 and items[SUBTASK].nunique() > 1
    if is_suite:
        # A column that only names the subtask is already a stratum of the macro average.
        attributes = [n for n in attributes if items.groupby(SUBTASK)[n].nunique().max() > 1]
    cluster = roles.infer_cluster(
        table, items, [n for n in attributes if n != LIST_COLUMN], measures[0]
    )
    return InferredGrid(id_columns, factors, measures, items, cluster, is_suite)


def _infer_measures(
    files: Sequence[PilotFile], numeric_columns: Sequence[str], varying: Sequence[str]
) -> list[str]:
    """Return the tool's own scores, or for a plain table its numeric columns.

    Those that vary within an item are preferred, and then those that are not a reference answer.
    A column that is named like a score comes first, since the test uses the first.
    """
    if files[0].rows.kind != TABLE_KIND or files[0].rows.measures:
        measures = list_common_measures(files)
    else:
        groups = roles.GROUP_WORDS | roles.SHARED_TEXT_WORDS
        scores = [
            name
            for name in numeric_columns
            if name.casefold().removesuffix("_id") not in groups
            and not name.startswith(FIELD_PREFIXES)
        ]
        non_answers = [name for name in scores if name.casefold() not in roles.ANSWER_WORDS]
        measures = [name for name in scores if name in varying] or non_answers or scores
        measures.sort(key=lambda name: not roles.is_named(name, roles.SCORE_WORDS))
    if not measures:
        raise _create_no_measure_error(min((f.rows for f in files), key=lambda r: len(r.measures)))
    return measures


def _select_attributes(table: pd.DataFrame, names: Sequence[str], is_log: bool) -> list[str]:
    """Omit outcomes, and a log's fields that are not of the item or that repeat its text."""
    names = [name for name in names if roles.OUTCOME_WORDS.isdisjoint(roles.split_words(name)[-1:])]
    if not is_log:
        return names
    texts = [table[name] for name in TEXT_COLUMNS if name in table]
    return [
        name
        for name in filter(_is_item_field, names)
        if name in TEXT_COLUMNS or not any(table[name].equals(text) for text in texts)
    ]


def _is_item_field(column: str) -> bool:
    return column in TEXT_COLUMNS or column.startswith(FIELD_PREFIXES)


def _create_no_measure_error(rows: readers.RowSource) -> InputError:
    for column in rows.column_errors:
        return rows.create_missing_column_error(column)
    return InputError(f"{rows.name} has no column of numbers to test. Add a score to each row.")
