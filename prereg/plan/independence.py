"""Refuse a new plan that would test what it fitted on, or pair unrelated items by row number."""

from collections.abc import Mapping
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from harness.errors import InputError
from harness.spec.layout import ITEMS
from prereg.plan.document import Document
from prereg.plan.runs import CompiledRun
from prereg.study.item_identity import ItemSet, match_aligned_items
from prereg.study.locks import Lock

MIN_ALIGNED_SHARE = 0.5


def check_independence(
    document: Document, lock: Lock, runs: Mapping[str, CompiledRun], previous: Lock | None
) -> None:
    """Check the parts of `lock` that differ from `previous`, so that a locked study can finish.

    Raises:
        InputError: located in `document`, at the offending run or family.
    """
    locked_digests = set(map(previous.get_run_digest, previous.runs)) if previous else set()
    new_runs = {name for name in lock.runs if lock.get_run_digest(name) not in locked_digests}
    for name in sorted(new_runs):
        if lock.runs[name].fits_on_test_items:
            raise document.create_error(
                ("runs", name),
                'its task has stages with role="fit" and role="test", and nothing splits the items '
                'between them. Add "fit": {"$ref": "#/$defs/fit"} to the task\'s `schema`, and '
                "`fit: {share: 0.5}` to this run.",
            )

    @cache
    def check_pair(first: str, second: str) -> None:
        _check_row_pairing(first, runs[first], second, runs[second])

    for name, family in lock.families.items():
        is_locked = previous is not None and previous.families.get(name) == family
        if not is_locked or not new_runs.isdisjoint(family.runs):
            with document.locate_errors("families", name):
                for first, *others in dict.fromkeys(tuple(cell.runs) for cell in family.cells):
                    for other in others:
                        check_pair(first, other)


def _check_row_pairing(name: str, run: CompiledRun, other_name: str, other: CompiledRun) -> None:
    """A cell pairs the items of two runs by id. Row numbers alone are no evidence of a pair."""
    table, other_table = run.design.tables[ITEMS], other.design.tables[ITEMS]
    if run.run.items == other.run.items or not _are_row_numbers(table.ids):
        return
    text, other_text = (compiled.select_items("all").text for compiled in (run, other))
    if not (text.has_text and other_text.has_text):
        return
    positions = np.asarray(pc.index_in(table.ids, other_table.ids).fill_null(-1))
    indices = np.flatnonzero(positions >= 0)
    is_same = match_aligned_items(ItemSet(text, indices), ItemSet(other_text, positions[indices]))
    if len(is_same) and is_same.mean() < MIN_ALIGNED_SHARE:
        raise InputError(
            f'it pairs the runs "{name}" and "{other_name}" by row number, but the item '
            f'"{table.ids[indices[np.argmin(is_same)]]}" has different text in {table.file} and '
            f"{other_table.file}. To pool two benchmarks, list both in one items file with a "
            "`task` column. To pair rewordings, give both files a column of the original text."
        )


def _are_row_numbers(ids: pa.StringArray) -> bool:
    """Return whether `ids` count from 0 or 1, perhaps with some rows removed."""
    if not pc.all(pc.match_substring_regex(ids, r"^\d{1,9}$")).as_py():
        return False
    return bool(pc.max(ids.cast(pa.int64())).as_py() <= 2 * len(ids))
